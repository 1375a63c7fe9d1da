"""The ops of neural networks. Images may be split by batch and by channel."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast as typed

from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.ops import cast, op, require
from teletensor._array.rules.sizes import iota, with_axis
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once
from teletensor._sharding.labels import Local, Term, by_labels
from teletensor._sharding.parts import spec_of
from teletensor._sharding.rules.contractions import contract
from teletensor._sharding.rules.creation import sizes_like
from teletensor._sharding.rules.reductions import reduced
from teletensor._wire import dtypes

_INPUT, _BATCH = ["batch", None, None, "in"], ["batch", None, None, None]


def _shifted(x: Tensor) -> Tensor:
    """Returns `x` less its largest along the last dimension, so that `exp` cannot overflow."""
    return x - reduced("Max", x, [x.ndim - 1], keep=True)


def _sum_of_row(x: Tensor) -> Tensor:
    return reduced("Sum", x, [x.ndim - 1], keep=True)


def _log_softmax(x: Tensor) -> Tensor:
    x = _shifted(x)
    total = _sum_of_row(op("Exp", x, shape=x.shape))
    return x - op("Log", total, shape=total.shape)


@rule("Softmax LogSoftmax")
def _softmax(call: Call) -> Tensor | list[Tensor]:
    (x,) = call.inputs
    if not (spec_of(x)[-1] and x.size):
        return by_labels(call, [range(x.ndim)], (range(x.ndim), x.shape))
    if call.op == "LogSoftmax":
        return _log_softmax(x)
    powers = op("Exp", _shifted(x), shape=x.shape)
    return powers / _sum_of_row(powers)


@rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(call: Call) -> Sequence[Tensor]:
    """It gives each row's loss, and that loss's gradient."""
    scores, labels = call.inputs
    is_sparse = call.op.startswith("Sparse")
    if scores.ndim != 2 or labels.shape != scores.shape[: 1 if is_sparse else 2]:
        return once(call)
    if not any(spec_of(x)[1:] != ((),) * (x.ndim - 1) for x in call.inputs):
        term = ["row", None]
        return by_labels(
            call, [term, term[: labels.ndim]], (term[:1], scores.shape[:1]), (term, scores.shape)
        )
    logs = _log_softmax(scores)
    if is_sparse:
        count, labels = scores.shape[1], cast(labels, dtypes.int64)
        message = f"a label is outside the valid range of [0, {count})"
        is_label = with_axis(require(labels, (labels >= 0) & (labels < count), message), 1) == iota(
            count
        )
        terms, labels = select(is_label, logs, 0), cast(is_label, scores.dtype)
    else:
        terms = labels * logs
    return -reduced("Sum", terms, [1], keep=False), op("Exp", logs, shape=logs.shape) - labels


def _is_usual(call: Call) -> bool:
    """Whether the images have their channels last, and the result's shape is known."""
    (shape,) = call.shapes
    is_known = shape is not None and None not in shape
    return is_known and call.attr("data_format", "NHWC") in ("NHWC", b"NHWC", "NDHWC", b"NDHWC")


class _Terms(NamedTuple):
    """The labels of a convolution's three tensors."""

    images: Term
    filters: Term
    result: Term


def _terms(call: Call) -> _Terms:
    if call.op.startswith("Depthwise"):  # Its result has the filters' last two dimensions in one.
        return _Terms(_BATCH, [None] * 4, _BATCH)
    space = [None] * (3 if call.op.startswith("Conv3D") else 2)
    return _Terms(["batch", *space, "in"], [*space, "in", "out"], ["batch", *space, "out"])


@rule("Conv2D Conv3D DepthwiseConv2dNative")
def _convolve(call: Call) -> Tensor | list[Tensor]:
    (images, filters), terms = call.inputs, _terms(call)
    if not _is_usual(call) or images.shape[-1] != filters.shape[-2]:
        return once(call)
    operands = [(images, terms.images), (filters, terms.filters)]
    return contract(call, operands, terms.result, typed(Any, call.shapes[0]))


def _with_own_sizes(call: Call, index: int) -> Local:
    """Returns the op for one device, where the input at `index` is the shape of its result."""

    def block(_: int, inputs: list[Tensor], shapes: list[tuple[int, ...]]) -> list[Tensor]:
        inputs.insert(index, sizes_like(call.inputs[index], shapes[0]))
        return call.run(inputs, *shapes)

    return block


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", static=(0,))
def _gradient_of_images(call: Call) -> Tensor | list[Tensor]:
    shape, (_, filters, gradient) = call.ints(0), call.inputs
    if not _is_usual(call) or shape[-1] != filters.shape[-2]:
        return once(call)
    terms = _terms(call)
    operands = [(filters, terms.filters), (gradient, terms.result)]
    return contract(call, operands, terms.images, shape, _with_own_sizes(call, 0))


@rule(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter", static=(1,)
)
def _gradient_of_filters(call: Call) -> Tensor | list[Tensor]:
    shape, (images, _, gradient) = call.ints(1), call.inputs
    if not _is_usual(call) or images.shape[-1] != shape[-2]:
        return once(call)
    terms = _terms(call)
    operands = [(images, terms.images), (gradient, terms.result)]
    return contract(call, operands, terms.filters, shape, _with_own_sizes(call, 1))


@rule("MaxPool AvgPool MaxPoolGrad MaxPoolGradGrad")
def _pool(call: Call) -> list[Tensor]:
    if not _is_usual(call) or call.attr("ksize")[-1] != 1:
        return once(call)
    return by_labels(call, [_INPUT] * len(call.inputs), (_INPUT, typed(Any, call.shapes[0])))


@rule("AvgPoolGrad", static=(0,))
def _gradient_of_means(call: Call) -> Tensor | list[Tensor]:
    if not _is_usual(call) or call.attr("ksize")[-1] != 1:
        return once(call)
    operands = [(call.inputs[1], _INPUT)]
    return contract(call, operands, _INPUT, call.ints(0), _with_own_sizes(call, 0))


@rule("ResizeBilinear ResizeBicubic ScaleAndTranslate")
@rule("ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad")
def _resize(call: Call) -> list[Tensor]:
    if not _is_usual(call):
        return once(call)
    terms = [_INPUT if x.ndim == 4 else None for x in call.inputs]
    return by_labels(call, terms, (_INPUT, typed(Any, call.shapes[0])))
