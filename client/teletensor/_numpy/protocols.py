"""Tensor's hooks for NumPy's functions and ufuncs, which do as the context's `numpy` mode says.

A hook's argument `numpy_function` is how a warning about a fetch learns what the program called.
"""

import inspect
from collections.abc import Collection
from typing import Any

import numpy as np

from teletensor._array import elementwise, special
from teletensor._array.rules.ops import context_of
from teletensor._array.tensor.pickling import has_no_context
from teletensor._core.tensor import Tensor
from teletensor._numpy.adapting import adapted, ours_for
from teletensor._numpy.fetching import call_here
from teletensor._numpy.ufunc_calls import ufunc
from teletensor._wire.errors import (
    InvalidTypeError,
    NoRemoteFormError,
    StrictFetchError,
    TracedValueError,
)

# These change their first argument, so a fetched copy of a tensor would not do.
_WRITING = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
_NEVER_FETCHED = {np.astype, np.can_cast, np.result_type}  # NumPy's own would refuse a tensor.
# NumPy calls an array's method for these, if it has one that takes the arguments. Release 0.1.0
# had none, or for the second group none with these keywords, so NumPy fetched.
_ALWAYS_FETCHED = {np.argpartition, np.choose, np.compress, np.cumprod, np.searchsorted}
_FETCHED_WITH = {
    np.argmax: {"out"},
    np.argmin: {"out"},
    np.argsort: {"order"},
    np.clip: {"where", "dtype", "casting", "order", "subok"},
    np.cumsum: {"out"},
    np.take: {"out", "mode"},
}


def _mode_of(x: Tensor) -> str:
    return "fetch" if has_no_context(x) else context_of(x).numpy_mode


def _is_foreign(kind: type) -> bool:
    """Whether it is another library's array, or one with a mask that an upload would lose."""
    return not issubclass(kind, Tensor) and kind is not np.ndarray


def array_function(
    x: Tensor,
    numpy_function: Any,
    types: Collection[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Implements `Tensor.__array_function__`."""
    if not hasattr(numpy_function, "_implementation") and (maker := ours_for(numpy_function)):
        return maker(*args, **kwargs)  # As in `np.zeros(3, like=x)`.
    writes = numpy_function in _WRITING and isinstance(args[0] if args else x, Tensor)
    if _mode_of(x) == "fetch" and not (writes or numpy_function in _NEVER_FETCHED):
        return _as_released(numpy_function, types, args, kwargs)
    ours, why = ours_for(numpy_function), ", as it has no remote form"
    if ours is not None and (writes or not any(map(_is_foreign, types))):
        try:
            leading, named = adapted(numpy_function, ours, args, kwargs)
            if not isinstance(named.get("out"), np.ndarray):
                return ours(*leading, **named)
            why = ", as out is a NumPy array"
        except InvalidTypeError as error:
            if writes or not _numpy_may_do_better(error):
                raise
            why = f" ({error})"
    return call_here(numpy_function, args, kwargs, why)


def _numpy_may_do_better(error: TypeError) -> bool:
    """Whether an error is about what a worker lacks, such as dates or complex numbers' order."""
    return not isinstance(error, StrictFetchError | TracedValueError)


def _as_released(
    numpy_function: Any, types: Collection[type], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Gives the result that a call had before tensors had this hook, of the same type."""
    has_own_hook = (
        getattr(x, "__array_function__", None) is not np.ndarray.__array_function__
        for x in types
        if _is_foreign(x)
    )
    if (
        any(has_own_hook)
        or numpy_function in _ALWAYS_FETCHED
        or _has_new_keyword(numpy_function, args, kwargs)
    ):
        return call_here(numpy_function, args, kwargs)
    try:
        return numpy_function._implementation(*args, **kwargs)
    except (AttributeError, TypeError) as error:
        # NumPy may have taken the tensor for one of its arrays. A callback is not run twice.
        if isinstance(error, TracedValueError) or any(map(inspect.isroutine, args)):
            raise
    return call_here(numpy_function, args, kwargs)


def _has_new_keyword(numpy_function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if numpy_function not in _FETCHED_WITH or (ours := ours_for(numpy_function)) is None:
        return False
    named = adapted(numpy_function, ours, args, kwargs)[1]
    return any(
        named.get(x) is not None and not (x == "mode" and named[x] == "raise")
        for x in _FETCHED_WITH[numpy_function]
    )


def _for_ufunc(x: Tensor, theirs: np.ufunc) -> Any:
    """Returns our function for a ufunc of NumPy's or of SciPy's, or None."""
    name = theirs.__name__
    if getattr(np, name, None) is not theirs:
        ours = getattr(special, name, None) if name in special.__all__ else ours_for(theirs)
        return ours and ufunc(ours, theirs=theirs)
    if name in ("fabs", "rint") and not context_of(x).has_numpy_dtypes:  # They kept integers so.
        return ufunc(elementwise.abs if name == "fabs" else elementwise.round, theirs=theirs)
    return ours_for(theirs)


def array_ufunc(
    x: Tensor, numpy_function: np.ufunc, method: str, *inputs: Any, **options: Any
) -> Any:
    """Implements `Tensor.__array_ufunc__`."""
    name, mode = numpy_function.__name__, context_of(x).numpy_mode
    ours = getattr(_for_ufunc(x, numpy_function), method, None)
    is_written = method == "at" and isinstance(inputs[0], Tensor)
    why = ", as it has no remote form"
    if method == "at" and not is_written:
        why = ", as `at` writes to a NumPy array"
    elif mode != "fetch" and any(isinstance(each, np.ndarray) for each in options.get("out", ())):
        why = ", as the result goes to a NumPy array"
    elif ours is not None:
        try:
            given = {k: v for k, v in options.items() if v is not vars(np)["_NoValue"]}
            return ours(*inputs, **given)
        except TypeError as error:
            if mode == "fetch" or is_written or not _numpy_may_do_better(error):
                raise
            why = f" ({error})"
    elif mode == "fetch":
        call = name if method == "__call__" else f"{name}.{method}"
        raise InvalidTypeError(
            f"the ufunc {call} has no remote form; pass x.numpy() to compute it here"
        )
    if is_written:
        raise NoRemoteFormError(f"{name}.at has no remote form")
    return call_here(getattr(numpy_function, method), inputs, options, why)
