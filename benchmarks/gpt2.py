"""distilgpt2 on one worker, against the same model in local TensorFlow eager.

python -m benchmarks.gpt2
"""

import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

import teletensor as tt
from examples.gpt2 import MODEL, WEIGHTS, Model

ROUNDS, TOKENS, TARGET = 5, 32, 1.2
PROMPT = [464, 3139, 286, 4881, 318]


def _config() -> Any:
    return json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())


@cache
def _eager_model() -> Callable[[list[int], int], Iterator[int]]:
    """Op for op that of the example, with its key/value cache."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf
    from safetensors.numpy import load_file

    config, arrays = _config(), load_file(hf_hub_download(MODEL, WEIGHTS))
    weights = {key.removeprefix("transformer."): tf.constant(each) for key, each in arrays.items()}

    def dense(x: Any, name: str) -> Any:
        return tf.add(tf.matmul(x, weights[f"{name}.weight"]), weights[f"{name}.bias"])

    def normalize(x: Any, name: str) -> Any:
        centred = tf.subtract(x, tf.reduce_mean(x, -1, True))
        scale = tf.math.rsqrt(tf.add(tf.reduce_mean(tf.square(centred), -1, True), 1e-5))
        scaled = tf.multiply(tf.multiply(centred, scale), weights[f"{name}.weight"])
        return tf.add(scaled, weights[f"{name}.bias"])

    def attend(x: Any, name: str, caches: dict[str, Any]) -> Any:
        qkv = tf.reshape(dense(x, f"{name}.c_attn"), (len(x), 3, config["n_head"], -1))
        qkv = tf.transpose(qkv, (1, 2, 0, 3))
        caches[name] = tf.concat([caches[name], qkv[1:]], 2) if name in caches else qkv[1:]
        keys, values = tf.unstack(caches[name])
        scores = tf.divide(tf.matmul(qkv[0], keys, transpose_b=True), math.sqrt(keys.shape[-1]))
        if len(x) > 1:
            seen = tf.linalg.band_part(tf.ones(scores.shape[1:], tf.bool), -1, 0)
            scores = tf.where(seen, scores, -math.inf)
        mixed = tf.transpose(tf.matmul(tf.nn.softmax(scores), values), (1, 0, 2))
        return dense(tf.reshape(mixed, x.shape), f"{name}.c_proj")

    def generate(tokens: list[int], count: int) -> Iterator[int]:
        caches: dict[str, Any] = {}
        embeddings, seen = weights["wte.weight"], 0
        for _ in range(count):
            x = tf.gather(embeddings, tokens) + weights["wpe.weight"][seen : seen + len(tokens)]
            seen += len(tokens)
            for name in (f"h.{index}" for index in range(config["n_layer"])):
                x = tf.add(x, attend(normalize(x, f"{name}.ln_1"), f"{name}.attn", caches))
                hidden = tf.nn.gelu(dense(normalize(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"), True)
                x = tf.add(x, dense(hidden, f"{name}.mlp.c_proj"))
            scores = tf.linalg.matvec(embeddings, normalize(x[-1], "ln_f"))
            tokens = [int(tf.argmax(scores))]
            yield tokens[0]

    return generate


def _timed(generate: Callable[[list[int], int], Iterator[int]]) -> tuple[float, list[int]]:
    started = time.perf_counter()
    tokens = list(generate(PROMPT, TOKENS))
    return TOKENS / (time.perf_counter() - started), tokens


def _eager_round() -> tuple[float, list[int]]:
    return _timed(_eager_model())


def main() -> None:
    spawning = multiprocessing.get_context("spawn")
    with tt.local() as context, ProcessPoolExecutor(1, spawning) as eager:
        model = Model(_config(), [context.default_device], hf_hub_download(MODEL, WEIGHTS), False)
        rates = []
        for _ in range(ROUNDS + 1):
            (ours, tokens), (theirs, expected) = (
                _timed(model.generate),
                eager.submit(_eager_round).result(),
            )
            assert tokens == expected, "the two gave different tokens"
            rates.append((ours, theirs))
    ours, theirs = map(statistics.median, zip(*rates[1:], strict=True))  # The first warms up.
    print(
        f"distilgpt2: {ours:.1f} tokens a second, against {theirs:.1f} in local eager: "
        f"{ours / theirs:.2f}x (at least {TARGET}x: "
        f"{'met' if ours / theirs >= TARGET else 'MISSED'})"
    )


if __name__ == "__main__":
    main()
