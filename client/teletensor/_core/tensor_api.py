"""The types of the methods that Tensor is given. Only type checkers and editors read this file."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

_Tensor = TypeVar("_Tensor")


class TensorApi(Generic[_Tensor]):
    def __add__(self, other: Any, /) -> _Tensor: ...
    def __radd__(self, other: Any, /) -> _Tensor: ...
    def __iadd__(self, other: Any, /) -> _Tensor: ...
    def __sub__(self, other: Any, /) -> _Tensor: ...
    def __rsub__(self, other: Any, /) -> _Tensor: ...
    def __isub__(self, other: Any, /) -> _Tensor: ...
    def __mul__(self, other: Any, /) -> _Tensor: ...
    def __rmul__(self, other: Any, /) -> _Tensor: ...
    def __imul__(self, other: Any, /) -> _Tensor: ...
    def __truediv__(self, other: Any, /) -> _Tensor: ...
    def __rtruediv__(self, other: Any, /) -> _Tensor: ...
    def __itruediv__(self, other: Any, /) -> _Tensor: ...
    def __floordiv__(self, other: Any, /) -> _Tensor: ...
    def __rfloordiv__(self, other: Any, /) -> _Tensor: ...
    def __ifloordiv__(self, other: Any, /) -> _Tensor: ...
    def __mod__(self, other: Any, /) -> _Tensor: ...
    def __rmod__(self, other: Any, /) -> _Tensor: ...
    def __imod__(self, other: Any, /) -> _Tensor: ...
    def __pow__(self, other: Any, /) -> _Tensor: ...
    def __rpow__(self, other: Any, /) -> _Tensor: ...
    def __ipow__(self, other: Any, /) -> _Tensor: ...
    def __matmul__(self, other: Any, /) -> _Tensor: ...
    def __rmatmul__(self, other: Any, /) -> _Tensor: ...
    def __imatmul__(self, other: Any, /) -> _Tensor: ...
    def __and__(self, other: Any, /) -> _Tensor: ...
    def __rand__(self, other: Any, /) -> _Tensor: ...
    def __iand__(self, other: Any, /) -> _Tensor: ...
    def __or__(self, other: Any, /) -> _Tensor: ...
    def __ror__(self, other: Any, /) -> _Tensor: ...
    def __ior__(self, other: Any, /) -> _Tensor: ...
    def __xor__(self, other: Any, /) -> _Tensor: ...
    def __rxor__(self, other: Any, /) -> _Tensor: ...
    def __ixor__(self, other: Any, /) -> _Tensor: ...
    def __lshift__(self, other: Any, /) -> _Tensor: ...
    def __rlshift__(self, other: Any, /) -> _Tensor: ...
    def __ilshift__(self, other: Any, /) -> _Tensor: ...
    def __rshift__(self, other: Any, /) -> _Tensor: ...
    def __rrshift__(self, other: Any, /) -> _Tensor: ...
    def __irshift__(self, other: Any, /) -> _Tensor: ...
    def __lt__(self, other: Any, /) -> _Tensor: ...
    def __le__(self, other: Any, /) -> _Tensor: ...
    def __gt__(self, other: Any, /) -> _Tensor: ...
    def __ge__(self, other: Any, /) -> _Tensor: ...
    def __eq__(self, other: Any, /) -> _Tensor: ...  # type: ignore[override]
    def __ne__(self, other: Any, /) -> _Tensor: ...  # type: ignore[override]
    def __neg__(self) -> _Tensor: ...
    def __pos__(self) -> _Tensor: ...
    def __abs__(self) -> _Tensor: ...
    def __invert__(self) -> _Tensor: ...
    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...
    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __getitem__(self, key: Any, /) -> _Tensor: ...
    def __setitem__(self, key: Any, value: Any, /) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[_Tensor]: ...
    def __contains__(self, value: Any, /) -> bool: ...
    def __divmod__(self, other: Any, /) -> tuple[_Tensor, _Tensor]: ...
    def __round__(self, digits: int | None = None, /) -> Any: ...
    @property
    def T(self) -> _Tensor:
        """A view with the axes reversed."""

    @property
    def mT(self) -> _Tensor:
        """A view with the last two axes swapped."""

    @property
    def real(self) -> _Tensor:
        """As `tt.real`, with this tensor first."""

    @property
    def imag(self) -> _Tensor:
        """As `tt.imag`, with this tensor first."""

    def all(
        self, axis: int | Iterable[int] | None = None, *, keepdims: bool = False, **keywords: Any
    ) -> _Tensor:
        """As `tt.all`, with this tensor first."""

    def any(
        self, axis: int | Iterable[int] | None = None, *, keepdims: bool = False, **keywords: Any
    ) -> _Tensor:
        """As `tt.any`, with this tensor first."""

    def max(
        self, axis: int | Iterable[int] | None = None, *, keepdims: bool = False, **keywords: Any
    ) -> _Tensor:
        """As `tt.max`, with this tensor first."""

    def min(
        self, axis: int | Iterable[int] | None = None, *, keepdims: bool = False, **keywords: Any
    ) -> _Tensor:
        """As `tt.min`, with this tensor first."""

    def argmax(
        self, axis: int | None = None, *, keepdims: bool = False, **keywords: Any
    ) -> _Tensor:
        """As `tt.argmax`, with this tensor first."""

    def argmin(
        self, axis: int | None = None, *, keepdims: bool = False, **keywords: Any
    ) -> _Tensor:
        """As `tt.argmin`, with this tensor first."""

    def sum(
        self,
        axis: int | Iterable[int] | None = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        **keywords: Any,
    ) -> _Tensor:
        """As `tt.sum`, with this tensor first."""

    def prod(
        self,
        axis: int | Iterable[int] | None = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        **keywords: Any,
    ) -> _Tensor:
        """As `tt.prod`, with this tensor first."""

    def mean(
        self,
        axis: int | Iterable[int] | None = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        **keywords: Any,
    ) -> _Tensor:
        """As `tt.mean`, with this tensor first."""

    def std(
        self,
        axis: int | Iterable[int] | None = None,
        *,
        keepdims: bool = False,
        correction: float = 0.0,
        ddof: float = 0,
        **keywords: Any,
    ) -> _Tensor:
        """As `tt.std`, with this tensor first."""

    def var(
        self,
        axis: int | Iterable[int] | None = None,
        *,
        keepdims: bool = False,
        correction: float = 0.0,
        ddof: float = 0,
        **keywords: Any,
    ) -> _Tensor:
        """As `tt.var`, with this tensor first."""

    def cumsum(self, axis: int | None = None, dtype: Any = None, **keywords: Any) -> _Tensor:
        """As `tt.cumsum`, with this tensor first."""

    def clip(self, min: Any = None, max: Any = None, **keywords: Any) -> _Tensor:
        """As `tt.clip`, with this tensor first."""

    def conj(self) -> _Tensor:
        """As `tt.conj`, with this tensor first."""

    def ravel(self, order: str = "C") -> _Tensor:
        """As `tt.ravel`, with this tensor first."""

    def flatten(self, order: str = "C") -> _Tensor:
        """Returns a copy in one dimension."""

    def round(self, decimals: int = 0, **keywords: Any) -> _Tensor:
        """As `tt.round`, with this tensor first."""

    def squeeze(self, axis: int | Iterable[int] | None = None) -> _Tensor:
        """As `tt.squeeze`, with this tensor first."""

    def swapaxes(self, axis1: int, axis2: int, /) -> _Tensor:
        """As `tt.swapaxes`, with this tensor first."""

    def argsort(
        self, axis: int | None = -1, *, descending: bool = False, **keywords: Any
    ) -> _Tensor:
        """As `tt.argsort`, with this tensor first."""

    def dot(self, other: Any, /) -> _Tensor:
        """As `tt.dot`, with this tensor first."""

    def astype(self, dtype: Any, /, *, copy: bool = True, device: Any = None) -> _Tensor:
        """As `tt.astype`, with this tensor first."""

    def take(self, indices: Any, /, axis: int | None = None, **keywords: Any) -> _Tensor:
        """As `tt.take`, with this tensor first."""

    def repeat(self, repeats: Any, /, axis: int | None = None) -> _Tensor:
        """As `tt.repeat`, with this tensor first."""

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> _Tensor:
        """Returns the same elements in another shape, as a view where NumPy's is one."""

    def transpose(self, *axes: Any) -> _Tensor:
        """Returns a view with the axes in this order, or reversed."""

    @property
    def layout(self) -> Any:
        """The `tt.Layout` of a tensor on a mesh."""

    @property
    def shards(self) -> list[_Tensor]:
        """The block that each device of its mesh has, as ordinary tensors."""

    def nonzero(self) -> tuple[_Tensor, ...]:
        """As `tt.nonzero`, with this tensor first."""

    def cumprod(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> _Tensor:
        """As `tt.cumprod`, with this tensor first."""

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> _Tensor:
        """As `tt.diagonal`, with this tensor first."""

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> _Tensor:
        """As `tt.trace`, with this tensor first."""

    def choose(self, choices: Any, out: Any = None, mode: str = "raise") -> _Tensor:
        """As `tt.choose`, with this tensor first."""

    def argpartition(self, kth: Any, axis: int | None = -1) -> _Tensor:
        """As `tt.argpartition`, with this tensor first."""

    def searchsorted(self, values: Any, /, side: str = "left", sorter: Any = None) -> _Tensor:
        """As `tt.searchsorted`, with this tensor first."""

    def conjugate(self) -> _Tensor:
        """Returns the complex conjugate."""

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> _Tensor:
        """Returns the slices along `axis` for which the vector `condition` is true."""

    def put(self, ind: Any, v: Any, mode: str = "raise") -> None:
        """As `tt.put`, with this tensor first."""

    def fill(self, value: Any) -> None:
        """Writes a number to every element."""

    def sort(self, axis: int = -1, **keywords: Any) -> None:
        """Sorts along `axis`, in place."""

    def partition(self, kth: Any, axis: int = -1, **keywords: Any) -> None:
        """Does `tt.partition` in place."""
