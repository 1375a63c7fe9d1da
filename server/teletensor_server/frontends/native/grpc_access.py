"""Checks who makes each call."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import grpc
from grpc_health.v1 import health

from teletensor._wire.errors import UnauthenticatedError
from teletensor_server.policy.access import Access, Caller, bearer_token


class Call(Protocol):
    """What a method needs of gRPC's `ServicerContext`. A call on the data port has the same."""

    def invocation_metadata(self) -> Any: ...

    def auth_context(self) -> Any: ...

    def add_callback(self, callback: Callable[[], None]) -> bool: ...

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn: ...


def caller_of(access: Access, call: Call) -> Caller:
    """Identifies who makes a call, and ends the call if its token is no longer good."""
    names: list[Any] = list(call.auth_context().get("x509_common_name", ()))
    try:
        return access.identify(
            _token(call.invocation_metadata()), names[0].decode(errors="replace") if names else None
        )
    except UnauthenticatedError as error:
        call.abort(error.code, str(error))


def _token(metadata: Any) -> str | None:
    return next((bearer_token(value) for key, value in metadata if key == "authorization"), None)


class AuthInterceptor(grpc.ServerInterceptor):
    """Refuses a call with a bad token before any message is read, unless it is for health."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def intercept_service(
        self, continuation: Callable[[Any], Any], details: grpc.HandlerCallDetails
    ) -> Any:
        if not details.method.startswith(f"/{health.SERVICE_NAME}/"):
            try:
                self._access.identify(_token(details.invocation_metadata))
            except UnauthenticatedError as error:
                code, message = error.code, str(error)
                return grpc.stream_stream_rpc_method_handler(
                    lambda _, call: call.abort(code, message)
                )
        return continuation(details)
