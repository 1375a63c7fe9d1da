"""`x.shape = ...`, which reshapes `x` itself. Its base and its views keep their own shapes."""

from typing import Any

from teletensor._array.rearranging import reshape
from teletensor._array.rules.layouts import Strided, layout_of
from teletensor._array.rules.ops import known_shape, op
from teletensor._array.rules.sizes import reshaped_like, shape_vector
from teletensor._array.views import Cut, CutPath, View, base_of, views_of
from teletensor._array.writes import writer_of
from teletensor._core.dispatch import current_handler
from teletensor._core.scope import DeviceScope, current_scope
from teletensor._core.tensor import Tensor, as_array, move
from teletensor._wire.errors import CopyNeededError, FixedShapeError


def set_shape(x: Tensor, shape: Any) -> None:
    """Gives `x` another shape, if NumPy could do that without a copy."""
    if x._handle.is_variable:
        raise FixedShapeError("a variable's shape cannot be assigned: use x.reshape(shape)")
    current_handler().check_write(base_of(x)._handle)
    home = x.device if x.device._runs_ops else current_scope().device
    with writer_of(base_of(x)).lock, DeviceScope(home):
        try:
            reshaped = reshape(x, shape, copy=False)
        except CopyNeededError:
            raise FixedShapeError(
                f"this tensor needs a copy to take shape {shape}: use x.reshape(shape)"
            ) from None
        value = move(reshaped._handle, x.device)
        if isinstance(x, View) and isinstance(reshaped, View) and base_of(x) is not x:
            x._path = reshaped._path
        else:
            _keep_views(x)
        x._handle = value
        if isinstance(x, Strided):
            x._layout = layout_of(reshaped)
        as_array(x)


def _keep_views(base: Tensor) -> None:
    """Makes each view of `base` start with a reshape to the shape that `base` has now."""
    dims, shape = shape_vector(base), known_shape(base)
    back = Cut(
        lambda whole: op("Reshape", whole, dims, shape=shape),
        lambda whole, part: reshaped_like(part, whole),
    )
    for each in views_of(base):
        path = None
        for cut in (back, *each._cuts()):
            path = CutPath(cut, path)
        each._path = path
