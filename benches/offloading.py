"""Llama-3-8B in less memory than its weights take: whole passes, and decode steps."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

import baseline
from first_token import llama, prompt
from sampling import SAMPLES, publish, timed

PASSES = {128: 9, 8192: 3}
"""How many passes are timed. Short ones vary with the host's speed."""

BUDGETS = 4.0, 7.0, 10.0, 12.0, 13.5
"""In GB."""


def with_tms(model: Any) -> Iterator[float]:
    import tms

    handle = tms.offload(model, BUDGETS[0] * 1e9)
    for budget in BUDGETS:
        handle.resize(budget * 1e9)
        yield budget
        SAMPLES[f"bytes streamed at {budget}"].append(handle.stats()["streamed_bytes"])


def with_baseline(model: Any) -> Iterator[float]:
    layers = baseline.Streamed(list(model.model.layers))
    others = sum(weight.nbytes for weight in model.parameters()) - layers.nbytes
    for budget in BUDGETS:
        layers.fit(int(budget * 1e9) - others)
        yield budget


def with_accelerate(model: Any) -> Iterator[float]:
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.hooks import remove_hook_from_module

    for budget in 4.0, 10.0, 13.5:
        model.cpu()
        room = {0: int(budget * 1e9), "cpu": 1 << 40}
        places = infer_auto_device_map(model, room, model._no_split_modules)
        dispatch_model(model, places)
        yield budget
        remove_hook_from_module(model, recurse=True)


def time_passes(
    model: Any, label: object, passes: dict[int, int], expected: dict[int, torch.Tensor]
) -> None:
    for tokens, count in passes.items():
        # The first two passes teach an offload the order of use.
        for turn in range(2 + count):
            with timed(f"{tokens} tokens at {label}" if turn >= 2 else "warm-up"):
                logits = model(prompt(tokens), logits_to_keep=1, use_cache=False).logits
        if not torch.equal(logits, expected.setdefault(tokens, logits)):
            sys.exit("the logits differ")


def time_decoding(model: Any, label: object, *, with_graph: bool) -> None:
    from transformers import StaticCache

    cache, token = StaticCache(model.config, max_cache_len=256), prompt(1)
    model(prompt(128), past_key_values=cache, logits_to_keep=1)
    for _ in range(5):
        with timed(f"decode at {label}"):
            model(token, past_key_values=cache)
    if with_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            model(token, past_key_values=cache)
        for _ in range(5):
            with timed(f"graph at {label}"):
                graph.replay()


@torch.no_grad()
def measure(tool: str) -> None:
    model, expected = llama(), dict[int, torch.Tensor]()
    # Each of accelerate's passes takes seconds, whatever its length.
    passes = {128: 2} if tool == "accelerate" else PASSES
    time_passes(model, "resident", passes, expected)
    time_decoding(model, "resident", with_graph=True)
    budgets = {"tms": with_tms, "baseline": with_baseline, "accelerate": with_accelerate}[tool]
    for budget in budgets(model):
        SAMPLES[f"bytes held at {budget}"].append(torch.cuda.memory_allocated())
        time_passes(model, budget, passes, expected)
        if tool != "accelerate":
            time_decoding(model, budget, with_graph=tool == "tms")
        publish()
