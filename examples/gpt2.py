"""Greedy text generation with distilgpt2, half of its layers on each of two workers.

    python examples/gpt2.py --prompt "The capital of France is" --tokens 16 [--cluster A,B]
    python examples/gpt2.py --remote                          # workers read the weights themselves
    python examples/gpt2.py --remote model.safetensors --cluster A,B   # under their --data-root

It needs the [examples] extra, and [server] too unless --cluster names running workers. The
weights (350 MB) come from Hugging Face on the first run.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import teletensor as tt

MODEL = "distilbert/distilgpt2"
WEIGHTS = "model.safetensors"


class Layer:
    """One transformer block. Its weights and its key/value cache stay on its device."""

    def __init__(self, weights: dict[str, tt.Tensor], heads: int) -> None:
        self.weights = weights
        self.heads = heads
        self.device = weights["ln_1.weight"].device
        self.cache: tt.Tensor | None = None

    def __call__(self, x: tt.Tensor) -> tt.Tensor:
        with tt.device(self.device):
            x = x + self.attend(normalize(x, self.weights, "ln_1"))
            hidden = self.dense(normalize(x, self.weights, "ln_2"), "mlp.c_fc")
            return x + self.dense(tt.nn.gelu(hidden, approximate=True), "mlp.c_proj")

    def dense(self, x: tt.Tensor, name: str) -> tt.Tensor:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attend(self, x: tt.Tensor) -> tt.Tensor:
        # The axes become: query, key or value; head; position; feature.
        qkv = self.dense(x, "attn.c_attn").reshape(len(x), 3, self.heads, -1).transpose(1, 2, 0, 3)
        self.cache = qkv[1:] if self.cache is None else tt.concat([self.cache, qkv[1:]], axis=2)
        queries, (keys, values) = qkv[0], self.cache
        scores = queries @ keys.mT / math.sqrt(keys.shape[-1])
        if len(x) > 1:  # No position may see a later one.
            seen = keys.shape[1]
            scores = scores + tt.triu(tt.full((len(x), seen), -tt.inf), k=seen - len(x) + 1)
        mixed = tt.nn.softmax(scores) @ values
        return self.dense(mixed.transpose(1, 0, 2).reshape(x.shape), "attn.c_proj")


def normalize(x: tt.Tensor, weights: dict[str, tt.Tensor], name: str) -> tt.Tensor:
    return tt.nn.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


class Model:
    def __init__(
        self, config: dict[str, Any], devices: Sequence[tt.Device], path: str, remote: bool
    ) -> None:
        files = {device: tt.CheckpointReader(path, remote, device=device) for device in devices}

        def load(prefix: str, device: tt.Device, only: tuple[str, ...]) -> dict[str, tt.Tensor]:
            names = {key: key.removeprefix(prefix) for key in files[device].shapes}
            return {
                name: files[device].get_tensor(key)
                for key, name in names.items()
                if name.startswith(only)
            }

        self.weights = load("transformer.", devices[0], ("wte", "wpe", "ln_f"))
        count, parts = config["n_layer"], ("ln_", "attn.c_", "mlp.")
        self.layers = [
            Layer(
                load(f"transformer.h.{index}.", devices[index * len(devices) // count], parts),
                config["n_head"],
            )
            for index in range(count)
        ]

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Makes one round trip for each token."""
        embeddings, positions = self.weights["wte.weight"], self.weights["wpe.weight"]
        tokens, seen = prompt, 0
        for layer in self.layers:
            layer.cache = None
        for _ in range(count):
            x = embeddings[tokens] + positions[seen : seen + len(tokens)]
            seen += len(tokens)
            for layer in self.layers:
                x = layer(x)
            last = normalize(x[-1].to_device(embeddings.device), self.weights, "ln_f")
            tokens = [int((embeddings @ last).argmax())]
            yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--cluster", metavar="A,B", help="running workers; default: start two")
    parser.add_argument(
        "--remote",
        nargs="?",
        const="",
        metavar="PATH",
        help="load the weights on the workers; with --cluster, PATH defaults to model.safetensors",
    )
    arguments = parser.parse_args()

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    tokenizer: Any = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
        tokenizer = tokenizer.compile()
    prompt = tokenizer.encode(arguments.prompt).ids or [config["bos_token_id"]]
    room = config["n_positions"] - len(prompt)
    if not 0 <= arguments.tokens <= room:
        parser.error(f"--tokens must be from 0 to {room}, as the prompt has {len(prompt)}")

    remote, root = arguments.remote is not None, None
    if remote and arguments.cluster:
        path = arguments.remote or WEIGHTS
    else:
        path = os.path.abspath(arguments.remote or hf_hub_download(MODEL, WEIGHTS))
        # In Hugging Face's cache the file is a link, to another folder of the model's.
        root = (
            os.path.commonpath([os.path.dirname(path), os.path.realpath(path)]) if remote else None
        )

    cluster = arguments.cluster
    with tt.connect(cluster) if cluster else tt.local(workers=2, data_root=root) as context:
        by_worker = {device.address_space: device for device in context.devices}  # GPUs are last.
        model = Model(config, list(by_worker.values()), path, remote)
        stats = context.stats()
        print(f"loaded with {stats.bytes_sent + stats.bytes_received:,} bytes through this client")
        for index, layer in enumerate(model.layers):
            print(f"layer {index}: {layer.device}")
        started = time.perf_counter()
        generated = list(model.generate(prompt, arguments.tokens))
        print(f"{len(generated)} tokens in {time.perf_counter() - started:.2f} s: {generated}")
    # The last line is the whole text, so line breaks in it are shown as \n.
    print(tokenizer.decode(prompt + generated, skip_special_tokens=False).replace("\n", "\\n"))


if __name__ == "__main__":
    try:
        main()
    except tt.errors.Error as error:
        sys.exit(f"gpt2.py: {error}")
