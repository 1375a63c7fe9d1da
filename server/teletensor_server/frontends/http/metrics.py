"""Prometheus metrics. No label's value comes from a client."""

import math
from collections.abc import Iterator, Mapping

from grpc import StatusCode
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.protocol import RELEASE
from teletensor_server.policy.access import Access
from teletensor_server.state.activity import ROUTES
from teletensor_server.state.worker import Worker

_PREFIX = "teletensor"


def registry(worker: Worker, access: Access) -> CollectorRegistry:
    """Makes the registry that `/metrics` serves: the worker's figures and the process's."""
    made = CollectorRegistry()
    made.register(_WorkerCollector(worker, access))
    ProcessCollector(namespace=_PREFIX, registry=made)
    return made


def _gauge(name: str, help: str, value: float) -> Metric:
    return GaugeMetricFamily(f"{_PREFIX}_{name}", help, value)


def _counter(name: str, help: str, value: float) -> Metric:
    return CounterMetricFamily(f"{_PREFIX}_{name}", help, value)


def _counters(name: str, help: str, label: str, values: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"{_PREFIX}_{name}", help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _gauges(name: str, help: str, by_device: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"{_PREFIX}_{name}", help, labels=["device"])
    for device, value in by_device.items():
        family.add_metric([device], value)
    return family


class _WorkerCollector(Collector):
    """Collects the worker's metrics from running totals, so a scrape walks no tensors."""

    def __init__(self, worker: Worker, access: Access) -> None:
        self._worker = worker
        self._access = access

    def collect(self) -> Iterator[Metric]:
        worker = self._worker
        activity, contexts = worker.activity, worker.contexts()
        executors = [each for context in contexts for each in list(context.executors.values())]
        activity.gather()
        build = GaugeMetricFamily(
            f"{_PREFIX}_build_info", "Versions.", labels=["version", "tensorflow"]
        )
        build.add_metric([RELEASE, worker.engine.version], 1)
        yield build
        yield _counter("ops", "Ops that executors have finished.", activity.ops.total)
        codes = {code.name: activity.failures[code.name] for code in StatusCode if code.value[0]}
        yield _counters("op_errors", "Ops that failed by their own fault.", "code", codes)
        routes = {route: activity.bytes[route] for route in ROUTES}
        yield _counters("transfer_bytes", "Bytes of batches, replies and chunks.", "route", routes)
        yield _counter("fused_ops", "Ops that ran in a fused run.", activity.events["fused"])
        failed = activity.events["fusion failed"]
        yield _counter("failed_fusions", "Fused runs whose ops had to run one by one.", failed)
        yield _counter("contexts_opened", "Contexts opened.", activity.events["opened"])
        yield _counter("refused_tokens", "Calls with a wrong token.", self._access.refusals)
        yield _counter("engine_restarts", "Engines that have died.", worker.life.restarts)
        yield _gauge("contexts", "Open contexts.", len(contexts))
        gone = sum(not context.connected for context in contexts)
        yield _gauge("disconnected_contexts", "Open contexts whose clients are away.", gone)
        yield _gauge(
            "handles", "Handles that contexts hold.", sum(each.handles.count for each in contexts)
        )
        yield _gauge(
            "queued_ops", "Ops that wait their turn.", sum(len(e.queue) for e in executors)
        )
        yield _gauge("blocked_executors", "Executors that wait.", sum(e.blocked for e in executors))
        yield _gauge("functions", "Registered functions.", worker.engine.runtime.function_count())
        yield _gauge("memory_bytes", "Memory that counts toward the limit.", worker.memory.used)
        yield _gauge("memory_limit_bytes", "--max-memory, or 0 for none.", worker.max_memory)
        gpus = worker.gpu_statuses()
        used = {each.device: each.used_bytes for each in gpus}
        yield _gauges("gpu_memory_bytes", "Memory that counts toward a GPU's limit.", used)
        limits = {each.device: each.limit for each in gpus}
        yield _gauges("gpu_memory_limit_bytes", "--gpu-memory, or 0 for none.", limits)
        if (state := worker.state_status()) is not None:
            yield from _state_metrics(state)


def _state_metrics(state: pb.StateStatus) -> Iterator[Metric]:
    yield _gauge(
        "spilled_bytes", "Tensors that are on disk and not in memory.", state.spilled_bytes
    )
    yield _gauge("disk_bytes", "What the state folder holds.", state.disk_bytes)
    yield _gauge("disk_limit_bytes", "--max-disk, or 0 for none.", state.max_disk)
    age = state.snapshot_age_seconds if state.HasField("snapshot_age_seconds") else math.nan
    yield _gauge("snapshot_age_seconds", "Since a snapshot was last written.", age)
    yield _gauge("recovering", "1 while ops are run again after a restart.", state.recovering)
