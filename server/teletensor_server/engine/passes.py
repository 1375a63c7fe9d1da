"""Runs the operator's plugins over each function, before the op policy sees it."""

import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

from teletensor._wire.errors import FailedPreconditionError, InvalidArgumentError
from teletensor_server.policy.sources import suggestion

GROUP = "teletensor.passes"


class Passes:
    """The plugins that `--pass` names, loaded from their entry points. It is false if empty."""

    def __init__(self, names: Sequence[str]) -> None:
        self._passes = {name: _load(name) for name in names}

    def __bool__(self) -> bool:
        return bool(self._passes)

    def run(self, function: Any) -> None:
        """Runs each pass over a FunctionDef. A pass changes it in place, or returns another."""
        for name, each in self._passes.items():
            interface = _interface(function)
            try:
                result = each(function)
                if result is not None and result is not function:
                    function.CopyFrom(result)
            except Exception as error:
                raise FailedPreconditionError(
                    f"the pass {name} failed: {str(error) or repr(error)}"
                ) from None
            if _interface(function) != interface:
                raise FailedPreconditionError(
                    f"the pass {name} changed a function's name, inputs or outputs"
                )


def _interface(function: Any) -> tuple[Any, ...]:
    """Returns what no pass may change: the name, and the dtypes of the inputs and outputs."""
    signature = function.signature
    sides = signature.input_arg, signature.output_arg
    return signature.name, *([arg.type for arg in side] for side in sides)


def _load(name: str) -> Callable[[Any], Any]:
    known = importlib.metadata.entry_points(group=GROUP)
    if name not in known.names:
        hint = suggestion(name, known.names) or f"; there is {', '.join(sorted(known.names))}"
        raise InvalidArgumentError(f"--pass: no entry point {name!r} is in {GROUP}{hint}")
    try:
        plugin: Callable[[Any], Any] = known[name].load()
    except Exception as error:
        raise InvalidArgumentError(f"--pass {name}: cannot load it: {error!r}") from None
    if not callable(plugin):
        raise InvalidArgumentError(f"--pass {name}: {known[name].value} is not a function")
    return plugin
