"""Connects, runs the checks on all devices at once, and prints what they find."""

import os
import platform
import threading
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

import teletensor as tt
from teletensor._cli.doctor.devices import Finding, check_device, failure
from teletensor._cli.doctor.link import time_link
from teletensor._cli.status import describe_gpus, status_fields
from teletensor._remote.cluster.targets import CLUSTER_VARIABLE
from teletensor._remote.tensors.worker import Worker
from teletensor._remote.transport.grpc_calls import status
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.credentials import TLS
from teletensor._wire.protocol import RELEASE
from teletensor._wire.summary import printable

_STATUS_SECONDS = 10
_SILENT_SECONDS = 45  # For any one check.


class _Checks:
    """Runs checks on a thread of its own, so that none can hang the command."""

    def __init__(self, findings: Iterator[Finding]) -> None:
        self._found: list[Finding] = []
        self._thread = threading.Thread(target=self._run, args=(findings,), daemon=True)
        self._thread.start()

    def _run(self, findings: Iterator[Finding]) -> None:
        try:
            for each in findings:
                self._found.append(each)
        except Exception as error:
            at = "".join(f" at {note!r}" for note in getattr(error, "__notes__", ())[-1:])
            self._found.append(failure(f"the checks stopped{at}", error))

    def results(self) -> list[Finding]:
        while self._thread.is_alive():
            count = len(self._found)
            self._thread.join(_SILENT_SECONDS)
            if self._thread.is_alive() and count == len(self._found):
                late = Finding("WRONG", "the next check", f"no answer in {_SILENT_SECONDS} s")
                return [*self._found, late]
        return self._found


def examine(address: str | None, token: str | None, tls: TLS | None) -> bool:
    """Prints a report on each worker at `address`. Returns whether every result was right."""
    start = time.monotonic()
    print(
        f"client: Teletensor {RELEASE}, Python {platform.python_version()}, NumPy {np.__version__}",
        flush=True,
    )
    is_named = address is not None or os.environ.get(CLUSTER_VARIABLE, "").strip()
    with tt.connect(address, token=token, tls=tls) if is_named else tt.local() as context:
        backend, found = context._backend, Counter[str]()
        workers = {each: _describe(each) for each in backend.members.workers}
        checks = {
            device: _Checks(check_device(device, reply))
            for worker, reply in workers.items()
            for device in backend.devices_of(worker)
        }
        for device, each in checks.items():
            found += _print(str(device), each.results())
        for worker, reply in workers.items():  # One at a time, and with nothing else running.
            timings = _Checks(time_link(backend.devices_of(worker)[0], reply.max_memory))
            found += _print(f"the link to {worker.link.address}", timings.results())
    faults = [
        f"{count} check{'s' * (count > 1)} {what}"
        for count, what in ((found["WRONG"], "failed"), (found["UNRUN"], "could not run"))
        if count
    ]
    verdict = ", and ".join(faults) or "Every result is right"
    print(f"\n{verdict} ({time.monotonic() - start:.0f} s).")
    return not faults


def _describe(worker: Worker) -> pb.StatusReply:
    """Prints a worker's versions and devices, and returns its status."""
    reply = status(worker.transport.stub.address, worker.credentials, _STATUS_SECONDS)
    print(
        printable(
            f"worker at {worker.link.address}: {reply.release}, TensorFlow {reply.tensorflow}, "
            f"protocol {worker.link.opened.version}, devices {' '.join(reply.devices)}"
        )
    )
    for line in describe_gpus(status_fields(reply)):
        print(printable(f"  {line}"))
    return reply


def _print(title: str, findings: list[Finding]) -> Counter[str]:
    """Prints findings, and returns how many have each verdict."""
    print(f"\n{printable(title)}")
    for verdict, subject, detail in findings:
        print(
            f"  {verdict:<6}{subject}{': ' if detail else ''}{printable(detail, 600)}", flush=True
        )
    return Counter[str](each.verdict for each in findings)
