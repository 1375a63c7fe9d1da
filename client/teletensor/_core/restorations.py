"""When a failed write was last undone, so that what was made of its result is made again.

The handle that a failed write gave holds an error at first, and the old value once that error has
been raised. A view or a copy made in between would keep the error for good.
"""

from teletensor._core.handle import Handle

latest = 0  # The next id, as of the last time that any tensor got its value back.


def is_outdated(made: Handle, source: Handle) -> bool:
    """Whether `made` must be made again, as `source` may have got its value back since."""
    if made.device is not None and source.device is not None and source.device._is_custom:
        parts = zip(made.device._parts(made), source.device._parts(source), strict=False)
        return any(is_outdated(*pair) for pair in parts)
    return hasattr(source, "written") and type(made.ref) is int and 0 < made.ref < latest
