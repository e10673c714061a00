"""The time from a paused Llama-3-8B to its first token, and what other work pays for a switch."""

import copy
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import baseline
from sampling import SAMPLES, publish, timed

PROMPTS = 128, 8192


def llama() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=max(PROMPTS),
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompt(tokens: int) -> torch.Tensor:
    return torch.arange(tokens, device="cuda")[None]


def rest(pause: Callable[[], object]) -> None:
    """Pauses, frees the activations too, and lets the driver finish wiping the memory."""
    pause()
    torch.cuda.empty_cache()
    time.sleep(0.2)


def time_first_tokens(
    model: torch.nn.Module, label: str, pause: Callable[[], object], resume: Callable[[], object]
) -> None:
    for tokens in PROMPTS:
        step = partial(model, prompt(tokens), logits_to_keep=1)
        expected = step().logits
        for _ in range(5):
            with timed(f"resident {tokens}"):
                step()
        for _ in range(5):
            rest(pause)
            with timed(f"{label} {tokens}"):
                resume()
                logits = step().logits
            if not torch.equal(logits, expected):
                sys.exit("the logits differ")


def with_baseline() -> None:
    model = llama()
    parts = [model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head]
    layerwise = baseline.Layerwise(parts)
    time_first_tokens(model, "overlapped", layerwise.pause, layerwise.resume)


def with_tms() -> None:
    import tms

    with tms.region("model"):
        model = llama()
    time_first_tokens(model, "in turn", tms.pause, tms.resume)
    for _ in range(5):
        rest(tms.pause)
        with timed("resume"):
            tms.resume()
    handle = tms.overlap(model)
    time_first_tokens(model, "overlapped", tms.pause, lambda: None)
    handle.remove()
    publish()
    time_decode_steps(model)
    time_ticks()


def time_decode_steps(plain: torch.nn.Module) -> None:
    """Two models that share their weights take turns, because the host's speed drifts."""
    import tms

    hooked = copy.copy(plain)
    hooked._forward_pre_hooks = OrderedDict()
    tms.overlap(hooked)
    cache, token = plain(prompt(128), logits_to_keep=1).past_key_values, prompt(1)
    turns = [("decode with overlap", hooked), ("decode", plain)]
    for label, model in (turns + turns[::-1]) * 50:
        with timed(label):
            model(token, past_key_values=cache)
        # Attention kernels are planned anew for each length.
        cache.crop(-1)


def time_ticks() -> None:
    """Another Python thread allocates, frees and asks for a summary in the tag that is switched."""
    import tms

    def switch() -> None:
        for _ in range(3):
            tms.pause("model")
            tms.resume("model")

    switcher, ticks = threading.Thread(target=switch), []
    switcher.start()
    while switcher.is_alive():
        start = time.perf_counter()
        with tms.region("model"):
            torch.empty(1 << 16, device="cuda")
        tms.summary()
        time.sleep(0.001)
        ticks.append(1000 * (time.perf_counter() - start))
    SAMPLES["slowest tick"].append(max(ticks))


@torch.no_grad()
def measure(tool: str) -> None:
    {"tms": with_tms, "baseline": with_baseline}[tool]()
