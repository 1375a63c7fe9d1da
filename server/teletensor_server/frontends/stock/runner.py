"""Runs a stock client's kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from teletensor._wire import worker_pb2 as pb
from teletensor_server.engine.kernels import Kernel
from teletensor_server.frontends.stock.stock_context import StockContext
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.memory.slots import Slot


class Runner:
    """Runs kernels on the thread of one call or stream, in place of an executor."""

    def __init__(self, stock: StockContext, token: CancelToken) -> None:
        self.stock, self.token = stock, token
        self.ops_run = self.ops_counted = 0
        self.cause: Exception | None = None  # Why it was cancelled, if a peer is to blame.
        self.deferred: pb.Error | None = None  # The error of an op that had no output to carry it.
        self.calls: set[Any] = set()  # To peers.
        self._op_label: memoryview | None = None

    def fail(self, error: Exception) -> None:
        """Cancels the running work, and keeps `error` as the cause if it is the first."""
        if not self.token.cancelled:
            self.cause = error.with_traceback(None)
            self.token.cancel()

    def cancel_calls(self) -> None:
        for call in self.calls.copy():
            call.cancel()

    @contextmanager
    def running(self) -> Iterator["Runner"]:
        """Gives the thread a journal row, and cancels its work if the context ends meanwhile."""
        context = self.stock.context
        with context.lifetime.interrupting(self.token.cancel), context.watching(self) as row:
            self._op_label, site = row
            site[:] = bytes(len(site))
            yield self
        if context.ended is not None:  # The op may have made a resource since the sweep.
            context.resources.destroy()

    def run(self, kernel: Kernel, device: str, inputs: Sequence[Slot]) -> list[Slot]:
        """Runs one kernel, charges for its results, and returns them in new slots."""
        context, op_label = self.stock.context, self._op_label
        assert op_label is not None
        outputs = context.resource_table.outputs_for(kernel, device, inputs, object())
        op_label[:] = kernel.label
        try:
            results = context.meter.run(kernel, device, inputs, outputs, self.token.kernels)
        finally:
            op_label[:] = bytes(len(op_label))
            self.ops_run += 1
        for slot, value in zip(outputs, results, strict=True):
            slot.value = value
        return outputs
