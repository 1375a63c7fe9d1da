"""Gives each op its guard."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import tensorflow as tf

from teletensor_server.engine.guards import table
from teletensor_server.engine.guards.guard import Guard, Limit
from teletensor_server.policy.limits import default_max_memory
from teletensor_server.policy.settings import Settings


def _tightest_limit(settings: Settings) -> Limit:
    """Returns the lowest of the worker's limits on memory.

    A function's callback does not know whose it is, so it cannot ask how much room is left.
    """
    return min(
        Limit(settings.max_memory or default_max_memory(), "--max-memory"),
        Limit(settings.user_memory or math.inf, "--user-memory"),
        Limit(settings.context_memory or math.inf, "--context-memory"),
    )


class Guards:
    """Makes the `Guard` for a NodeDef, from the table of conditions."""

    def __init__(self, definitions: Mapping[str, Any], settings: Settings) -> None:
        self.definitions, self._limit = definitions, _tightest_limit(settings)
        # From a serialized NodeDef, which is how a graph names the guard to its callback.
        self.parse: Callable[[bytes], Guard] = lru_cache(4096)(self._parse)

    def eager(self, node: Any) -> Guard:
        """Returns the guard for a NodeDef that runs as an eager op."""
        conditions = table.conditions_of(node.op)
        return Guard(self._bare(node), self.definitions[node.op], conditions, self._limit)

    def in_graph(self, node: Any) -> Guard:
        """Returns the guard for a node of a graph. Nodes with the same op and attrs share one."""
        return self.parse(self._bare(node).SerializeToString(deterministic=True))

    def _parse(self, serialized: bytes) -> Guard:
        node = tf.compat.v1.NodeDef.FromString(serialized)
        conditions = table.conditions_in_graphs(node.op)
        return Guard(node, self.definitions[node.op], conditions, self._limit)

    def _bare(self, node: Any) -> Any:
        """Returns a NodeDef of the op and all its attrs, less functions, whose names are local."""
        bare = tf.compat.v1.NodeDef(name="op", op=node.op)
        for attr in self.definitions[node.op].attr:
            value = node.attr.get(attr.name, attr.default_value)
            if "func" not in attr.type and value.WhichOneof("value"):
                bare.attr[attr.name].CopyFrom(value)
        return bare
