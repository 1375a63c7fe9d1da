"""Lets NumPy itself compute a call, on the values of its tensors."""

from collections.abc import Callable, Iterator
from typing import Any

from teletensor._array.tensor.pickling import is_unsent
from teletensor._core.implicit_fetches import refuse_if_strict, warn_of_fetch
from teletensor._core.tensor import Tensor
from teletensor._wire.protocol import CHUNK_BYTES


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors among some arguments, and in their lists."""
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for each in value:
            yield from tensors_in(each)


def _replaced(value: Any, arrays: dict[int, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, arrays) for each in value)
    return arrays.get(id(value), value)


def call_here(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], why: str = ""
) -> Any:
    """Fetches the tensors, with a warning or an error as the mode says, and calls `function`.

    If `out` is a tensor, the result goes back there. `why` says what has no remote form.
    """
    tensors = {id(each): each for each in tensors_in([args, list(kwargs.values())])}
    remote = [x for x in tensors.values() if not is_unsent(x) and x.device._runs_ops]
    context = remote[0].device._context if remote else None
    if context is not None:
        refuse_if_strict(context, why)
    arrays = {key: each.numpy() for key, each in tensors.items()}
    size = sum(arrays[id(each)].nbytes for each in remote)
    if context is not None and (context.numpy_mode != "fetch" or size > CHUNK_BYTES):
        warn_of_fetch(context, size, why)
    result = function(
        *_replaced(args, arrays), **{k: _replaced(x, arrays) for k, x in kwargs.items()}
    )
    written = {id(arrays[id(each)]): each for each in tensors_in(kwargs.get("out"))}
    for each in written.values():
        each[...] = arrays[id(each)]
    return _replaced(result, written) if written else result
