"""Says which ops run on NumPy arrays on a CPU, by op and dtype. Every other op is TensorFlow's.

A kernel may still decline some sizes or values, as `linalg.product` and `assembly.gather` do. The
choice depends only on the op's own arguments, so a program gives the same bits at every run.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from teletensor._wire import dtypes
from teletensor_server.engine import private
from teletensor_server.engine.catalog import Catalog
from teletensor_server.engine.host import (
    assembly,
    elementwise,
    gradients,
    linalg,
    routine_code,
    slices,
)
from teletensor_server.engine.host.kernel import Array, HostKernel, Kind
from teletensor_server.engine.host.reductions import Reducer

BOOL = frozenset({"bool"})
SIGNED = frozenset({"int8", "int16", "int32", "int64"})
INTEGER = SIGNED | {"uint8", "uint16", "uint32", "uint64"}
FLOAT = frozenset({"float32", "float64"})
COMPLEX = frozenset({"complex64", "complex128"})
REAL, INEXACT = INTEGER | FLOAT, FLOAT | COMPLEX
NUMBER = REAL | COMPLEX
# NumPy can move these, but its arithmetic on them is slow.
HALF = frozenset({"float16", "bfloat16"})
ANY = NUMBER | BOOL | HALF


class Engine(Protocol):
    """What host kernels need of the engine: TensorFlow, for the cases that they leave to it."""

    host: str
    catalog: Catalog
    runtime: private.Runtime


@dataclass(frozen=True)
class _Op:
    """An op with its attrs settled."""

    engine: Engine
    name: str
    attrs: Mapping[str, Any]
    eager_attrs: tuple[Any, ...]
    given: np.dtype[Any]  # Its attr T, or the like.
    result: np.dtype[Any]


_Maker = Callable[[_Op], HostKernel | None]


def _map(run: Any, *, exact: bool = False, check: Any = None) -> _Maker:
    return lambda op: HostKernel(Kind.MAP, run, op.result, check, exact)


def _cast(op: _Op) -> HostKernel | None:
    if op.attrs.get("Truncate") or op.result.name in HALF:
        return _tensorflow_map(op)
    part = "real" if op.given.kind == "c" and op.result.kind != "c" else ""
    return HostKernel(Kind.MAP, elementwise.converter(op.result, part), op.result, exact=True)


def _copy(part: str = "") -> _Maker:
    return lambda op: HostKernel(
        Kind.MAP, elementwise.converter(op.result, part), op.result, exact=True
    )


def run_in_tensorflow(engine: Engine, op: str, attrs: tuple[Any, ...], *arrays: Array) -> Array:
    """Runs TensorFlow's kernel on arrays, and returns its one result as an array.

    The op must keep nothing of its inputs, and give a result in memory of its own.
    """
    tensors = [private.make_tensor(np.asarray(each), engine.host) for each in arrays]
    return private.view(engine.runtime.execute(engine.host, op, tensors, attrs, 1)[0])


def _tensorflow_map(op: _Op) -> HostKernel | None:
    """Wraps TensorFlow's kernel to take a block at a time, so that a chain need not end at it."""
    run = partial(run_in_tensorflow, op.engine, op.name, op.eager_attrs)
    inputs = len(op.engine.catalog.definitions[op.name].input_arg)
    try:
        run(*[np.ones(1, op.given)] * inputs)
    except Exception:  # It has no kernel for this dtype.
        return None
    return HostKernel(Kind.MAP, elementwise.with_out(run), op.result, library="TensorFlow")


def _reduce(ufunc: np.ufunc, *, mean: bool = False) -> _Maker:
    def make(op: _Op) -> HostKernel:
        reducer = Reducer(ufunc, op.result, mean=mean, keep=op.attrs.get("keep_dims", False))
        return HostKernel(Kind.REDUCE, reducer, op.result)

    return make


def _view(run: Any) -> _Maker:
    return lambda op: HostKernel(Kind.VIEW, run, op.result)


