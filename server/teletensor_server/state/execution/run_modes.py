"""How an op ran, as a profile shows it. One that ran plainly has its kernel's library instead."""

from typing import NamedTuple

from teletensor_server.state.execution.ops import Op

VIEW, COPY, IN_PLACE = "view", "copy", "in place"
FUSED, XLA, TENSORFLOW = "fused", "XLA", "TensorFlow"
ON_CPU = "CPU fallback"  # It was given a GPU, which has no kernel for it or for a part of it.


class Companion(NamedTuple):
    """An op from the window that ran with the first."""

    op: Op
    how: str
    nanoseconds: int
