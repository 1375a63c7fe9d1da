"""Rules for the ops that make, reshape, join and split tensors."""

from teletensor._array.rules.sizes import expanded, reshaped, sizes
from teletensor._core.tensor import Tensor
from teletensor._transforms.calls import Call, NoRuleError, rule
from teletensor._wire.attrs import ShapeAttr


def _moved_up(axis: int) -> int:
    return axis + (axis >= 0)


@rule("Reshape")
def _reshape(call: Call) -> list[Tensor]:
    return call.run(call.inputs[0], call.prefixed(1, call.size))


@rule("BroadcastTo Fill")
def _broadcast(call: Call) -> list[Tensor]:
    source, wanted = (1, 0) if call.op == "Fill" else (0, 1)
    dims = call.value(wanted).tolist()
    return [expanded(call.at_rank(source, len(dims)), [call.size, *dims])]


@rule("Tile")
def _tile(call: Call) -> list[Tensor]:
    return call.run(call.inputs[0], call.prefixed(1, 1))


@rule("Transpose ConjugateTranspose")
def _transpose(call: Call) -> list[Tensor]:
    order = call.value(1) % max(call.rank(0), 1) + 1
    return call.run(call.inputs[0], call.like(1, [0, *order]))


@rule("Squeeze")
def _squeeze(call: Call) -> list[Tensor]:
    (x,), axes = call.inputs, call.attr("squeeze_dims")
    if axes:
        return call.run(x, squeeze_dims=tuple(map(_moved_up, axes)))
    if None in x.shape[1:]:
        raise NoRuleError
    return [reshaped(x, [call.size, *(size for size in sizes(x)[1:] if size != 1)])]


@rule("EnsureShape")
def _ensure_shape(call: Call) -> list[Tensor]:
    dims = call.attr("shape").dims
    return call.run(call.inputs[0], shape=ShapeAttr(None if dims is None else (None, *dims)))


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(call: Call) -> list[Tensor]:
    margins = call.like(1, [[0, 0], *call.value(1).tolist()])
    return call.run(call.inputs[0], margins, *map(call.shared, range(2, len(call.inputs))))


@rule("Roll")
def _roll(call: Call) -> list[Tensor]:
    return call.run(call.inputs[0], call.shared(1), call.shifted(2))


@rule("Pack Unpack")
def _pack(call: Call) -> list[Tensor]:
    inputs = map(call.for_all, range(len(call.inputs)))
    return call.run(*inputs, axis=_moved_up(call.attr("axis", 0)))


@rule("ConcatV2")
def _concat(call: Call) -> list[Tensor]:
    axis = call.shifted(-1)
    return call.run(*map(call.for_all, range(len(call.inputs) - 1)), axis)


@rule("Split")
def _split_evenly(call: Call) -> list[Tensor]:
    return call.run(call.shifted(0), call.inputs[1])


@rule("SplitV")
def _split(call: Call) -> list[Tensor]:
    return call.run(call.inputs[0], call.shared(1), call.shifted(2))


@rule("OneHot")
def _one_hot(call: Call) -> list[Tensor]:
    others = map(call.shared, range(1, 4))
    return call.run(call.inputs[0], *others, axis=_moved_up(call.attr("axis", -1)))
