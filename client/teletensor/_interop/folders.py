"""A folder on a worker, private to the context, through which TensorFlow's files travel."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from teletensor._core.handle import Handle
from teletensor._core.scope import current_scope
from teletensor._formats.locations import PIECE_BYTES, Location
from teletensor._remote.cluster.requests import ask, pick
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._wire import dtypes


def put_bytes(device: RemoteDevice, data: bytes) -> Handle:
    """Uploads bytes, as a `uint8` vector."""
    return device._put(current_scope().executor, np.frombuffer(data, np.uint8), dtypes.uint8)


class WorkerFolder:
    """A temporary folder on a worker, which goes when nothing there or here refers to it."""

    def __init__(self, device: RemoteDevice) -> None:
        self._device = device
        _, self.handle = ask(device, "Folder.New")

    def upload(self, files: Mapping[str, Location]) -> None:
        """Copies files into the folder, under the names that are their keys."""
        for name, location in files.items():
            with location.reporting(), location.open() as file:
                offset = 0
                # An empty file takes one request too, or it would not exist there.
                while (piece := file.read(PIECE_BYTES)) or not offset:
                    inputs = [self.handle, put_bytes(self._device, piece)]
                    ask(self._device, "Folder.Append", inputs, name=name, offset=offset)
                    if not piece:
                        break
                    offset += len(piece)

    def download(self, name: str, target: Path) -> None:
        """Copies one of the folder's files to `target`, a piece at a time."""
        device, size = self._device, PIECE_BYTES
        with target.open("wb") as file:
            while size == PIECE_BYTES:
                size, bundle = ask(
                    device, "Folder.Read", [self.handle], name=name, offset=file.tell()
                )
                piece = pick(device, bundle, 0, dtypes.uint8, (size,))
                file.write(device._context.fetch([piece])[0].data)
