"""The arguments of `connect`, checked."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal

from teletensor._core.device import Device
from teletensor._core.scope import check_device_type
from teletensor._wire import dtypes
from teletensor._wire.credentials import Credentials
from teletensor._wire.device_names import JOB_NAME, address_space
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Placement = Literal["silent", "warn", "explicit"]


@dataclass(frozen=True)
class Options:
    timeout: float
    lease: float | None
    device: Device | str | None
    default_float: DType
    placement: Placement
    job: str
    task: int
    reconnect_timeout: float
    credentials: Credentials
    shared_memory: bool = True
    compile: bool = False

    def __post_init__(self) -> None:
        for name in ("timeout", "lease", "reconnect_timeout"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and float(value) > 0) and (
                name != "lease" or value is not None
            ):
                raise InvalidArgumentError(f"{name} must be seconds above 0, not {value!r}")
        if self.device is not None:
            check_device_type(self.device)
        floats = (dtypes.float32, dtypes.float64, dtypes.float16, dtypes.bfloat16)
        if self.default_float not in floats:
            raise InvalidTypeError(f"default_float must be a float dtype, not {self.default_float}")
        if self.placement not in ("silent", "warn", "explicit"):
            raise InvalidArgumentError(
                f'placement must be "silent", "warn" or "explicit", not {self.placement!r}'
            )
        if not isinstance(self.compile, bool):
            raise InvalidTypeError(f"compile must be True or False, not {self.compile!r}")
        check_job(self.job)
        check_count("task", self.task, least=0)

    @property
    def host_address_space(self) -> str:
        return address_space(self.job, self.task)


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name} must be a whole number from {least}, not {value!r}")


def check_job(job: object) -> None:
    if not (isinstance(job, str) and JOB_NAME.fullmatch(job)):
        raise InvalidArgumentError(
            f"a job's name is a letter and then letters, digits, _ or -, not {job!r}"
        )


def check_seconds(what: str, seconds: Any) -> float | None:
    """None stands for no limit."""
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
        raise InvalidArgumentError(f"{what} must be None or seconds from 0, not {seconds!r}")
    return None if seconds is None or seconds == math.inf else float(seconds)
