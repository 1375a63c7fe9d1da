"""The arguments of `connect`, checked."""

import os
from dataclasses import dataclass
from typing import Any

from teletensor._core.arguments import check_count, check_duration
from teletensor._core.device import Device
from teletensor._core.scope import check_device_type
from teletensor._remote.tensors.device_context import Placement
from teletensor._wire import dtypes
from teletensor._wire.credentials import Credentials
from teletensor._wire.device_names import JOB_NAME, address_space
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


@dataclass(frozen=True)
class Options:
    """A context's settings. `connect` says what each means."""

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
    numpy: str = "fetch"

    def __post_init__(self) -> None:
        check_duration("timeout", self.timeout)
        if self.lease is not None:
            check_duration("lease", self.lease)
        check_duration("reconnect_timeout", self.reconnect_timeout)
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


def numpy_settings(numpy: object, default_float: Any) -> tuple[str, DType]:
    """Checks `connect`'s `numpy` and `default_float`, and fills in the one that is None."""
    source = "numpy"
    if numpy is None:
        source = "TELETENSOR_NUMPY"
        numpy = os.environ.get(source, "").strip().lower() or "fetch"
    if not isinstance(numpy, str) or numpy not in ("fetch", "remote", "strict"):
        raise InvalidArgumentError(f'{source} must be "fetch", "remote" or "strict", not {numpy!r}')
    if default_float is None:
        return numpy, dtypes.float32 if numpy == "fetch" else dtypes.float64
    return numpy, dtypes.as_dtype(default_float)


def check_job(job: object) -> None:
    """Raises unless `job` can be a job's name."""
    if not (isinstance(job, str) and JOB_NAME.fullmatch(job)):
        raise InvalidArgumentError(
            f"a job's name is a letter and then letters, digits, _ or -, not {job!r}"
        )
