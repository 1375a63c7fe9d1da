"""Which variables and other state an op reads and updates, and getting them ready for it."""

from teletensor._wire.errors import decode_error
from teletensor_server.durable.hidden_state import VARIABLE
from teletensor_server.durable.ledger import Ledger
from teletensor_server.durable.saving import is_resource
from teletensor_server.durable.spilling import Spiller
from teletensor_server.durable.traits import Traits, has_updates
from teletensor_server.durable.variables import Variable, variables_in
from teletensor_server.engine import private
from teletensor_server.engine.model_functions import Function
from teletensor_server.requests.request import payload_of
from teletensor_server.state.execution.ops import Op, inputs_of, kernel_of, outputs_of, target_of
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


def prepare_unseen_variables(ledger: Ledger, op: Op) -> list[Variable]:
    """Gets ready the variables that an op reaches with no handle that we know.

    No op pins those, so they stay in memory for good. It returns the ones that may be updated.
    """
    traits: Traits = kernel_of(op).traits
    services, prefix = ledger.services, f"{ledger.fingerprint}."
    reached = [x for each in traits.hidden_state for x in ledger.variables_named(each.variable)]
    for variable in reached:
        services.spiller.keep_in_memory(variable)
        if variable.lost is not None:
            raise decode_error(variable.lost)
    if not traits.has_updates:
        return []
    if traits.hidden_state or any(map(is_other_resource, inputs_of(op))):
        loose = services.variables.where(lambda x: x.is_loose and x.id.startswith(prefix))
        reached += (each for each in loose if not each.is_shared)
    return reached


def note_hidden_handles(spiller: Spiller, op: Op) -> None:
    """Keeps in memory the variables whose handles an op treats as data."""
    for variable, _ in uses_of(op):
        spiller.keep_in_memory(variable)
        variable.is_loose = True


def follow_handles(op: Op) -> None:
    """Ties each result that is the handle of one of the op's variables to that variable."""
    results = outputs_of(target_of(op))
    if kernel_of(op).op == VARIABLE:  # From now on a function may find it by its name.
        for variable in variables_in(results):
            variable.handle = results[0].tensor
    elif handles := list(filter(is_other_resource, results)):
        given = {private.resource_of(each.handle): each.contents for each, _ in uses_of(op)}
        for slot in handles:
            slot.contents = given.get(private.resource_of(slot.tensor), slot.contents)


def made_state(ledger: Ledger, op: Op) -> set[bytes]:
    """Returns the keys of the hidden state that an op makes, and that no snapshot will have."""
    hidden = kernel_of(op).traits.hidden_state
    return {x.key for x in hidden if x.is_made_here and not ledger.variables_named(x.variable)}


def check_hidden_state(ledger: Ledger, op: Op) -> None:
    """Refuses an op that would begin afresh what went with the last engine."""
    for each in kernel_of(op).traits.hidden_state:
        if each.key in ledger.lost_state and not ledger.variables_named(each.variable):
            raise decode_error(ledger.loader.loss(each.loss.why, each.loss.what))
    ledger.hidden_state |= made_state(ledger, op)
