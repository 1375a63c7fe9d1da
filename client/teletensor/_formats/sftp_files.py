"""Reading an SFTP file with many requests in flight."""

import io
from typing import Any

_REQUEST_BYTES = 1 << 15  # The most that every server gives for one request.


class PipelinedFile(io.RawIOBase):
    """Wraps one of paramiko's files, whose own `read` takes a round trip for each request."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._size: int = file.stat().st_size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        requests = [
            (start, min(_REQUEST_BYTES, end - start))
            for start in range(self._position, end, _REQUEST_BYTES)
        ]
        if not requests:
            return 0
        count = 0
        for piece in self._file.readv(requests):
            buffer[count : count + len(piece)] = piece
            count += len(piece)
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
