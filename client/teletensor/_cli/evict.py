"""`teletensor evict`: frees contexts on workers."""

import sys

from teletensor._cli.status import named_workers
from teletensor._remote.cluster.targets import CLUSTER_VARIABLE
from teletensor._remote.transport import grpc_calls
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.credentials import Credentials
from teletensor._wire.errors import Error, InvalidArgumentError
from teletensor._wire.summary import format_bytes, printable


def evict_contexts(
    addresses: list[str] | None, request: pb.EvictRequest, credentials: Credentials, timeout: float
) -> bool:
    """Sends `request` to each worker, and prints what it evicted.

    Returns whether every worker answered, and every context that was named is gone.
    """
    workers = named_workers(addresses, [CLUSTER_VARIABLE])
    problems = []
    if request.contexts and len(workers) > 1:
        raise InvalidArgumentError("each worker numbers its own contexts: name one with --context")
    for address in workers:
        try:
            evicted = grpc_calls.evict(request, address, credentials, timeout)
        except Error as error:
            problems.append(str(error))
            continue
        for each in evicted:
            who = printable(f"{each.user} ({each.client})")
            size = format_bytes(each.live_bytes)
            print(f"{address}: evicted context {each.context} of {who}, and freed {size}")
        for number in sorted(set(request.contexts) - {each.context for each in evicted}):
            problems.append(f"{address} has no context {number} that you may evict")
        if not (evicted or request.contexts):
            print(f"{address}: nothing to evict; `teletensor status --contexts` lists what it has")
    for problem in problems:
        print(f"teletensor: {problem}", file=sys.stderr)
    return not problems
