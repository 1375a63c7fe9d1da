"""`teletensor demo`: runs a small network across two local workers, and shows each step's cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import teletensor as tt
from teletensor._cli.status import worker_status
from teletensor._launch.local import require_server
from teletensor._wire.addresses import parse_address
from teletensor._wire.summary import format_bytes

_BATCH, _WIDTH, _CLASSES = 2048, 1024, 10
_CHAIN = 10_000


def run_demo() -> None:
    """Starts two workers, runs the demo on them, and stops them."""
    require_server("teletensor demo")
    print("Starting two workers ...", flush=True)
    with tt.local(workers=2) as context:
        for device, address in zip(context.devices, context.addresses, strict=True):
            print(f"  {device} at {address}")
        _run_network(context)
        _run_chain(context)
    print("\nBoth workers have stopped.")


def _run_network(context: tt.Context) -> None:
    first, second = context.devices[0], context.devices[-1]
    rng = np.random.default_rng(0)
    inputs, weights1, weights2 = (
        rng.standard_normal(shape, np.float32)
        for shape in ((_BATCH, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, _CLASSES))
    )
    with _measured_step(context, "Upload a two-layer network, a layer to each worker"):
        x, w1 = tt.asarray(inputs, device=first), tt.asarray(weights1, device=first)
        w2 = tt.asarray(weights2, device=second)
        context.sync()
    with _measured_step(
        context, "Run it. `hidden` goes from worker to worker, not through this process"
    ):
        hidden = tt.raw_ops.Relu(features=x @ w1)
        with tt.device(second):
            scores = hidden @ w2
        result = scores.numpy()
    expected = np.maximum(inputs @ weights1, 0) @ weights2
    error = np.abs(result - expected).max() / np.abs(expected).max()
    if not error < 1e-2:
        raise tt.errors.InternalError(f"the result differs from NumPy's by {error:.1e}")
    print(f"  The result matches NumPy's, to {error:.0e} of its largest value.")

    print("\nWhere each tensor lives")
    for name, tensor in {"x": x, "w1": w1, "hidden": hidden, "w2": w2, "scores": scores}.items():
        size = format_bytes(tensor.nbytes)
        print(f"  {name:<7}{tensor.shape!s:<14}{size:>9}  {tensor.device}")
    for address in context.addresses:
        status = worker_status(
            parse_address(address), context._backend.options.credentials, timeout=10
        )
        held = f"{status['live_tensors']} tensors, {format_bytes(status['live_bytes'])}"
        print(f"  worker {address} (pid {status['pid']}) holds {held}")


def _run_chain(context: tt.Context) -> None:
    total = tt.asarray(0, device=context.devices[-1])
    with _measured_step(context, f"Count to {_CHAIN:,} on the second worker, one op at a time"):
        for _ in range(_CHAIN):
            total = total + 1
        result = int(total)
    print(f"  The total is {result:,}.")


@contextmanager
def _measured_step(context: tt.Context, title: str) -> Iterator[None]:
    """Prints `title`, and after the block, its time, ops, round trips and bytes."""
    print(f"\n{title}", flush=True)
    before, started = context.stats(), time.perf_counter()
    yield
    seconds, after = time.perf_counter() - started, context.stats()
    print(
        f"  time {seconds * 1000:.0f} ms, ops {after.ops - before.ops:,}, "
        f"round trips {after.round_trips - before.round_trips}, "
        f"sent {format_bytes(after.bytes_sent - before.bytes_sent)}, "
        f"received {format_bytes(after.bytes_received - before.bytes_received)}"
    )
