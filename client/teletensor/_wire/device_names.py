"""Parses TensorFlow's device names, whole or partial."""

import re
from typing import NamedTuple

from teletensor._wire.errors import InvalidArgumentError

JOB_NAME = re.compile(r"[A-Za-z][\w-]*", re.ASCII)
_NUMBER = r"(?P<number>\d{1,9}|\*)"
_JOB = re.compile(rf"job:(?P<job>{JOB_NAME.pattern}|\*)", re.ASCII)
_POSITION = re.compile(rf"(?P<field>replica|task):{_NUMBER}", re.ASCII)
_DEVICE = re.compile(
    rf"(?:device:)?(?!(?:job|replica|task|device)\b)(?P<type>[A-Za-z]\w*|\*)(?::{_NUMBER})?",
    re.ASCII,
)


class DeviceName(NamedTuple):
    """A parsed device name. A field that is None matches anything."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    type: str | None = None
    ordinal: int | None = None

    def matches(self, other: "DeviceName") -> bool:
        """Whether `other` agrees with every field that this name gives."""
        return all(mine is None or mine == theirs for mine, theirs in zip(self, other, strict=True))


def address_space(job: str, task: int) -> str:
    """Returns the name of a task, with which the names of all its devices start."""
    return f"/job:{job}/replica:0/task:{task}"


def parse_device_name(text: str) -> DeviceName:
    """Reads `/job:worker/replica:0/task:1/device:CPU:0` or any part of it, such as `cpu:1`."""
    fields: dict[str, str] = {}
    for part in filter(None, text.strip().split("/")):
        if match := _JOB.fullmatch(part):
            found = {"job": match["job"]}
        elif match := _POSITION.fullmatch(part):
            found = {match["field"]: match["number"]}
        elif match := _DEVICE.fullmatch(part):
            found = {"type": match["type"].upper(), "ordinal": match["number"] or "*"}
        else:
            found = {}
        if not found or found.keys() & fields.keys():
            raise InvalidArgumentError(
                f"cannot read {part!r} in the device name {text!r}: "
                "write /job:worker/task:0/device:CPU:0 or a part of that"
            )
        fields |= found
    given = {field: value for field, value in fields.items() if value != "*"}
    replica, task, ordinal = (
        int(given[field]) if field in given else None for field in ("replica", "task", "ordinal")
    )
    return DeviceName(given.get("job"), replica, task, given.get("type"), ordinal)
