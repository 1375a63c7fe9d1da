"""Telling the program's frames from those of this library, and of others that work on tensors."""

import os
import sys
import warnings
from types import FrameType

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

# They queue ops for a program, or stand between two that do. A line in them helps no user.
_LIBRARIES = """array_api_compat array_api_extra contextlib einops functools joblib keras keras_hub
keras_teletensor numpy optree scipy sklearn typing xarray"""


class _LibraryFiles(dict[str, bool]):
    """Says whether a file is a library's. It is a dict since every op asks."""

    def __missing__(self, file: str) -> bool:
        # If a library's code is running, it has been imported.
        paths = [getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES.split()]
        places = [path.removesuffix("__init__.py") for path in paths if path]
        found = self[file] = file.startswith((PACKAGE_FOLDER, *places))
        return found


is_library_file = _LibraryFiles()


def calling_frame(depth: int) -> FrameType:
    """The nearest frame outside this package. It is at least `depth` above the caller's."""
    frame = sys._getframe(depth + 1)
    while frame.f_code.co_filename.startswith(PACKAGE_FOLDER) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def program_frame(depth: int) -> FrameType:
    """The nearest frame outside the libraries. It is at least `depth` above the caller's."""
    frame = sys._getframe(depth + 1)
    while is_library_file[frame.f_code.co_filename] and frame.f_back is not None:
        frame = frame.f_back
    return frame


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warns at the program's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and is_library_file[frame.f_code.co_filename]:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
