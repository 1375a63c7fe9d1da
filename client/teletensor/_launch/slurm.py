"""Workers on the nodes of a Slurm allocation."""

import itertools
import os
import re
from typing import Any

from teletensor._core.arguments import check_count
from teletensor._launch.connect import connect
from teletensor._remote.cluster.context import Context
from teletensor._wire.errors import FailedPreconditionError, InvalidArgumentError
from teletensor._wire.protocol import DEFAULT_PORT

_VARIABLES = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")
_HOST = re.compile(r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+", re.ASCII)
_MAX_NODES = 65_536


def slurm(port: int = DEFAULT_PORT, *, timeout: float = 120, **options: Any) -> Context:
    """Opens a context on a worker on each node of this job, in the order of its node list.

    Start the workers first, with `srun`. They need not be ready yet.

    Args:
        port: Where each listens.
        timeout: Seconds to wait for them.
        options: As for `connect`.
    """
    check_count("port", port, least=1)
    nodes = next(filter(None, (os.environ.get(name, "").strip() for name in _VARIABLES)), None)
    if nodes is None:
        raise FailedPreconditionError(
            f"{_VARIABLES[0]} is not set: call tt.cluster.slurm() inside sbatch or salloc"
        )
    return connect([f"{host}:{port}" for host in expand(nodes)], timeout=timeout, **options)


def expand(nodes: str) -> list[str]:
    """The hosts in a Slurm node list. `gpu[08-10,12],login` names five."""
    if _HOST.sub("", nodes).strip(", \n"):
        raise InvalidArgumentError(f"cannot read the Slurm node list {nodes!r}")
    hosts: list[str] = []
    for pattern in _HOST.findall(nodes):
        parts = re.split(r"[\[\]]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        hosts += map("".join, itertools.islice(itertools.product(*choices), _MAX_NODES + 1))
        if len(hosts) > _MAX_NODES:
            raise InvalidArgumentError(f"the Slurm node list names over {_MAX_NODES} nodes")
    return hosts


def _numbers(ranges: str) -> list[str]:
    """The numbers in ranges such as `08-10,12`, with their leading zeros."""
    numbers = []
    for each in ranges.split(","):
        first, _, last = each.partition("-")
        if not 0 <= int(last or first) - int(first) <= _MAX_NODES:
            raise InvalidArgumentError(f"the Slurm node list has a bad range, [{each}]")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers
