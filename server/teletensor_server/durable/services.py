"""What all the contexts of a worker with a state folder have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from teletensor_server.durable.disk import Disk
from teletensor_server.durable.gate import Gate
from teletensor_server.durable.isolation import Isolation
from teletensor_server.durable.progress import ProgressTable
from teletensor_server.durable.spilling import Spiller
from teletensor_server.durable.variables import Variables
from teletensor_server.durable.weak_group import WeakGroup


@dataclass
class Services:
    disk: Disk
    progress: ProgressTable
    spiller: Spiller
    variables: Variables
    executors: WeakGroup[Any]  # Even those of contexts that have ended, while they finish an op.
    # Takes snapshots now and waits for them, as they let go of freed tensors' blocks.
    reclaim_disk: Callable[[], None]
    gate: Gate = field(default_factory=Gate)
    isolation: Isolation = field(default_factory=Isolation)
