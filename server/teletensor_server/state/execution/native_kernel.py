"""The base of the worker's own kernels, which `requests/` defines and the planner runs."""

from collections.abc import Sequence

from teletensor_server.engine.kernels import Kernel
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.memory.slots import Slot


class NativeKernel(Kernel):
    """A kernel that works on slots, where other kernels work on their values."""

    def perform(
        self, device: str, inputs: Sequence[Slot], outputs: Sequence[Slot], token: CancelToken
    ) -> None:
        """Gives `outputs` their values."""
        raise NotImplementedError
