"""The gRPC server, with health and reflection."""

from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from teletensor._wire.addresses import Address
from teletensor._wire.errors import UnavailableError
from teletensor._wire.grpc_stub import LARGE_READS, SERVICE, link_options, socket_target
from teletensor_server.frontends.call_threads import CallThreads
from teletensor_server.frontends.native.grpc_access import AuthInterceptor
from teletensor_server.frontends.native.grpc_service import Service
from teletensor_server.frontends.native.link import Link
from teletensor_server.policy.access import Access
from teletensor_server.state.context import Context
from teletensor_server.state.worker import Worker

_OPTIONS = [
    *link_options(60, 30),
    *LARGE_READS,
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.so_reuseport", 0),  # Or two workers would silently share a port.
]


class Server:
    """Serves Teletensor's own protocol at `address`, from the moment that it is made."""

    def __init__(
        self,
        worker: Worker,
        access: Access,
        address: Address,
        data_address: Address | None,
        link_for: Callable[[Context], Link],
    ) -> None:
        pool = CallThreads("rpc")
        self.service = Service(worker, access, address, data_address, link_for)
        self._server = grpc.server(
            pool, [self.service.handler()], [AuthInterceptor(access)], _OPTIONS
        )
        self._health = health.HealthServicer()
        self._health.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server
        )
        target = socket_target(address) if address.is_unix else str(address)
        try:
            if (tls := access.tls) is None:
                self._server.add_insecure_port(target)
            else:
                pair: Any = (tls.key, tls.cert)
                credentials = grpc.ssl_server_credentials([pair], tls.ca, tls.ca is not None)
                self._server.add_secure_port(target, credentials)
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {address}: the address is in use") from None
        self._server.start()

    def stop_advertising(self) -> None:
        """Has health checks say that it is not serving. Calls are still answered."""
        self._health.enter_graceful_shutdown()

    def stop(self, grace: float) -> None:
        """Stops serving, and gives calls that are running `grace` seconds to end."""
        self.service.end_standing_calls()
        self._server.stop(grace).wait(grace + 1)
