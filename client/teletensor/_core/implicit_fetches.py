"""Warns or raises when NumPy downloads a tensor, and finds the call and the line to blame."""

import site
import sys
import sysconfig
import warnings
from functools import cache
from types import FrameType

from teletensor._core.callers import PACKAGE_FOLDER
from teletensor._core.device import Backend
from teletensor._wire.errors import StrictFetchError
from teletensor._wire.summary import format_bytes

_CONVERSION = "np.array or np.asarray"


def public_name(function: object) -> str:
    """Returns the name by which a program calls a function of NumPy's, such as `np.linalg.det`."""
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module.replace('numpy', 'np', 1)}.{getattr(function, '__name__', function)}"


def refuse_if_strict(context: Backend, why: str = "") -> None:
    """Raises if the context lets NumPy download nothing. `why` says what has no remote form."""
    if context.numpy_mode == "strict":
        raise StrictFetchError(
            f'{_culprit()[0]} would fetch a tensor{why}, which numpy="strict" forbids. Pass it '
            "x.numpy() to compute here"
        )


def warn_of_fetch(context: Backend, size: int, why: str = "") -> None:
    """Warns that NumPy has downloaded `size` bytes, unless this line has had that warning."""
    name, frame, level = _culprit()
    if (line := (frame.f_code.co_filename, frame.f_lineno)) in context.warned_lines:
        return
    context.warned_lines.add(line)
    advice = "If that is meant, call x.numpy()"
    if context.numpy_mode == "fetch":
        advice += '. To keep NumPy\'s functions on the worker, connect with numpy="remote"'
    else:
        advice += '. With numpy="strict" it is an error'
    message = f"{name} fetched {format_bytes(size)} from the worker{why}. {advice}"
    warnings.warn(message, UserWarning, stacklevel=level)


@cache
def _library_folders() -> tuple[str, ...]:
    installed = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    return *installed, "<frozen"


def _culprit() -> tuple[str, FrameType, int]:
    """Returns the function that the program called, the calling frame, and its `stacklevel`.

    The program is the innermost code that is not installed. If all is, it is whatever called NumPy.
    """
    frames = [sys._getframe(1)]
    while (outer := frames[-1].f_back) is not None:
        frames.append(outer)
    files = [each.f_code.co_filename for each in frames]
    folders = PACKAGE_FOLDER, *_library_folders()
    own = [n for n, file in enumerate(files) if not file.startswith(folders)]
    outside = [n for n, each in enumerate(frames) if _package(each) not in ("teletensor", "numpy")]
    depth = (own or outside or [len(frames) - 1])[0]
    return _name_of(frames[depth - 1]), frames[depth], depth + 1


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _name_of(called: FrameType) -> str:
    """Returns the name of the function that this frame is running, or is standing in for."""
    if _package(called) != "teletensor":
        return f"{_package(called).replace('numpy', 'np')}.{called.f_code.co_qualname}"
    function = called.f_locals.get("numpy_function")  # The hooks for NumPy's protocols have it.
    if function is not None:
        return public_name(function)
    return _CONVERSION if called.f_code.co_name == "__array__" else called.f_code.co_name
