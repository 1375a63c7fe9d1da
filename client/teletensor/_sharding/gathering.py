"""Tells the program when a tensor's shards have to be brought together."""

import sys
from types import FrameType
from typing import Any, cast

from teletensor._core.callers import PACKAGE_FOLDER, warn
from teletensor._sharding.tilings import Grid
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.summary import format_bytes

# The functions that decorators put around the public ones.
_WRAPPERS = {"run", "fast", "method", "<lambda>", "__call__"}
_USUAL = "if you mean that, first move it with to_device, to one device or to x.device.layout()"
_SAVING = "with remote=True, workers write numbers to a .npy, .safetensors or checkpoint in parts"


def report_gather(grid: Grid, op: str, size: int) -> None:
    """Warns that `op` gathers `size` bytes, or raises if the context's placement is explicit."""
    function = _public_function() or op
    named = function if function.lower() == op.lower() else f"{function} (op {op})"
    what = f"{named} gathers a sharded tensor of {format_bytes(size)} on one device"
    advice = _SAVING if function == "save" else _USUAL
    if cast(Any, grid._context).placement == "explicit":
        raise InvalidArgumentError(f'{what}, which placement="explicit" forbids; {advice}')
    warn(f"{what}; {advice}", UserWarning)


def _public_function() -> str | None:
    """Returns the name of the library's function that the program called."""
    frame: FrameType | None = sys._getframe()
    name = None
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        code = frame.f_code
        if code.co_filename.endswith("raw_ops.py"):
            name = None
        elif code.co_name not in _WRAPPERS and not code.co_name.startswith("_"):
            name = code.co_name
        frame = frame.f_back
    return name
