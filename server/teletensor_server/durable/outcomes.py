"""The ops whose results are logged, since running them again might give others."""

from collections.abc import Iterator, Sequence

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import error_class
from teletensor_server.durable import state_pb2 as sp
from teletensor_server.durable.hidden_state import has_hidden_state
from teletensor_server.durable.ledger import Ledger
from teletensor_server.durable.slot_graphs import Recipe
from teletensor_server.durable.updates import is_other_resource
from teletensor_server.durable.variables import Variable, signature_for
from teletensor_server.engine import private
from teletensor_server.engine.model_functions import Function
from teletensor_server.requests.request import payload_of
from teletensor_server.state.execution.ops import Op, id_of, inputs_of, kernel_of
from teletensor_server.state.memory.slots import Slot


def must_be_recorded(op: Op) -> bool:
    """Whether a replay could not run this op, or might get other results from it."""
    kernel, inputs = kernel_of(op), inputs_of(op)
    if kernel.traits.is_recorded:
        return True
    for slot in inputs:
        if slot.saved is not None and slot.saved.block is None:
            return True
        if kernel.takes_resource and is_other_resource(slot):
            return True
    return False


def log_results(
    ledger: Ledger, op: Op, results: Sequence[Slot], changed: Sequence[Variable]
) -> None:
    """Saves what an op has made and changed, and logs that."""
    if len(results) == 2:
        results[1].recipe = _recipe_for(op, *results)
    record = sp.Record(outcome=sp.Outcome(op=id_of(op)))
    variables = {*changed, *_new_variables(ledger, op, results)}
    ledger.history.append(*ledger.entry(record, results, record.outcome.outputs.extend, variables))


def log_failure(ledger: Ledger, outcome: sp.Outcome, changed: Sequence[Variable]) -> None:
    """Logs that an op failed or was cancelled, with the variables as it left them."""
    ledger.history.append(*ledger.entry(sp.Record(outcome=outcome), (), len, set(changed)))


def _new_variables(ledger: Ledger, op: Op, results: Sequence[Slot]) -> Iterator[Variable]:
    """Starts a record of each variable that a loaded model has come with."""
    for number, slot in enumerate(member for each in results for member in each.bundle):
        if slot.contents is not None and slot.contents.kept is None:
            id, signature = (
                f"{ledger.fingerprint}.{id_of(op)}.{number}",
                signature_for(slot.contents.dtype),
            )
            variable = ledger.services.variables.add(
                slot.contents, id, signature, slot.tensor.device
            )
            # The model's functions have the handle too, and would not bring the value back.
            variable.handle, variable.may_spill = slot.tensor, False
            yield variable


def _recipe_for(op: Op, answer: Slot, bundle: Slot) -> Recipe | None:
    """Returns how to get a payload again, if that is a file or a function with no state."""
    kernel, place, inputs, *_ = op
    is_file = kernel.op == "File.Open" and len(inputs) == 1
    is_function = kernel.op == "Model.Function" and not has_hidden_state(
        payload_of(bundle, Function)
    )
    if not (is_file or is_function):
        return None
    return Recipe(
        kernel.op, place.local, [x.readable() for x in inputs], private.view(answer.value)
    )


def hand_over(results: Sequence[Slot], outputs: Sequence[Slot]) -> None:
    """Gives an op's outputs the results that were made, or restored, in other slots."""
    for made, output in zip(results, outputs, strict=True):
        output.bundle, output.payload, output.recipe = made.bundle, made.payload, made.recipe
        output.contents = made.contents or output.contents
        output.take_value(made)


def cancellation(id: int) -> sp.Record:
    """Makes the outcome of an op that was cancelled before it began."""
    return sp.Record(outcome=sp.Outcome(op=id, cancelled=True))


def fails_the_same_again(op: Op, error: pb.Error) -> bool:
    """Whether a replay of an op that has failed would leave its variables as they are now."""
    is_shortage = issubclass(error_class(error.code), MemoryError)
    return not (is_shortage or kernel_of(op).traits.is_function or must_be_recorded(op))
