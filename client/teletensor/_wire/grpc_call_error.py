"""The error of a call that has gone around gRPC."""

import grpc


class CallError(grpc.RpcError):
    """A call on the data port or the shortcut has failed. It reads as gRPC's own error would."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details
