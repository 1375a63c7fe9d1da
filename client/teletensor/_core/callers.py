"""Telling the program's frames from the library's."""

import os
import sys
import warnings
from types import FrameType

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def program_frame(depth: int) -> FrameType:
    """The nearest frame outside the library. It is at least `depth` above the caller's."""
    frame = sys._getframe(depth + 1)
    while frame.f_code.co_filename.startswith(PACKAGE_FOLDER) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warns at the program's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