def _whole(run: Any, size: Any = None) -> _Maker:
    return lambda op: HostKernel(Kind.WHOLE, run, op.result, size=size)


def _from_attrs(maker: Callable[..., _Maker], *factories: Any) -> _Maker:
    """Calls `maker` with what each of `factories` makes of the op's attrs."""
    return lambda op: maker(*(factory(op.attrs) for factory in factories))(op)


def _unless(maker: _Maker, *attrs: str) -> _Maker:
    """Gives no kernel if any of these attrs is set."""
    return lambda op: None if any(map(op.attrs.get, attrs)) else maker(op)


def multiply(engine: Engine, a: Array, b: Array) -> Array:
    """Returns `a @ b`.

    A large product in float32 goes to TensorFlow, whose oneDNN is up to three times as fast as
    OpenBLAS.
    """
    return linalg.product(a, b, partial(_multiply_in_tensorflow, engine))


def _multiply_in_tensorflow(
    engine: Engine, a: Array, b: Array, flip_a: bool, flip_b: bool
) -> Array:
    attrs = ("T", dtypes.float32._code, "transpose_a", flip_a, "transpose_b", flip_b)
    return run_in_tensorflow(engine, "MatMul", attrs, a, b)


def _matmul(op: _Op) -> HostKernel:
    operands = linalg.operand_reader(op.name, op.attrs)
    return HostKernel(
        Kind.WHOLE,
        lambda a, b: multiply(op.engine, *operands(a, b)),
        op.result,
        size=lambda a, b: linalg.product_size(*operands(a, b)),
    )


def _bitcast(op: _Op) -> HostKernel | None:
    if op.given.itemsize != op.result.itemsize:
        return None
    return HostKernel(Kind.VIEW, lambda array: array.view(op.result), op.result)


def _exact(names: frozenset[str], **ufuncs: Any) -> list[tuple[str, frozenset[str], _Maker]]:
    """Returns rows for maps that have only one right result."""
    return [(op, names, _map(ufunc, exact=True)) for op, ufunc in ufuncs.items()]


def _rounding(names: frozenset[str], **ufuncs: Any) -> list[tuple[str, frozenset[str], _Maker]]:
    """Returns rows for maps whose bits may depend on the strides."""
    return [(op, names, _map(ufunc)) for op, ufunc in ufuncs.items()]


