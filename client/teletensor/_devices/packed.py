"""Variables on several devices, under one handle."""

from collections.abc import Sequence
from typing import Any, Self

from teletensor._array.variable import Variable, variable_of
from teletensor._core.device import Device
from teletensor._core.dispatch import VariableHandle
from teletensor._core.handle import Handle, new_local_ref
from teletensor._core.placement import resolve
from teletensor._core.scope import current_scope
from teletensor._core.tensor import Tensor, wrap
from teletensor._devices.parallel import ParallelDevice
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


class _PackedHandle(VariableHandle):
    """Stands for whichever of several variables is where an op runs."""

    __slots__ = ("_parallel", "_parts")
    follows_op = True

    def __init__(self, parts: list[VariableHandle]) -> None:
        super().__init__(parts[0].resource, parts[0].read)
        self.ref = new_local_ref()
        self._parts = parts
        self._parallel: dict[Device, VariableHandle] = {}

    def current(self) -> Handle:
        return self.part_for(current_scope().device).current()

    def part_for(self, where: Device | str | None) -> VariableHandle:
        first = self._parts[0]
        if where is None:
            return first
        assert first.device is not None
        device = resolve(where, first.device._context)
        if isinstance(device, ParallelDevice):
            return self._on_parallel(device)
        homes = {each.device: each for each in self._parts if each.device is not None}
        near = (each for home, each in homes.items() if home.address_space == device.address_space)
        found = homes.get(device) or next(near, None)
        if found is None:
            raise InvalidArgumentError(
                f"a packed variable has no component on {device}, only on "
                + ", ".join(map(str, homes))
            )
        return found

    def _on_parallel(self, device: ParallelDevice) -> VariableHandle:
        """Returns the variable as a parallel device sees it: a part for each component."""
        if device not in self._parallel:
            parts = [self.part_for(each).resource for each in device.devices]
            resource = device._resource(parts, parts[0].variable)
            resource.ref = self.ref  # So that a tape takes it for the packed variable.
            self._parallel[device] = VariableHandle(resource, self._parts[0].read)
        return self._parallel[device]


class _PackedVariable(Variable):
    """What `pack` returns. An update goes to the one component that the scope or value picks."""

    __slots__ = ()
    _stand_in: _PackedHandle

    @property
    def _resource(self) -> Tensor:
        """The resource of the scope's component, which `graph.run` takes for a target."""
        return wrap(self._stand_in.part_for(current_scope().device).resource)

    def _update_target(self, what: str, value: object) -> Any:
        beside = value.device if isinstance(value, Tensor) and value.device._runs_ops else None
        where = current_scope().device or beside
        if where is None:
            raise InvalidArgumentError(
                f"{what}: say which component of the packed variable, with tt.device"
            )
        resource = self._stand_in.part_for(where).resource
        return variable_of(resource, resource.variable)

    def _update(self, name: str, kernel: str, value: Any, **attrs: Any) -> Self:
        self._update_target(name, value)._update(name, kernel, value, **attrs)
        return self


def pack(variables: Sequence[Variable]) -> Variable:
    """Makes one variable of several, each on a device of its own.

    An op or a function that uses it reads or updates the one on its own device, or else on its own
    worker. On a `ParallelDevice`, each component uses its own.
    """
    variables = [] if isinstance(variables, Tensor) else list(variables)
    plain = (isinstance(v, Variable) and not isinstance(v, _PackedVariable) for v in variables)
    if not variables or not all(plain):
        raise InvalidTypeError("pack takes a list of one or more variables")
    if len({(each.dtype, each._stand_in.shape) for each in variables}) > 1:
        kinds = ", ".join(f"{each.dtype} {each.shape}" for each in variables)
        raise InvalidArgumentError(f"pack: the variables' dtypes or shapes differ: {kinds}")
    if len({each.device for each in variables}) < len(variables):
        raise InvalidArgumentError("pack: two of the variables are on one device")
    packed = object.__new__(_PackedVariable)
    packed._stand_in = _PackedHandle([each._stand_in for each in variables])
    return packed
