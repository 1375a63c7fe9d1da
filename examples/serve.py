"""An async web service in front of a SavedModel, with a copy on each of two workers.

    python examples/serve.py [--model FOLDER [--remote]] [--cluster A,B] [--port 8000]
    curl localhost:8000/predict -d '{"inputs": [[1, 2, 3, 4]]}'
    curl localhost:8000/health

Kill a worker: its requests go to the other, and the model is loaded again when it is back. It needs
the [examples] extra. Without --model it exports a small Keras network, which needs [server] too.
"""

import argparse
import asyncio
import contextlib
import itertools
import subprocess
import sys
import tempfile
from typing import Any

from aiohttp import web

import teletensor as tt

EXPORT = """
import sys, keras
keras.utils.set_random_seed(0)
layers = keras.layers.Dense(16, "relu"), keras.layers.Dense(3, "softmax")
keras.Sequential([keras.Input((4,)), *layers]).export(sys.argv[1], verbose=False)
"""
PATIENCE_SECONDS = 30  # How long a request waits while no worker has the model.


class Replica:
    def __init__(self, device: tt.Device, path: str, remote: bool) -> None:
        self.device = device
        self.loads = 0
        self.model: tt.Model | None = None
        self._source = path, device, remote
        self._executor = tt.Executor()  # So that its waits never involve the other worker.
        self._reloading: asyncio.Task[None] | None = None

    async def load(self) -> None:
        with self._executor:
            self.model = await asyncio.to_thread(tt.load_model, *self._source)
        self.loads += 1

    async def predict(self, model: tt.Model, inputs: Any) -> Any:
        try:
            with self._executor:
                by_name = isinstance(inputs, dict)
                outputs = (
                    model.signatures["serving_default"](**inputs) if by_name else model(inputs)
                )
                return await asyncio.wrap_future(tt.fetch_async(outputs))
        except tt.errors.UnavailableError as error:
            if self.model is model:  # Only the first of its requests to fail starts this.
                print(f"{error}; reloading", file=sys.stderr)
                self.model = None
                self._reloading = asyncio.create_task(self._reload())
            raise

    async def _reload(self) -> None:
        while self.model is None:
            with contextlib.suppress(tt.errors.Error):
                await self.load()
            await asyncio.sleep(0.5)


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def make_app(replicas: list[Replica]) -> web.Application:
    turns = itertools.cycle(replicas)

    async def answer(inputs: Any) -> dict[str, Any]:
        while True:
            replica = next(turns)
            if replica.model is not None:
                with contextlib.suppress(tt.errors.UnavailableError):
                    outputs = await replica.predict(replica.model, inputs)
                    return {"outputs": plain(outputs), "worker": replica.device.address_space}
            if all(each.model is None for each in replicas):
                await asyncio.sleep(0.1)

    async def predict(request: web.Request) -> web.Response:
        try:
            inputs = (await request.json())["inputs"]
        except (ValueError, KeyError, TypeError):
            return web.json_response({"error": 'send JSON such as {"inputs": [[1]]}'}, status=400)
        try:
            return web.json_response(await asyncio.wait_for(answer(inputs), PATIENCE_SECONDS))
        except tt.errors.Error as error:
            status = 400 if isinstance(error, ValueError) else 500
            return web.json_response({"error": str(error)}, status=status)
        except TimeoutError:
            return web.json_response({"error": "no worker answered in time"}, status=503)

    async def health(request: web.Request) -> web.Response:
        states = {
            each.device.address_space: {"ready": each.model is not None, "loads": each.loads}
            for each in replicas
        }
        return web.json_response(states)

    app = web.Application()
    app.add_routes([web.post("/predict", predict), web.get("/health", health)])
    return app


async def serve(replicas: list[Replica], host: str, port: int) -> None:
    await asyncio.gather(*(each.load() for each in replicas))
    runner = web.AppRunner(make_app(replicas))
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    print(f"serving on http://{host}:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", metavar="FOLDER", help="a SavedModel")
    parser.add_argument("--remote", action="store_true", help="the folder is the workers'")
    parser.add_argument("--cluster", metavar="A,B", help="running workers; default: start two")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        path, cluster = arguments.model, arguments.cluster
        if path is None:
            path = stack.enter_context(tempfile.TemporaryDirectory())
            subprocess.run([sys.executable, "-c", EXPORT, path], check=True)
        context = tt.connect(cluster, reconnect_timeout=1) if cluster else tt.local(workers=2)
        stack.enter_context(context)
        by_worker = {device.address_space: device for device in context.devices}  # GPUs are last.
        replicas = [Replica(device, path, arguments.remote) for device in by_worker.values()]
        asyncio.run(serve(replicas, arguments.host, arguments.port))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        pass
    except (tt.errors.Error, OSError) as error:
        sys.exit(f"serve.py: {error}")
