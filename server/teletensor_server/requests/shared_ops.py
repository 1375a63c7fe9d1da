"""The `Shared.*` requests, by which the clients of one name share things."""

from typing import Any

from teletensor._wire.errors import PermissionDeniedError
from teletensor_server.requests.request import Request
from teletensor_server.state.context import Context
from teletensor_server.state.shared import Call, SharedItem

# For each op `Shared.<verb>`, the method of `Shared` that serves it.
METHODS = {
    "Publish": "publish",
    "Lookup": "lookup",
    "Unpublish": "unpublish",
    "List": "names",
    "Set": "set",
    "Get": "get",
    "Delete": "delete",
    "Barrier": "barrier",
    "Put": "put",
    "Take": "take",
    "Await": "await_",
    "Close": "close",
    "Size": "size",
}


def share(method: str, context: Context, request: Request) -> Any:
    """Serves a `Shared.*` request by the named method of `Shared`, once its inputs are checked."""
    for slot in request.inputs:
        kind = slot.describe()[0]._kind
        # Any other resource, and a variable with a name, ends with its context.
        if kind == "opaque" and not (slot.variable is not None and slot.variable.anonymous):
            raise PermissionDeniedError("only tensors and unnamed variables can be shared")
    call = Call(context, request.token, request.inputs)
    answer = context.shared.perform(method, call, request.fields)
    if isinstance(answer, SharedItem):
        request.bundle, answer = answer.slots, answer.description
    return answer
