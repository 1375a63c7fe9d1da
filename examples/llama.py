"""Greedy chat with SmolLM2-135M-Instruct, a small Llama, in float32.

    python examples/llama.py --prompt "What is a tensor?" --tokens 32 [--cluster HOST:PORT]
    python examples/llama.py --traced        # one call for each token, from one trace
    python examples/llama.py --shard         # with the weights spread over two workers

It needs the [examples] extra, and [server] too unless --cluster names a running worker. The
weights (270 MB) come from Hugging Face on the first run.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import teletensor as tt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)

Weights = dict[str, tt.Tensor]


def normalize(x: tt.Tensor, scale: tt.Tensor, epsilon: float) -> tt.Tensor:
    return x / tt.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * scale


def rotate(x: tt.Tensor, cos: tt.Tensor, sin: tt.Tensor) -> tt.Tensor:
    """Turns each feature and its partner in the other half by an angle that tells the position."""
    half = x.shape[-1] // 2
    return x * cos + tt.concat([-x[..., half:], x[..., :half]], axis=-1) * sin


class Layer:
    """One transformer block, with its cache of keys and values."""

    def __init__(self, weights: Weights, config: dict[str, Any], cache: list[tt.Tensor]) -> None:
        self.weights = weights
        self.epsilon = config["rms_norm_eps"]
        self.keys, self.values = cache  # Their axes are: head, position, feature.

    def __call__(
        self, x: tt.Tensor, start: Any, cos: tt.Tensor, sin: tt.Tensor, mask: tt.Tensor | None
    ) -> tt.Tensor:
        x = x + self.attend(self.normalize(x, "input_layernorm"), start, cos, sin, mask)
        hidden = self.normalize(x, "post_attention_layernorm")
        gate = self.dense(hidden, "mlp.gate_proj")
        hidden = gate * tt.nn.sigmoid(gate) * self.dense(hidden, "mlp.up_proj")
        return x + self.dense(hidden, "mlp.down_proj")

    def dense(self, x: tt.Tensor, name: str) -> tt.Tensor:
        return x @ self.weights[name].T

    def normalize(self, x: tt.Tensor, name: str) -> tt.Tensor:
        return normalize(x, self.weights[name], self.epsilon)

    def attend(
        self, x: tt.Tensor, start: Any, cos: tt.Tensor, sin: tt.Tensor, mask: tt.Tensor | None
    ) -> tt.Tensor:
        count, (shared_heads, _, width) = len(x), self.keys.shape
        q, k, v = (
            self.dense(x, f"self_attn.{name}_proj").reshape(count, -1, width).swapaxes(0, 1)
            for name in "qkv"
        )
        self.keys[:, start : start + count] = rotate(k, cos, sin)
        self.values[:, start : start + count] = v
        seen = start + count if mask is None else mask.shape[1]
        # Several heads of queries share each head of keys, so they become rows of one matrix.
        q = rotate(q, cos, sin).reshape(shared_heads, -1, width)
        scores = q @ self.keys[:, :seen].mT / math.sqrt(width)
        mixed = tt.nn.softmax(scores if mask is None else scores + mask) @ self.values[:, :seen]
        mixed = mixed.reshape(-1, count, width).swapaxes(0, 1).reshape(x.shape)
        return self.dense(mixed, "self_attn.o_proj")


class Model:
    def __init__(self, config: dict[str, Any], weights: Weights, length: int, traced: bool) -> None:
        """`length` is the most tokens that it can hold, with the prompt's."""
        self.config, self.weights, self.length, self.traced = config, weights, length, traced
        width = config["hidden_size"] // config["num_attention_heads"]
        speeds = config["rope_theta"] ** (-tt.arange(0, width, 2, dtype=tt.float32) / width)
        angles = tt.outer(tt.arange(length, dtype=tt.float32), tt.hstack([speeds, speeds]))
        self.cos, self.sin = tt.cos(angles), tt.sin(angles)

        def cache() -> tt.Tensor:
            zeros = tt.zeros((config["num_key_value_heads"], length, width), tt.float32)
            return tt.Variable(zeros) if traced else zeros  # A trace can write only to variables.

        self.layers = [
            Layer(under(f"layers.{index}.", weights), config, [cache(), cache()])
            for index in range(config["num_hidden_layers"])
        ]
        self.step: Any = tt.function(self.predict) if traced else self.predict

    def predict(self, tokens: tt.Tensor, start: Any) -> tt.Tensor:
        """The token that follows `tokens`, the first of which is at position `start`."""
        count, embeddings = len(tokens), self.weights["embed_tokens"]
        cos, sin = self.cos[start : start + count], self.sin[start : start + count]
        x, mask = embeddings[tokens], self.mask(start, count)
        for layer in self.layers:
            x = layer(x, start, cos, sin, mask)
        last = normalize(x[-1:], self.weights["norm"], self.config["rms_norm_eps"])
        return (last @ embeddings.T).argmax(axis=-1)

    def mask(self, start: Any, count: int) -> tt.Tensor | None:
        """What to add to the scores, so that no position sees a later one."""
        if isinstance(start, tt.Tensor):
            seen = self.length  # With all of the cache, the shapes are the same at every position.
        elif count > 1:
            seen = start + count
        else:
            return None
        sharing = self.config["num_attention_heads"] // self.config["num_key_value_heads"]
        is_later = tt.less.outer(tt.tile(start + tt.arange(count), (sharing,)), tt.arange(seen))
        return tt.where(is_later, -tt.inf, 0.0).astype(tt.float32)

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Makes one round trip for each token."""
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            if position < len(prompt):
                token = self.predict(tt.asarray(prompt), 0)
            else:  # A Python number would be part of the trace, and each would need a new one.
                token = self.step(token, tt.asarray(position) if self.traced else position)
            yield int(token[0])


def under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def load_config() -> Any:
    return json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())


def load_tokenizer() -> Any:
    tokenizer: Any = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0.


def layout_of(mesh: tt.Mesh, name: str) -> tt.Layout | None:
    """Splits the embeddings and the feed-forward layers, which are four fifths of the weights.

    Each worker makes its own hidden features and takes those back down, so a block needs only one
    sum between workers. Attention is many small ops and few weights, and stays on the first.
    """
    if "down_proj" in name:
        return mesh.layout(None, "x")
    return mesh.layout("x") if "mlp" in name or "embed_tokens" in name else None


def load_weights(mesh: tt.Mesh | None = None) -> Weights:
    """The file has bfloat16, which the workers widen."""
    file = tt.CheckpointReader(
        hf_hub_download(MODEL, "model.safetensors"),
        device=None if mesh is None else lambda name, _: layout_of(mesh, name),
    )
    return {
        name.removeprefix("model.").removesuffix(".weight"): file.get_tensor(name).astype(
            tt.float32
        )
        for name in file.shapes
    }


def start(shard: bool) -> tt.Context:
    """Starts one worker, or two that have half of the cores each."""
    return tt.local(2, threads=max((os.cpu_count() or 2) // 2, 1)) if shard else tt.local()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--prompt", default="What is a tensor?")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--traced", action="store_true", help="trace the step, once")
    parser.add_argument(
        "--cluster", metavar="HOST:PORT,...", help="running workers; default: start one, or two"
    )
    parser.add_argument("--shard", action="store_true", help="spread the model over the workers")
    arguments = parser.parse_args()

    config, tokenizer = load_config(), load_tokenizer()
    prompt = tokenizer.encode(CHAT.format(arguments.prompt)).ids
    room = config["max_position_embeddings"] - len(prompt)
    if not 0 <= arguments.tokens <= room:
        parser.error(f"--tokens must be from 0 to {room}, as the prompt has {len(prompt)}")

    with tt.connect(arguments.cluster) if arguments.cluster else start(arguments.shard) as context:
        mesh = tt.Mesh(context.devices) if arguments.shard else None
        model = Model(config, load_weights(mesh), len(prompt) + arguments.tokens, arguments.traced)
        context.sync()
        started, generated = time.perf_counter(), []
        for token in model.generate(prompt, arguments.tokens):
            generated.append(token)
            if token == config["eos_token_id"]:
                break
        print(f"{len(generated)} tokens in {time.perf_counter() - started:.2f} s: {generated}")
    print(tokenizer.decode(generated))


if __name__ == "__main__":
    try:
        main()
    except tt.errors.Error as error:
        sys.exit(f"llama.py: {error}")
