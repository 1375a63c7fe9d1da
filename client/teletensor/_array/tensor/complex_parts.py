"""`x.real` and `x.imag`, which are copies, or with NumPy's dtypes, views as they are in NumPy."""

from collections.abc import Callable
from typing import Any

from teletensor._array import elementwise
from teletensor._array.rules.composed import imaginary_part, make_complex, real_part
from teletensor._array.rules.ops import context_of
from teletensor._array.rules.promotion import check_numeric
from teletensor._array.views import Cut, view
from teletensor._core.tensor import Tensor, is_numpy_scalar
from teletensor._wire.errors import InvalidTypeError

_REAL = Cut(real_part, lambda whole, part: make_complex(part, imaginary_part(whole)))
_IMAGINARY = Cut(imaginary_part, lambda whole, part: make_complex(real_part(whole), part))


def _part(x: Tensor, cut: Cut) -> Tensor:
    """Returns a view of one part of complex numbers, or `x` itself for real ones' real part."""
    if x.dtype._kind == "complex":
        return view(x, cut, lambda layout: layout)
    check_numeric("real", x.dtype)
    return x


def _gives_views(x: object) -> bool:
    return isinstance(x, Tensor) and context_of(x).has_numpy_dtypes and not is_numpy_scalar(x)


def real(x: Any, /) -> Tensor:
    """Returns the real part. With `numpy="remote"` or `"strict"`, it is a view."""
    return _part(x, _REAL) if _gives_views(x) else elementwise.real(x)


def imag(x: Any, /) -> Tensor:
    """Returns the imaginary part. With `numpy="remote"` or `"strict"`, it is a view."""
    is_view = _gives_views(x) and x.dtype._kind == "complex"
    return _part(x, _IMAGINARY) if is_view else elementwise.imag(x)


def _setter(cut: Cut) -> Callable[[Tensor, Any], None]:
    def assign(x: Tensor, value: Any) -> None:
        if cut is _IMAGINARY and x.dtype._kind != "complex":
            raise InvalidTypeError(f"a {x.dtype} tensor has no imaginary part to set")
        _part(x, cut)[...] = value

    return assign


PROPERTIES = {"real": property(real, _setter(_REAL)), "imag": property(imag, _setter(_IMAGINARY))}
