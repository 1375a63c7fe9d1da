"""The gRPC server for TensorFlow's own clients. They have no TLS and no tokens."""

import grpc

from teletensor._wire.addresses import Address
from teletensor._wire.errors import UnavailableError
from teletensor._wire.grpc_stub import link_options
from teletensor_server.frontends.call_threads import CallThreads
from teletensor_server.frontends.stock.grpc_service import Service
from teletensor_server.state.worker import Worker

_OPTIONS = dict(link_options(60, 30)) | {
    "grpc.max_receive_message_length": -1,  # A tensor is one message.
    "grpc.http2.max_ping_strikes": 0,
    "grpc.so_reuseport": 0,
}


class StockServer:
    """Serves TensorFlow's protocol at `address`, from the moment that it is made."""

    def __init__(self, worker: Worker, address: Address) -> None:
        pool = CallThreads("stock")
        self.service = Service(worker)
        self._server = grpc.server(pool, [self.service], options=list(_OPTIONS.items()))
        try:
            self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}: the address is in use") from None
        self._server.start()

    def stop(self) -> None:
        self._server.stop(0).wait(1)
