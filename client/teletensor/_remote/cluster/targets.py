"""Which workers a target names."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from teletensor._remote.cluster.dns import addresses_behind
from teletensor._remote.cluster.options import check_job
from teletensor._wire.addresses import Address, parse_address, parse_ssh_host
from teletensor._wire.device_names import address_space
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError, WorkerUnreachableError

CLUSTER_VARIABLE = "TELETENSOR_CLUSTER"

Target = str | Sequence[str] | Mapping[str, str | Sequence[str]]

_DNS = re.compile(r"dns:(?!\d+$)(?:///?)?(.+)", re.I)
_RETRY_SECONDS = 0.5
_SERVING_JOBS = ("worker", "ps")


def read_target(target: Target | None, seconds: float = 0) -> dict[str, Address]:
    """The address of each worker, by its address space. A `dns:` name gets `seconds` to appear."""
    deadline = time.monotonic() + 0.95 * seconds
    while True:
        try:
            return _read(target)
        except WorkerUnreachableError:
            if time.monotonic() + _RETRY_SECONDS >= deadline:
                raise
            time.sleep(_RETRY_SECONDS)


def _read(target: Target | None) -> dict[str, Address]:
    jobs: Any = _from_environment() if target is None else target
    cluster: dict[str, Address] = {}
    for job, tasks in (jobs if isinstance(jobs, Mapping) else {"worker": jobs}).items():
        check_job(job)
        if isinstance(tasks, Mapping) and all(type(task) is int and task >= 0 for task in tasks):
            numbered = {task: parse_address(each) for task, each in sorted(tasks.items())}
        elif isinstance(tasks, Sequence) and not isinstance(tasks, bytes):
            entries = [tasks] if isinstance(tasks, str) else tasks
            numbered = dict(enumerate(each for entry in entries for each in _addresses(entry)))
        else:
            raise InvalidTypeError(
                f'workers are named by "HOST:PORT", a list of those or a dict of lists, '
                f"not {tasks!r}"
            )
        cluster |= {address_space(job, task): address for task, address in numbered.items()}
    if not cluster:
        raise InvalidArgumentError(f"the target {jobs!r} names no worker")
    return cluster


def _addresses(entry: str) -> list[Address]:
    """The addresses in one string, however they are spaced, quoted or separated."""
    if not isinstance(entry, str):
        return [parse_address(entry)]  # It says what is wrong.
    found = []
    for part in re.split("[,\n]", entry):
        part = part.strip().strip("'\"").strip()
        part = re.sub(r"(?i)(\bdns:|://)\s+", r"\1", part)
        if part.lower().startswith("ssh://"):  # What follows a space may be meant for a shell.
            hosts = re.split(r"(?i)\s+(?=ssh://)", part)
            found += [Address("", 0, ssh=parse_ssh_host(each)) for each in hosts]
            continue
        if part.lower().startswith("unix:"):  # A path may have spaces.
            words = re.split(r"\s+(?=unix:)", part)
        else:
            words = re.sub(r"(?<=[\w\]])\s*:\s*(?=\d+(\s|$))", ":", part).split()
        for word in words:
            dns = _DNS.fullmatch(word)
            found += addresses_behind(parse_address(dns[1])) if dns else [parse_address(word)]
    return found


def _from_environment() -> Any:
    """The target that `TELETENSOR_CLUSTER` names, or else `TF_CONFIG`."""
    if cluster := os.environ.get(CLUSTER_VARIABLE, "").strip():
        return cluster
    if config := os.environ.get("TF_CONFIG", "").strip():
        return _from_tf_config(config)
    raise InvalidArgumentError(
        f'no workers were named: pass "HOST:PORT" or set {CLUSTER_VARIABLE} or TF_CONFIG, '
        "or call tt.local() to start some here"
    )


def _from_tf_config(text: str) -> dict[str, dict[int, str]]:
    """Each job's addresses by task, without this program's own."""
    try:
        config = json.loads(text)
    except ValueError as error:
        raise InvalidArgumentError(f"TF_CONFIG is not valid JSON: {error}") from None
    try:
        jobs = {
            job: {
                int(task): address
                for task, address in (
                    tasks.items()
                    if isinstance(tasks, dict)
                    else enumerate([tasks] if isinstance(tasks, str) else tasks)
                )
            }
            for job, tasks in config["cluster"].items()
        }
        own = config.get("task") or {}
        # If this program is the chief, that address is its own. A worker's is its daemon's.
        if own.get("type") not in _SERVING_JOBS and len(jobs) > 1:
            jobs.get(own.get("type"), {}).pop(int(own.get("index", 0)), None)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InvalidArgumentError(
            'TF_CONFIG must be like {"cluster": {"worker": ["HOST:PORT", ...]}}'
        ) from None
    if not any(jobs.values()):
        raise InvalidArgumentError("TF_CONFIG's cluster names no worker")
    return dict(sorted(jobs.items(), key=lambda job: job[0] != "worker"))  # It is the default.
