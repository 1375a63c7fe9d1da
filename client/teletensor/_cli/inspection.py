"""`teletensor inspect`: lists what a file of tensors or a SavedModel holds."""

import os
import sys
from contextlib import ExitStack

from teletensor._formats.checkpoint_files import find_checkpoint
from teletensor._formats.formats import format_to_read
from teletensor._formats.model_files import find_model, is_model
from teletensor._interop.binding import spec_text
from teletensor._interop.models import signatures_of
from teletensor._interop.paths import own_location, path_text
from teletensor._interop.readers import CheckpointReader
from teletensor._launch.connect import connect
from teletensor._launch.local import local, require_server
from teletensor._remote.cluster.targets import CLUSTER_VARIABLE
from teletensor._wire.credentials import TLS
from teletensor._wire.errors import InvalidArgumentError, MissingExtraError
from teletensor._wire.summary import format_bytes


def inspect_path(
    path: str, remote: bool, cluster: str | None, token: str | None, tls: TLS | None
) -> None:
    """Prints a SavedModel's signatures, or a file's tensors. It uses a worker only if it must."""
    path = path_text("inspect", path, remote)
    with ExitStack() as stack:
        if remote or _needs_worker(path):
            if cluster or os.environ.get(CLUSTER_VARIABLE, "").strip():
                stack.enter_context(connect(cluster, token=token, tls=tls))
            elif remote:
                raise InvalidArgumentError(f"--remote needs --cluster or {CLUSTER_VARIABLE}")
            else:
                _require_tensorflow()
                stack.enter_context(local())
        signatures = signatures_of(path, remote)
        if signatures is None:
            _show_tensors(CheckpointReader(path, remote))
            return
    for name, sides in signatures.items():
        _print(f"signature {name}")
        for side, tensors in sides.items():
            for key, spec in tensors.items():
                _print(f"  {side.removesuffix('s'):6}  {key}  {spec_text(*spec)}")
    _print(f"a SavedModel with {_count(len(signatures), 'signature')}")


def _needs_worker(path: str) -> bool:
    """Whether a path is in one of TensorFlow's formats, which only a worker can read.

    It raises for what is plainly wrong, before a worker is started.
    """
    location = own_location(path)
    if is_model(location):
        return bool(find_model(location, graph_only=True))
    return format_to_read(location) == "checkpoint" and bool(find_checkpoint(location))


def _require_tensorflow() -> None:
    try:
        require_server("reading TensorFlow's formats")
    except MissingExtraError as error:
        raise MissingExtraError(f"{error}; or name a worker with --cluster") from None


def _show_tensors(reader: CheckpointReader) -> None:
    listed, unreadable = reader._listed, reader._unreadable
    width = min(max(map(len, listed), default=0), 72)
    for name, entry in sorted(listed.items()):
        shape = "?" if entry.shape is None else entry.shape
        note = "  cannot be loaded" if name in unreadable else ""
        _print(f"{name:{width}}  {entry.dtype!s:10}  {shape}{note}")
    size = format_bytes(sum(entry.size for entry in reader._entries.values()))
    _print(f"{_count(len(reader._entries), 'tensor')}, {size}")
    if unreadable:
        first = next(iter(unreadable.values()))
        _print(f"and {len(unreadable)} that cannot be loaded. {first.message}")


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _print(line: str) -> None:
    """Prints a line with control characters escaped, as a file's names could steer the terminal."""
    shown = "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)
    print(shown.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
