"""Finds our function for one of NumPy's, and passes it the arguments that NumPy's was given."""

import importlib
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from teletensor._array.linalg import factorisations
from teletensor._array.rules.conversion import as_tensor
from teletensor._numpy import linalg
from teletensor._numpy.keywords import unsupported
from teletensor._numpy.questions import stand_in

Function = Callable[..., Any]

_MODULES = {
    "numpy": "teletensor",
    "numpy.fft": "teletensor.fft",
    "numpy.linalg": "teletensor.linalg",
    "numpy.lib.stride_tricks": "teletensor",
}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_NOT_GIVEN: Any = vars(np)["_NoValue"]


def _eig(a: Any) -> factorisations.EigResult:
    return factorisations.EigResult(
        *linalg.real_if_possible(a := as_tensor(a), *factorisations.eig(a))
    )


def _eigvals(a: Any) -> Any:
    return linalg.real_if_possible(a := as_tensor(a), factorisations.eigvals(a))[0]


def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Any:
    if rtol is _NOT_GIVEN:
        return linalg.pinv(a, rcond=1e-15 if rcond is None else rcond, hermitian=hermitian)
    return linalg.pinv(a, rtol=rtol, rcond=rcond, hermitian=hermitian)


def _about_dtypes(function: Function) -> Function:
    return lambda *args, **kwargs: function(*map(stand_in, args), **kwargs)


# Where our function of that name means something else, or follows the Array API standard.
_DIFFERENT: dict[Function, Function | None] = {
    np.save: None,
    np.can_cast: _about_dtypes(np.can_cast),
    np.result_type: _about_dtypes(np.result_type),
    np.linalg.eig: _eig,
    np.linalg.eigvals: _eigvals,
    np.linalg.pinv: _pinv,
}


@cache
def ours_for(theirs: Function) -> Function | None:
    """Returns the function that does on a worker what one of NumPy's does, if there is one."""
    if theirs in _DIFFERENT:
        return _DIFFERENT[theirs]
    module = _MODULES.get("numpy" if isinstance(theirs, np.ufunc) else theirs.__module__)
    return getattr(importlib.import_module(module), theirs.__name__, None) if module else None


@cache
def _signature(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Older versions of NumPy have none for their functions in C.
        return None


@cache
def _parameters(ours: Function) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(ours).parameters)


@cache
def _leading(ours: Function) -> int:
    """Counts the arguments that come in NumPy's order, and so can be passed on as they are."""
    parameters = _parameters(ours).values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return 1 << 30
    return sum(each.kind in _POSITIONAL for each in parameters)


def adapted(
    theirs: Function, ours: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Returns a call of NumPy's function as one of ours, or raises if ours lacks a keyword."""
    count, signature = _leading(ours), _signature(theirs)
    if not kwargs and len(args) <= count:
        return list(args), {}
    known, leading, named = _parameters(ours), list(args[:count]), dict(kwargs)
    parameters = dict(signature.parameters) if signature else {}
    names = [name for name, each in parameters.items() if each.kind in _POSITIONAL]
    named |= dict(zip(names[count:], args[count:], strict=False))
    if len(args) > max(count, len(names)):
        return list(args), named
    # Ours may have other names for its first arguments, or take them only by position.
    while len(leading) < min(count, len(names)) and names[len(leading)] in named:
        leading.append(named.pop(names[len(leading)]))
    takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
    for name, value in list(named.items()):
        if value is _NOT_GIVEN or (name in parameters and value is parameters[name].default):
            del named[name]
        elif name not in known and not takes_any:
            raise unsupported(theirs.__name__, f"{name}=")
    return leading, named
