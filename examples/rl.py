"""Teach a Llama to count, with a trainer and a generator that do not fit in memory together.

On a GPU the generator is a CUDA graph, and the budget is enforced. On the CPU both are smaller.
"""

import argparse
import time
from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LAYERS = 2048 if DEVICE == "cuda" else 256, 2
VOCABULARY, BATCH, LENGTH = 8, 64, 12
WEIGHT_BYTES = LAYERS * 10 * 4 * WIDTH**2
BUDGET = 9 * WEIGHT_BYTES


def new_llama() -> torch.nn.Module:
    config = LlamaConfig(
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=WIDTH // 64,
        vocab_size=VOCABULARY,
        initializer_range=0.2 / WIDTH**0.5,
        use_cache=False,
    )
    with torch.device(DEVICE):
        llama: torch.nn.Module = LlamaForCausalLM(config)
    return llama


def logits(llama: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    # Given a whole mask, the model never waits for the GPU, and so can be captured in a graph.
    length = tokens.shape[1]
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=DEVICE).tril()
    output: torch.Tensor = llama(tokens.to(DEVICE), attention_mask=mask).logits
    return output


@torch.no_grad()
def probe(llama: torch.nn.Module) -> list[float]:
    """The logits for a fixed prompt, by which two copies of the model can be compared."""
    return logits(llama, torch.arange(VOCABULARY)[None]).flatten().tolist()


class Trainer:
    def __init__(self) -> None:
        self.llama = new_llama()
        self.optimizer = torch.optim.Adam(self.llama.parameters(), lr=0.1 / WIDTH, fused=True)

    def learn(self, tokens: torch.Tensor) -> float:
        """One step of REINFORCE. Returns the share of tokens that were one more than the last."""
        before, after = tokens[:, :-1].to(DEVICE), tokens[:, 1:].to(DEVICE)
        rewards = (after == (before + 1) % VOCABULARY).float()
        chosen = logits(self.llama, before).log_softmax(-1).gather(-1, after[..., None])
        self.optimizer.zero_grad(set_to_none=False)
        (chosen.squeeze(-1) * (rewards.mean() - rewards)).mean().backward()
        self.optimizer.step()
        return rewards.mean().item()


class Generator:
    """The generator needs no backup, because it gets new weights each time that it wakes."""

    def __init__(self) -> None:
        with tms.region("generator", backup=None):
            self.llama = new_llama().requires_grad_(False)
            self.tokens = torch.zeros(BATCH, LENGTH, dtype=torch.int64, device=DEVICE)
            # As an inference engine does, it sets all the memory that it can aside for a cache.
            self.cache = torch.empty(6 * WEIGHT_BYTES, dtype=torch.uint8, device=DEVICE)
        self.run: Callable[[], None] = self._sample
        if DEVICE == "cuda":
            self._sample()
            graph = torch.cuda.CUDAGraph()
            with tms.graph(graph, tag="generator"):
                self._sample()
            self.run = graph.replay

    def _sample(self) -> None:
        self.tokens[:, 0].random_(VOCABULARY)
        for step in range(1, LENGTH):
            odds = logits(self.llama, self.tokens[:, :step])[:, -1].softmax(-1)
            self.tokens[:, step] = (odds / torch.empty_like(odds).exponential_()).argmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    if DEVICE == "cuda":
        torch.cuda.set_per_process_memory_fraction(BUDGET / torch.cuda.mem_get_info()[1])

    generator = Generator()
    tms.pause("generator")
    # A region would miss the gradients, which autograd allocates on threads of its own.
    tms.capture_all("trainer")
    trainer = Trainer()
    for number in range(1, rounds + 1):
        expected = probe(trainer.llama)
        start = time.perf_counter()
        tms.swap(pause="trainer", resume="generator")
        tms.copy_state(trainer.llama, generator.llama)
        hand_over = 1000 * (time.perf_counter() - start)
        with tms.outside():
            assert probe(generator.llama) == expected, "the logits are not bit-identical"
            generator.run()
            tokens = generator.tokens.to("cpu", copy=True)
        tms.swap(pause="generator", resume="trainer")
        print(f"round {number:2}: reward {trainer.learn(tokens):.2f}, hand-over {hand_over:.0f} ms")

    sizes = [tms.stats(tag)["live_bytes"] >> 20 for tag in ("trainer", "generator")]
    print(f"trainer {sizes[0]} MiB, generator {sizes[1]} MiB, budget {BUDGET >> 20} MiB")


if __name__ == "__main__":
    main()
