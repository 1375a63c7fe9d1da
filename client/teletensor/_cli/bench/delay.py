"""A TCP proxy on loopback that adds a round trip's delay: the benchmark's long link."""

import asyncio
import contextlib
import subprocess
import sys
from contextlib import ExitStack

ROUND_TRIP_SECONDS = 0.02


def delayed(stack: ExitStack, address: str) -> str:
    """Starts a proxy for `address`, which lasts as long as `stack`, and returns its address.

    It is a process, so that it has a GIL of its own.
    """
    command = [sys.executable, "-P", __file__, address]
    proxy = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stack.callback(proxy.kill)
    assert proxy.stdout is not None
    return f"127.0.0.1:{proxy.stdout.readline().strip()}"


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Passes on one direction's bytes, each half a round trip late."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            loop.call_later(ROUND_TRIP_SECONDS / 2, writer.write, data)
    loop.call_later(ROUND_TRIP_SECONDS / 2, writer.close)


async def _serve(host: str, port: str) -> None:
    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            from_worker, to_worker = await asyncio.open_connection(host, port)
            await asyncio.gather(_carry(reader, to_worker), _carry(from_worker, writer))

    server = await asyncio.start_server(connected, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # It ends when its parent does.


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1].rsplit(":", 1)))
