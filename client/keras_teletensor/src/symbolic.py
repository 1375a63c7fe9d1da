"""Finds the shapes and dtypes that a function gives, without running its ops."""

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

import teletensor as tt

# Keras's code does arithmetic on sizes, so an unknown one is tried as two numbers. A result's size
# is known if both give the same.
_STAND_INS = (83, 89)


def _traced(function: Callable[..., Any], args: Any, kwargs: Any, stand_in: int) -> Any:
    def placeholder(leaf: Any) -> Any:
        is_traced = isinstance(leaf, tt.Tensor) and hasattr(leaf, "name")  # As when a layer builds.
        if not (is_traced or isinstance(leaf, KerasTensor)):
            return leaf
        return graph.placeholder(leaf.dtype, [stand_in if n is None else n for n in leaf.shape])

    with StatelessScope(), SymbolicScope(), tt.Graph() as graph, tt.out_of_place():
        args, kwargs = tree.map_structure(placeholder, (args, kwargs))
        return function(*args, **kwargs)


def _spec(first: Any, second: Any = None) -> Any:
    if not isinstance(first, tt.Tensor):
        return first
    pairs = zip(first.shape, (first if second is None else second).shape, strict=True)
    return KerasTensor([a if a == b else None for a, b in pairs], first.dtype.name)


def compute_output_spec(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns a nest of `KerasTensor`s like the result of `fn`, for arguments that may be such."""
    given = [each for each in tree.flatten((args, kwargs)) if isinstance(each, KerasTensor)]
    tries = _STAND_INS if any(None in each.shape for each in given) else _STAND_INS[:1]
    return tree.map_structure(_spec, *(_traced(fn, args, kwargs, each) for each in tries))
