"""Calling a TensorFlow function that a worker holds."""

from collections.abc import Sequence
from typing import Any, NoReturn

from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle, Shape
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import UnimplementedError

_OP = "Model.Call"


def _no_gradient(*_: Any) -> NoReturn:
    raise UnimplementedError(
        "a model from load_model or from_tf has no gradient here. Train what follows it with "
        "tt.stop_gradient(model(x)), or give from_tf a tf.function that takes the whole step"
    )


class RemoteFunction:
    """A function that a worker holds as the handle `function`. Calling it queues one op.

    `extra` follow each call's own `inputs`: what it captured, and the variables that it may use.
    """

    def __init__(
        self,
        device: RemoteDevice,
        function: Handle,
        inputs: int,
        extra: Sequence[Handle],
        outputs: Sequence[tuple[DType, Shape]],
    ) -> None:
        self._device, self._function, self._extra = device, function, extra
        self._shapes = [shape for _, shape in outputs]
        types = tuple(dtype for dtype, _ in outputs)
        self._signature = Signature(_OP, {}, 1 + inputs + len(extra), types, gradient=_no_gradient)

    def __call__(self, values: Sequence[Handle]) -> list[Tensor]:
        inputs = [self._function, *values, *self._extra]
        return list(map(wrap, dispatch(self._signature, inputs, self._shapes, self._device)))
