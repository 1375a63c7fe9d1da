"""An epoch of Keras's `fit` on a worker, near and over a 20 ms link, beside local TensorFlow.

    python -m benchmarks.keras_fit [--rounds 5] [--models mlp,lstm]

All run the same program on NumPy arrays, with the progress bar, and must reach the same loss. An
untimed epoch, which traces the step, comes before the others. It also times a step of plain SGD on
a few rows of a large embedding.
"""

import contextlib
import functools
import io
import math
import os
import secrets
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import contestants

LOCAL, NEAR, FAR = "local TensorFlow", "Teletensor", "over a 20 ms link"
TOKENS, LENGTH = 8000, 64

Data = tuple[Any, Any, int]  # The inputs, the labels, and the batch size.


def _images(count: int, side: int, channels: int, batch: int) -> Data:
    rng = np.random.default_rng(0)
    return rng.random((count, side, side, channels), np.float32), rng.integers(0, 10, count), batch


def _texts(count: int) -> Data:
    rng = np.random.default_rng(0)
    lengths = rng.integers(LENGTH // 2, LENGTH + 1, (count, 1))
    texts = rng.integers(1, TOKENS, (count, LENGTH)) * (np.arange(LENGTH) < lengths)
    return texts, rng.integers(0, 10, count), 32


def _mlp(layers: Any, x: Any) -> Any:
    x = layers.Dropout(0.2)(layers.Dense(512, "relu")(layers.Flatten()(x)))
    return layers.Dense(256, "relu")(x)


def _convnet(layers: Any, x: Any) -> Any:
    for filters in (16, 32, 64):
        x = layers.BatchNormalization()(layers.Conv2D(filters, 3, 2, "same")(x))
        x = layers.MaxPooling2D()(layers.ReLU()(x))
    return layers.Flatten()(x)


def _transformer(layers: Any, x: Any) -> Any:
    x = layers.Embedding(TOKENS, 64, mask_zero=True)(x)
    for _ in range(2):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(4, 16)(x, x)]))
        widened = layers.Dense(256, "gelu")(x)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dense(64)(widened)]))
    return layers.GlobalAveragePooling1D()(x)


def _recurrent(kind: str, is_masked: bool, layers: Any, x: Any) -> Any:
    return getattr(layers, kind)(128)(layers.Embedding(TOKENS, 64, mask_zero=is_masked)(x))


MODELS: dict[str, tuple[Callable[..., Any], Callable[[], Data]]] = {
    "mlp": (_mlp, lambda: _images(60_000, 28, 1, 128)),
    "convnet": (_convnet, lambda: _images(3200, 64, 3, 64)),  # Each batch is 3 MiB.
    "transformer": (_transformer, lambda: _texts(1600)),
    "lstm": (functools.partial(_recurrent, "LSTM", False), lambda: _texts(1600)),
    "masked-gru": (functools.partial(_recurrent, "GRU", True), lambda: _texts(1600)),
}


@functools.lru_cache(maxsize=1)
def _program(name: str) -> Callable[[], Any]:
    """Returns a function that runs one more epoch."""
    import keras

    keras.utils.set_random_seed(0)
    body, make_data = MODELS[name]
    x, y, batch = make_data()
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(inputs, keras.layers.Dense(10, "softmax")(body(keras.layers, inputs)))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return lambda: model.fit(x, y, batch_size=batch, shuffle=False)


def _epoch(name: str) -> dict[str, float]:
    fit, started = _program(name), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        (loss,) = fit().history["loss"]
    return {"seconds": time.perf_counter() - started, "loss": loss}


def _serve(contestant: str) -> None:
    with contextlib.ExitStack() as stack:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        if contestant != LOCAL:
            import teletensor as tt
            from teletensor._cli.bench.delay import delayed
            from teletensor._launch.process import WorkerProcess

            tt.keras.use()
            worker = WorkerProcess(token := secrets.token_hex(16))
            stack.callback(worker.stop)
            address = delayed(stack, worker.address()) if contestant == FAR else worker.address()
            stack.enter_context(tt.connect(address, token=token, shared_memory=contestant == NEAR))
        contestants.serve(_epoch)


def _embedding_steps(rounds: int) -> list[str]:
    """Times SGD on 32 rows of a large table, and of one that has no other rows."""
    import teletensor as tt

    def seconds(rows: int, wrap: Callable[..., Any]) -> float:
        table, optimizer = tt.Variable(tt.ones((rows, 576))), tt.optim.SGD(0.1)
        numbers = tt.asarray(np.random.default_rng(0).integers(0, rows, 32))

        @wrap
        def step(numbers: tt.Tensor) -> None:
            with tt.GradientTape() as tape:
                loss = tt.tanh(table[numbers]).sum()
            optimizer.apply(tape.gradient(loss, table), table)

        times = []
        for _ in range(rounds + 1):
            started = time.perf_counter()
            for _ in range(100):
                step(numbers)
            context.sync()
            times.append((time.perf_counter() - started) / 100)
        return statistics.median(times[1:])

    with tt.local() as context:
        return [
            f"{way}: {seconds(49152, wrap) * 1e3:.2f} ms, and {seconds(32, wrap) * 1e3:.2f} ms "
            "for a table of just 32 rows"
            for way, wrap in (("op by op", lambda step: step), ("traced", tt.function))
        ]


def main() -> None:
    parser = contestants.make_parser(__doc__, rounds=5)
    parser.add_argument("--models", default=",".join(MODELS), help="which, between commas")
    arguments = parser.parse_args()
    if arguments.serve:
        _serve(arguments.serve)
        return
    rows = []
    with contextlib.ExitStack() as stack:
        askers = [
            stack.enter_context(contestants.started("benchmarks.keras_fit", each))
            for each in (LOCAL, NEAR, FAR)
        ]
        for name in arguments.models.split(","):
            first, *rounds = ([ask(name) for ask in askers] for _ in range(arguments.rounds + 1))
            if not all(
                math.isclose(each["loss"], first[0]["loss"], rel_tol=0.01) for each in first
            ):
                sys.exit(f"the contestants' losses for {name} differ: {first}")
            for label, answers in ((name, rounds), ("its first epoch", [first])):
                local, *ours = (
                    statistics.median(each["seconds"] for each in column)
                    for column in zip(*answers, strict=True)
                )
                cells = [contestants.time_cell(each, local) for each in ours]
                rows.append([label, contestants.time_cell(local), *cells])
    contestants.print_table(["an epoch", LOCAL, NEAR, FAR], rows)
    print(
        "\nSGD on 32 rows of a 49,152 x 576 table:", *_embedding_steps(arguments.rounds), sep="\n"
    )


if __name__ == "__main__":
    main()
