import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from examples.llama import Model, layout_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama.py"
CONFIG = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "vocab_size": 99,
}
PROMPT = [5, 17, 3, 88, 41]
# What `transformers` generates greedily, with `small_weights` and with the real model.
SMALL_TOKENS = [54, 19, 70, 52, 71, 72, 85, 54, 6, 80, 63, 71, 56, 3, 98, 11]
REAL_TOKENS = [49, 13104, 314, 253, 4959, 1909, 281, 6530, 28, 2755, 281, 260, 7815, 282, 7974]


def small_weights():
    shapes = {"embed_tokens": (99, 48), "norm": (48,)}
    for index in range(2):
        layer = {"input_layernorm": (48,), "post_attention_layernorm": (48,)}
        layer |= {f"self_attn.{name}_proj": (48 if name in "qo" else 16, 48) for name in "qkvo"}
        layer |= {"mlp.gate_proj": (40, 48), "mlp.up_proj": (40, 48), "mlp.down_proj": (48, 40)}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    rng = np.random.RandomState(0)  # Unlike a Generator's, its numbers never change.
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.mark.filterwarnings("error:.* gathers a")
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_a_small_model_continues_as_transformers_does(ctx, monkeypatch, traced, shard):
    calls, predict = [], Model.predict
    monkeypatch.setattr(Model, "predict", lambda *args: calls.append(1) or predict(*args))
    weights = {
        name: tt.asarray(each, device=layout_of(tt.Mesh(ctx.devices), name) if shard else None)
        for name, each in small_weights().items()
    }
    count = len(SMALL_TOKENS)
    model = Model(CONFIG, weights, len(PROMPT) + count, traced)
    for _ in range(2):  # What the first run leaves in the cache must not matter.
        assert list(model.generate(PROMPT, count)) == SMALL_TOKENS
    assert len(calls) == (3 if traced else 2 * count)  # Two prompts and one trace.


@pytest.mark.slow
@pytest.mark.timeout(900)  # The first run downloads the weights.
@pytest.mark.parametrize("flags", [[], ["--traced"], ["--shard"]])
def test_the_real_model_continues_as_transformers_does(flags):
    flags = [*flags, "--prompt", "What is a tensor?", "--tokens", str(len(REAL_TOKENS))]
    result = subprocess.run([sys.executable, EXAMPLE, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert str(REAL_TOKENS) in result.stdout
    assert result.stdout.splitlines()[-1].startswith("A tensor is a fundamental concept")
