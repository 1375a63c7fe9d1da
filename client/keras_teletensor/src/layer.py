"""What each Keras layer needs on this backend."""

from contextvars import ContextVar
from typing import Any

from keras.src import tree
from keras.src.backend.common import get_keras_mask, set_keras_mask

import teletensor as tt

running_layer: ContextVar[Any] = ContextVar("running_layer", default=None)  # The innermost.


class BackendLayer:
    """A base class of `keras.Layer`, which comes before `Operation`."""

    build: Any

    def __init__(self) -> None:
        # A layer is often built during a trace, and what it makes then has to outlive that.
        self.build = tt.init_scope()(self.build)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = running_layer.set(self)
        try:
            with tt.out_of_place():  # Layers are written for tensors that never change.
                outputs = super().__call__(*args, **kwargs)  # type: ignore[misc]
        finally:
            running_layer.reset(outer)
        if type(outputs) is tt.Tensor or not any(map(_is_view, tree.flatten(outputs))):
            return outputs
        return tree.map_structure(_detached, outputs)


def _is_view(leaf: Any) -> bool:
    return isinstance(leaf, tt.Tensor) and type(leaf) is not tt.Tensor


def _detached(leaf: Any) -> Any:
    """Makes a view a tensor of its own, so that a write to a layer's output misses its input."""
    if not _is_view(leaf):
        return leaf
    plain = leaf.copy()  # The worker copies nothing until one of the two is written to.
    set_keras_mask(plain, get_keras_mask(leaf))
    return plain
