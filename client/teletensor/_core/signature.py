"""Signatures: an op with all its attrs settled."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.attrs import AttrValue, encode_attr
from teletensor._wire.dtypes import DType
from teletensor._wire.limits import check_signature


class Driver(Protocol):
    """Runs an op that the client makes of others. No worker ever sees its signature."""

    homes: Sequence[Any]  # The device of each output.

    def run(self, executor: Any, inputs: Sequence[Any]) -> Sequence[Any]: ...


class Signature:
    """An op, with its attrs and the dtypes of its outputs.

    It compares by identity, which is quick, so whoever makes one keeps it for reuse.
    """

    __slots__ = ("attrs", "copies", "driver", "effect", "gradient", "message", "op", "outputs")

    def __init__(
        self,
        op: str,
        attrs: Mapping[str, AttrValue],
        inputs: int,
        outputs: tuple[DType, ...],
        *,
        copies: bool = False,
        effect: bool = False,
        gradient: Any = None,
        driver: Driver | None = None,
        immediates: int = 0,
    ) -> None:
        self.op = op
        self.attrs = attrs
        self.outputs = outputs
        self.copies = copies  # The program asked for this op's input to be moved to its device.
        self.effect = effect or not outputs  # Its failure is for the next wait to raise.
        self.gradient = gradient  # If set, tapes call this and not the op's own.
        self.driver = driver
        self.message = pb.Signature(
            op=op,
            attrs=[encode_attr(name, value) for name, value in attrs.items()],
            inputs=inputs,
            outputs=len(outputs),
            effect=effect,
            immediates=immediates,
        )
        check_signature(self.message)
