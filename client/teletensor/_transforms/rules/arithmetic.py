"""Rules for elementwise ops, reductions, products, and the ops that already take a batch."""

import string

from teletensor._array import elementwise as xp
from teletensor._array.linalg.contractions import einsum
from teletensor._array.rules.families import ELEMENTWISE
from teletensor._array.rules.ops import cast
from teletensor._array.rules.sizes import (
    common_sizes,
    element_count,
    expanded,
    filled,
    needs_tiling,
    reshaped,
    scalar,
    sizes,
    static,
    vector,
)
from teletensor._core.tensor import Tensor
from teletensor._transforms.calls import Call, NoRuleError, rule

# These do not broadcast, and neither do the gradients' kernels.
_NEED_ONE_SHAPE = {"AddN", "Betainc", "ClipByValue", "StringJoin"}

_ON_IMAGES = """AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative LRN MaxPool
ExtractImagePatches MaxPool3D ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate
SpaceToDepth"""
# Ops whose first axis is a batch already, with the inputs that have it.
_OWN_BATCH = {
    **dict.fromkeys(_ON_IMAGES.split(), (0,)),
    **dict.fromkeys(("MaxPoolGrad", "MaxPoolGradGrad", "MaxPool3DGrad"), (0, 1, 2)),
    **dict.fromkeys(("LowerBound", "UpperBound", "ResizeBilinearGrad"), (0, 1)),
    "SoftmaxCrossEntropyWithLogits": (0, 1),
    "SparseSoftmaxCrossEntropyWithLogits": (0, 1),
}
# Likewise, where the first input is the result's shape.
_OWN_BATCH_AND_SHAPE = {
    "AvgPoolGrad": (1,),
    "Conv2DBackpropInput": (2,),
    "Conv3DBackpropInputV2": (2,),
    "DepthwiseConv2dNativeBackpropInput": (2,),
}


@rule(ELEMENTWISE)
def _elementwise(call: Call) -> list[Tensor]:
    indices = range(len(call.inputs))
    inputs = [call.at_rank(each, max(map(call.rank, indices))) for each in indices]
    needs_one_shape = call.op in _NEED_ONE_SHAPE or call.op.endswith("Grad")
    if needs_one_shape or needs_tiling(inputs, call.batched_shapes[0]):
        dims = common_sizes(call.op, inputs)
        inputs = [expanded(each, dims) for each in inputs]
    return call.run(*inputs)


@rule("Select")
def _select(call: Call) -> list[Tensor]:
    """Its condition lines up with the first axes, and not with the last."""
    condition, first, second = map(call.for_all, range(3))
    condition = reshaped(condition, [*sizes(condition), *[1] * (first.ndim - condition.ndim)])
    return [xp.where(condition, first, second)]


@rule("IdentityN")
def _identities(call: Call) -> list[Tensor]:
    return call.run(*map(call.for_all, range(len(call.inputs))))


@rule("Sum Prod Max Min All Any Mean EuclideanNorm ArgMax ArgMin")
@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 ExpandDims")
def _along_axes(call: Call) -> list[Tensor]:
    return call.run(call.inputs[0], call.shifted(1))


@rule("Size Rank")
def _count(call: Call) -> list[Tensor]:
    (x,), (dtype,) = call.inputs, call.signature.outputs
    if call.op == "Rank":
        return [filled([call.size], call.rank(0), dtype)]
    return [expanded(cast(scalar(element_count(x) // call.size), dtype), [call.size])]


@rule("Softmax LogSoftmax TopKV2 NthElement Bitcast CheckNumerics CheckNumericsV2 BiasAdd")
@rule("FFT IFFT RFFT IRFFT FFT2D IFFT2D RFFT2D IRFFT2D FFT3D IFFT3D RFFT3D IRFFT3D")
@rule("Cholesky Eig LogMatrixDeterminant Lu MatrixDeterminant MatrixExponential MatrixInverse")
@rule("MatrixSquareRoot Qr SelfAdjointEigV2 Svd MatrixBandPart MatrixDiag MatrixDiagPart")
@rule("MatrixDiagPartV3 MatrixDiagV3")
def _on_last_axes(call: Call) -> list[Tensor]:
    """They treat the first input's leading axes alike, however many there are."""
    if call.attr("data_format", b"NHWC") not in ("NHWC", b"NHWC"):
        raise NoRuleError
    first, *rest = call.run(call.inputs[0], *map(call.shared, range(1, len(call.inputs))))
    if not (call.attr("compute_uv", True) and call.attr("compute_v", True)):
        rest = [filled([call.size, 0], 0, each.dtype) for each in rest]  # They stay empty.
    return [first, *rest]


@rule("MatrixSolve MatrixTriangularSolve MatrixSetDiag MatrixSetDiagV3 Cross")
def _on_last_axes_of_two(call: Call) -> list[Tensor]:
    if call.op == "MatrixTriangularSolve" and call.rank(0) != call.rank(1):
        raise NoRuleError
    others = list(map(call.shared, range(2, len(call.inputs))))
    return call.run(call.for_all(0), call.for_all(1), *others)


@rule(" ".join([*_OWN_BATCH, *_OWN_BATCH_AND_SHAPE]))
def _merged(call: Call) -> list[Tensor]:
    """The examples join the op's own batch."""
    merging = _OWN_BATCH.get(call.op) or _OWN_BATCH_AND_SHAPE[call.op]
    inputs = [x if n in merging else call.shared(n) for n, x in enumerate(call.inputs)]
    own = sizes(call.inputs[merging[0]])[call.batched[merging[0]]]
    if call.op in _OWN_BATCH_AND_SHAPE:
        inputs[0] = cast(vector([call.size * own, *call.value(0)[1:].tolist()]), inputs[0].dtype)
    for index in merging:
        x = call.for_all(index)
        inputs[index] = reshaped(x, [call.size * own, *sizes(x)[2:]])
    shapes = [each and (*static([call.size * own]), *each[1:]) for each in call.shapes]
    return [reshaped(y, [call.size, own, *sizes(y)[1:]]) for y in call.run(*inputs, shapes=shapes)]


def _with_examples(call: Call, equation: str) -> str:
    """Gives an einsum one more letter. What is shared then meets the batch in one product."""
    terms, result = equation.split("->")
    letter = next(each for each in string.ascii_letters if each not in equation)
    pairs = zip(call.batched, terms.split(","), strict=True)
    terms = ",".join(letter * is_batched + term for is_batched, term in pairs)
    return f"{terms}->{letter}{result}"


@rule("Einsum")
def _einsum(call: Call) -> list[Tensor]:
    return call.run(
        *call.inputs, equation=_with_examples(call, call.attr("equation").decode()).encode()
    )


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(call: Call) -> list[Tensor]:
    terms, inputs = [], []
    for x, term, transposes, adjoins in zip(
        call.inputs, ("ik", "kj"), ("transpose_a", "transpose_b"), ("adj_x", "adj_y"), strict=True
    ):
        terms.append("..." + (term[::-1] if call.attr(transposes) or call.attr(adjoins) else term))
        is_conjugated = call.attr(adjoins) and x.dtype._kind == "complex"
        inputs.append(cast(xp.conj(x) if is_conjugated else x, call.signature.outputs[0]))
    return [einsum(_with_examples(call, f"{','.join(terms)}->...ij"), *inputs)]
