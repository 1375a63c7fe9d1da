"""Which variables an op reads and updates, and getting them ready for it."""

from teletensor._wire.errors import decode_error
from teletensor_server.durable.ledger import Ledger
from teletensor_server.durable.saving import is_resource
from teletensor_server.durable.spilling import Spiller
from teletensor_server.durable.traits import Traits, has_updates
from teletensor_server.durable.variables import Variable
from teletensor_server.engine.model_functions import Function
from teletensor_server.requests.request import payload_of
from teletensor_server.state.execution.ops import Op, inputs_of, kernel_of
from teletensor_server.state.execution.variable_uses import Use
from teletensor_server.state.memory.slots import Slot

PASS_HANDLES_ON = ("Identity", "IdentityN")  # They do not look at a variable.
_UPDATE = int(Use.UPDATE)  # A flag's `&` runs Python code.


def is_other_resource(slot: Slot) -> bool:
    """Whether it is a handle to anything but a variable that we keep track of."""
    return (slot.contents is None or slot.contents.kept is None) and is_resource(slot)


def uses_of(op: Op) -> list[tuple[Variable, int]]:
    """Returns the variables among an op's inputs, with what it does to each."""
    kernel, inputs = kernel_of(op), inputs_of(op)
    uses = kernel.uses
    if kernel.op == "Model.Call" and not _call_has_updates(inputs[0]):
        uses = [Use.READ] * len(inputs)
    found = []
    for slot, use in zip(inputs, uses, strict=False):
        if slot.contents is not None and (variable := slot.contents.kept) is not None:
            if variable.handle is None:
                variable.handle = slot.tensor
            found.append((variable, use))
    return found


def _call_has_updates(function: Slot) -> bool:
    try:
        return has_updates(payload_of(function, Function).call().ops)
    except Exception:  # The call will fail for the same reason.
        return False


def may_update_any(op: Op) -> bool:
    """Whether it may reach a variable by its name, or through a handle that we cannot follow."""
    traits: Traits = kernel_of(op).traits
    if not traits.has_updates:
        return False
    return traits.has_name or any(map(is_other_resource, inputs_of(op)))


def prepare_variables(spiller: Spiller, op: Op) -> list[Variable]:
    """Brings back an op's variables, and returns those that it updates. Raises if one is lost."""
    name, changed, now = kernel_of(op).op, [], spiller.tick()
    for variable, use in () if name in PASS_HANDLES_ON else uses_of(op):
        variable.used_at = now
        if variable.away is not None:
            spiller.bring_back_variable(variable)
        if variable.lost is not None:
            if name != "AssignVariableOp":
                raise decode_error(variable.lost)
            variable.set(inputs_of(op)[1])  # The op would compare its shape with a blank's.
        if _UPDATE & int(use):
            changed.append(variable)
    return changed


def own_variables(ledger: Ledger) -> list[Variable]:
    """Brings back all of a context's variables, for good since no op pins them, and lists them."""
    prefix, services = f"{ledger.fingerprint}.", ledger.services
    own = services.variables.where(lambda each: each.id.startswith(prefix))
    own = [each for each in own if each.handle is not None and not each.is_shared]
    for variable in own:
        variable.may_spill = False
        services.spiller.bring_back_variable(variable)
    return own