# The op's name or a pattern, the dtypes, and the kernel. The first row that matches counts.
_ROWS: list[tuple[str, frozenset[str], _Maker]] = [
    ("Identity|StopGradient", ANY, _view(slices.identity)),
    ("Reshape", ANY, _view(slices.reshape)),
    ("ExpandDims", ANY, _view(slices.expand_dims)),
    ("Squeeze", ANY, _from_attrs(_view, slices.squeeze)),
    ("Transpose", ANY, _view(slices.transpose)),
    ("ReverseV2", ANY, _view(slices.reverse)),
    ("Slice", ANY, _view(slices.box)),
    ("StridedSlice", ANY, _from_attrs(_view, slices.strided_slice)),
    ("Bitcast", ANY - BOOL, _bitcast),
    (
        "TensorStridedSliceUpdate",
        ANY,
        lambda op: HostKernel(Kind.WRITE, slices.strided_update(op.attrs), op.result, exact=True),
    ),
    (
        "TensorScatterUpdate",
        ANY,
        lambda op: HostKernel(Kind.WRITE, slices.scatter_update, op.result),
    ),
    *_exact(NUMBER, AddV2=np.add, Add=np.add, Sub=np.subtract),
    *_exact(REAL, Mul=np.multiply, Square=np.square),
    *_exact(SIGNED | INEXACT, Neg=np.negative),
    *_exact(SIGNED | FLOAT, Abs=np.absolute, Sign=np.sign),
    *_exact(FLOAT, RealDiv=np.divide, Reciprocal=np.reciprocal, Sqrt=np.sqrt),
    *_exact(FLOAT, Floor=np.floor, Ceil=np.ceil, Rint=np.rint, Round=np.rint),
    *_exact(NUMBER | BOOL, Equal=np.equal, NotEqual=np.not_equal),
    *_exact(REAL, Less=np.less, LessEqual=np.less_equal),
    *_exact(REAL, Greater=np.greater, GreaterEqual=np.greater_equal),
    *_exact(BOOL, LogicalAnd=np.logical_and, LogicalOr=np.logical_or, LogicalNot=np.logical_not),
    *_exact(INTEGER, BitwiseAnd=np.bitwise_and, BitwiseOr=np.bitwise_or),
    *_exact(INTEGER, BitwiseXor=np.bitwise_xor, Invert=np.invert),
    *_exact(ANY, SelectV2=elementwise.with_out(np.where)),
    # Which zero the next three give may depend on the strides, and some loops of the tests of
    # floats have been wrong for a strided `out`.
    *_rounding(REAL, Maximum=np.maximum, Minimum=np.minimum, Relu=elementwise.relu),
    *_rounding(FLOAT, IsNan=np.isnan, IsInf=np.isinf, IsFinite=np.isfinite),
    *_rounding(FLOAT, Exp=np.exp, Expm1=np.expm1, Log=np.log, Log1p=np.log1p),
    *_rounding(FLOAT, Sin=np.sin, Cos=np.cos, Tan=np.tan, Sinh=np.sinh, Cosh=np.cosh, Tanh=np.tanh),
    *_rounding(FLOAT, Asin=np.arcsin, Acos=np.arccos, Atan=np.arctan, Atan2=np.arctan2),
    *_rounding(FLOAT, Asinh=np.arcsinh, Acosh=np.arccosh, Atanh=np.arctanh),
    *_rounding(FLOAT, Rsqrt=elementwise.reciprocal_root, Sigmoid=elementwise.sigmoid),
    *_rounding(INEXACT, Pow=elementwise.power),
    *_rounding(COMPLEX, Mul=np.multiply, Square=np.square, RealDiv=np.divide),
    *_rounding(COMPLEX, Conj=np.conjugate, ComplexAbs=np.absolute),
    ("FloorDiv", INTEGER, _map(np.floor_divide, exact=True, check=elementwise.decline_zeros)),
    ("FloorMod", INTEGER, _map(np.remainder, exact=True, check=elementwise.decline_zeros)),
    ("Pow", SIGNED, _map(elementwise.power, exact=True, check=elementwise.decline_negatives)),
    ("Snapshot|DeepCopy", ANY, _copy()),
    ("Real", COMPLEX, _copy("real")),
    ("Imag", COMPLEX, _copy("imag")),
    ("Cast", NUMBER | BOOL, _cast),
    (
        "Add(V2)?|Sub|Mul|(Real|Floor)?(Div|Mod)|Pow|M(ax|in)imum|(Not)?Equal|(Less|Greater)(Equal)?|"
        "Neg|Abs|Sign|Square|R?[Ss]qrt|Reciprocal|Floor|Ceil|Exp(m1)?|Log(1p)?|A?([Ss]in|[Cc]os|"
        "[Tt]an)h?|Is(Nan|Inf|Finite)|Relu|Sigmoid|Softplus|Erfc?|SquaredDifference|Complex|Cast",
        INEXACT | HALF,
        _tensorflow_map,
    ),
    ("(Left|Right)Shift", INTEGER, _tensorflow_map),
    ("Sum", NUMBER, _reduce(np.add)),
    ("Mean", INEXACT, _reduce(np.add, mean=True)),
    ("Max", REAL, _reduce(np.maximum)),
    ("Min", REAL, _reduce(np.minimum)),
    ("Any", BOOL, _reduce(np.logical_or)),
    ("All", BOOL, _reduce(np.logical_and)),
    ("Softmax", FLOAT, _whole(elementwise.softmax)),
    ("SparseSoftmaxCrossEntropyWithLogits", FLOAT, _whole(gradients.sparse_cross_entropy)),
    ("ReluGrad", FLOAT, _whole(gradients.relu_gradient)),
    ("TanhGrad", FLOAT, _whole(gradients.tanh_gradient)),
    ("SigmoidGrad", FLOAT, _whole(gradients.sigmoid_gradient)),
    ("AddN", FLOAT, _whole(gradients.add_all)),
    ("Tile", ANY, _whole(gradients.tile)),
    ("BroadcastTo", ANY, _whole(gradients.broadcast)),
    ("Fill", ANY, _whole(assembly.fill, assembly.fill_size)),
    ("ConcatV2", ANY, _whole(assembly.concatenate, assembly.concatenated_size)),
    ("Pack", ANY, lambda op: _whole(assembly.stacker(op.attrs), assembly.total_size)(op)),
    ("GatherV2", ANY, _unless(_whole(assembly.gather, assembly.gathered_size), "batch_dims")),
    ("ArgMax", INTEGER | BOOL, lambda op: _whole(assembly.arg_extreme("argmax", op.result))(op)),
    ("ArgMin", INTEGER | BOOL, lambda op: _whole(assembly.arg_extreme("argmin", op.result))(op)),
    (
        "Cumsum",
        NUMBER,
        _unless(_whole(assembly.running_sum, assembly.concatenated_size), "exclusive", "reverse"),
    ),
    ("MatMul|BatchMatMulV2", INEXACT, _matmul),
    ("MatrixSolve", INEXACT, _from_attrs(_whole, linalg.solver)),
    ("MatrixInverse", INEXACT, _from_attrs(_whole, linalg.inverter)),
    ("Cholesky", INEXACT, _whole(linalg.cholesky)),
    ("Svd", INEXACT, _from_attrs(_whole, linalg.svd, linalg.factors_size)),
    ("Qr", INEXACT, _from_attrs(_whole, linalg.qr, linalg.factors_size)),
    ("SelfAdjointEigV2", INEXACT, _from_attrs(_whole, linalg.eigh)),
]
_PATTERNS = [(re.compile(ops), names, maker) for ops, names, maker in _ROWS]
# The ops that go by another's name in a routine. A power counts only if its exponent is 2.
_IN_A_ROUTINE = {
    "Add": "AddV2",
    "Round": "Rint",
    "Snapshot": "Cast",
    "DeepCopy": "Cast",
    "Pow": "Square",
}
_INDEX_ATTRS = ("Tidx", "Tindices", "Taxis", "Tperm", "Tshape", "Tdim", "Index", "index_type")


