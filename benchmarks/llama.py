"""A token of `examples/llama.py`, op by op, traced and sharded, beside `transformers` on PyTorch.

    python -m benchmarks.llama [--rounds 3] [--peers-python PATH]

All compute in float32, and must give the same tokens. A round's time is the mean over its tokens
but for the first, which reads the prompt. An untimed round comes before the others.
"""

import contextlib
import functools
import inspect
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import contestants

TOKENS, QUESTION = 32, "What is a tensor?"
PEER, EAGER, TRACED = "`transformers` on PyTorch", "Teletensor, op by op", "Teletensor, traced"
SHARDED = "op by op, on two workers"  # Its ratio is to one worker's time.

# From a request, the tokens one by one.
Generate = Callable[[dict[str, Any]], Iterator[int]]


@contextlib.contextmanager
def _ours(name: str) -> Iterator[Generate]:
    import teletensor as tt
    from examples import llama

    with llama.start(shard=name == SHARDED) as context:
        weights = llama.load_weights(tt.Mesh(context.devices) if name == SHARDED else None)
        length = len(_request()["prompt"]) + TOKENS
        model = llama.Model(llama.load_config(), weights, length, name == TRACED)
        yield lambda request: model.generate(request["prompt"], TOKENS)


@contextlib.contextmanager
def _theirs() -> Iterator[Generate]:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    load = functools.cache(
        functools.partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    )

    def generate(request: dict[str, Any]) -> Iterator[int]:
        """Calls the model directly, which spares it the work that `model.generate` adds."""
        model, tokens = load(request["model"]), request["prompt"]
        is_renamed = "cache" in inspect.signature(model.forward).parameters  # In later releases.
        cache = {"cache" if is_renamed else "past_key_values": DynamicCache()}
        for _ in range(TOKENS):
            output = model(torch.tensor([tokens]), use_cache=True, **cache)
            tokens = [int(output.logits[0, -1].argmax())]
            yield tokens[0]

    with torch.inference_mode():
        yield generate


def _request() -> dict[str, Any]:
    """The peer's interpreter cannot import the example, so it is told these."""
    from examples import llama

    prompt = llama.load_tokenizer().encode(llama.CHAT.format(QUESTION)).ids
    return {"model": llama.MODEL, "prompt": list(prompt)}


def _serve(name: str) -> None:
    with _theirs() if name == PEER else _ours(name) as generate:

        def answer(request: dict[str, Any]) -> dict[str, Any]:
            stream = generate(request)
            first, started = next(stream), time.perf_counter()
            rest = list(stream)
            return {
                "seconds": (time.perf_counter() - started) / len(rest),
                "tokens": [first, *rest],
            }

        contestants.serve(answer)


def main() -> None:
    arguments = contestants.make_parser(__doc__, rounds=3).parse_args()
    if arguments.serve:
        _serve(arguments.serve)
        return
    entrants, request = dict.fromkeys([EAGER, TRACED, SHARDED], sys.executable), _request()
    if contestants.is_installed(arguments.peers_python, "transformers", "torch"):
        entrants = {PEER: arguments.peers_python} | entrants
    times: dict[str, list[float]] = {name: [] for name in entrants}
    with contextlib.ExitStack() as stack:
        askers = {
            name: stack.enter_context(contestants.started("benchmarks.llama", name, python))
            for name, python in entrants.items()
        }
        for _ in range(arguments.rounds + 1):
            answers = {name: ask(request) for name, ask in askers.items()}
            if len({tuple(each["tokens"]) for each in answers.values()}) > 1:
                sys.exit(f"the contestants gave different tokens: {answers}")
            for name, each in answers.items():
                times[name].append(each["seconds"])
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    baselines = {EAGER: PEER, TRACED: PEER, SHARDED: EAGER}
    cells = [
        contestants.time_cell(seconds, medians.get(baselines.get(name, "")))
        for name, seconds in medians.items()
    ]
    contestants.print_table(["", *medians], [[f"a token of {request['model']}", *cells]])


if __name__ == "__main__":
    main()
