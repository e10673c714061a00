"""A mixture of experts in a third of its size: decode steps, and a long prompt.

It needs a GPU with 48 GB. A router with random weights keeps choosing the same few experts, so each
token's experts are drawn uniformly instead. With `--routes`, a model of Granite's sizes follows the
choices that `routes.py` has recorded from the real Granite.

The tools take turns at each step, because the host's speed drifts by more than they differ.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, StaticCache

import tms
from sampling import SAMPLES, timed

SPARSE = {
    "num_hidden_layers": 12,
    "hidden_size": 2048,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
GRANITE = {
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "num_experts": 32,
    "moe_intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "vocab_size": 49155,
    "tie_word_embeddings": True,
}
STEPS, WARM_UP, PROMPT = 128, 16, 4096

Run = Callable[[Any, str], Iterator[torch.Tensor]]
"""Yields a model's logits at each step, and takes its samples under the given name."""


def copy_chosen_experts(layers: list[Any]) -> None:
    """The baseline: the layers share one buffer, and each copies its chosen experts there."""
    buffers = [weight.data for weight in layers[0].parameters()]
    pinned: dict[Any, list[torch.Tensor]] = {}

    def load(layer: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        for expert in set(arguments[1].flatten().tolist()):
            for buffer, source in zip(buffers, pinned[layer], strict=True):
                buffer[expert].copy_(source[expert], non_blocking=True)

    for layer in layers:
        pinned[layer] = [
            torch.empty_like(weight, device="cpu", pin_memory=True).copy_(weight)
            for weight in layer.parameters()
        ]
        for weight, buffer in zip(layer.parameters(), buffers, strict=True):
            weight.data = buffer
        layer.register_forward_pre_hook(load)


class Job:
    """The same tokens for each way of running the model, which must give the same logits."""

    def __init__(self, config: Any, routes: torch.Tensor) -> None:
        """`routes` has the chosen experts by token and layer."""
        self.tokens = torch.randint(config.vocab_size, (1, len(routes)), device="cuda")
        self.routes = self.choices = routes.transpose(0, 1).contiguous().cuda()

    def follow_routes(self, layers: list[Any]) -> None:
        def choose(index: int, _: Any, arguments: tuple[torch.Tensor, ...]) -> Any:
            return arguments[0], self.choices[index], arguments[2]

        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(choose, index), prepend=True)

    def prefill(self, model: Any, name: str) -> Iterator[torch.Tensor]:
        model.set_experts_implementation("grouped_mm")
        self.choices = self.routes
        for turn in range(7):
            with timed(name if turn >= 2 else "warm-up"):
                logits = model(self.tokens, logits_to_keep=1, use_cache=False).logits
            yield logits

    def decode(self, model: Any, name: str, *, in_graph: bool = False) -> Iterator[torch.Tensor]:
        model.set_experts_implementation("batched_mm")
        steps = STEPS if self.tokens.numel() == PROMPT else self.tokens.numel()
        cache, graph = StaticCache(model.config, max_cache_len=steps), torch.cuda.CUDAGraph()
        token, choices = self.tokens[:, :1].clone(), self.routes[:, :1].clone()
        for step in range(steps):
            token.copy_(self.tokens[:, step : step + 1])
            self.choices = choices.copy_(self.routes[:, step : step + 1])
            if in_graph and step == WARM_UP // 2:
                with torch.cuda.graph(graph):
                    logits = model(token, past_key_values=cache).logits
            with timed(name if step >= WARM_UP else "warm-up"):
                if in_graph and step >= WARM_UP // 2:
                    graph.replay()
                else:
                    logits = model(token, past_key_values=cache).logits
            yield logits


def take_turns(name: str, run: Run, models: dict[str, Any]) -> None:
    runs = {tool: run(model, f"{name}: {tool}") for tool, model in models.items()}

    def step(tool: str) -> torch.Tensor | None:
        # An offload observes every op in the process, and the other tools must not pay for that.
        torch._C._autograd._enable_record_function(tool == "tms")
        return next(runs[tool], None)

    for first, *others in zip(*(iter(partial(step, tool), None) for tool in runs), strict=True):
        if not all(torch.equal(first, logits) for logits in others):
            sys.exit(f"the logits of the {name} differ")


def experts_of(model: Any) -> list[Any]:
    return [layer.mlp.experts for layer in model.model.layers]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", type=Path)
    path = parser.parse_args().routes
    config = Qwen3MoeConfig(num_experts_per_tok=8, **GRANITE if path else SPARSE)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    uniform = torch.rand(PROMPT, config.num_hidden_layers, config.num_experts).topk(8).indices
    job = Job(config, torch.load(path) if path else uniform)
    models = {"resident": model, "baseline": copy.deepcopy(model)}
    copy_chosen_experts(experts_of(models["baseline"])[config.num_hidden_layers // 4 :])
    models["tms"] = copy.deepcopy(model)
    handle = tms.offload(models["tms"], sum(weight.nbytes for weight in model.parameters()) // 3)
    for each in models.values():
        job.follow_routes(experts_of(each))
    take_turns("prefill", job.prefill, models)
    take_turns("decode", job.decode, models)
    del models["baseline"]
    take_turns("graph", partial(job.decode, in_graph=True), models)

    stats = handle.stats()
    hits = stats["row_hits"] / (stats["row_hits"] + stats["row_misses"])
    print(f"{torch.cuda.get_device_name()}: {hits:.0%} hits in {stats['cache_bytes'] / 1e9:.2f} GB")
    del SAMPLES["warm-up"]
    for name, samples in sorted(SAMPLES.items()):
        print(f"{name}: {median(samples):.1f} ms, {1000 / median(samples):.1f} a second")


if __name__ == "__main__":
    main()