def host_kernel(
    engine: Engine,
    op: str,
    attrs: Mapping[str, Any],
    eager_attrs: tuple[Any, ...],
    input_types: Sequence[int],
    output_types: Sequence[int],
) -> HostKernel | None:
    """Returns the host kernel for an op with these attrs and dtype codes, if it has one."""
    inputs = [dtypes.from_code(code) for code in input_types]
    outputs = [dtypes.from_code(code) for code in output_types]
    if not (inputs and outputs and {each.name for each in inputs + outputs} <= ANY):
        return None
    if any(attrs.get(name, dtypes.int64).name not in ("int32", "int64") for name in _INDEX_ATTRS):
        return None
    given = attrs["T"] if isinstance(attrs.get("T"), dtypes.DType) else inputs[0]
    for pattern, names, maker in _PATTERNS:
        if given.name in names and pattern.fullmatch(op):
            kernel = maker(_Op(engine, op, attrs, eager_attrs, given.dtype, outputs[0].dtype))
            return kernel and _with_operation(kernel, op, given.dtype)
    return None


def _with_operation(kernel: HostKernel, op: str, given: np.dtype[Any]) -> HostKernel:
    """Gives a kernel its name in a routine, if it can be in one."""
    name = _IN_A_ROUTINE.get(op, op)
    if kernel.library == "NumPy" and routine_code.can_write(name, given, kernel.dtype):
        return replace(kernel, operation=name)
    return kernel
