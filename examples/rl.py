"""Teach a hub model to use short words, with a trainer and a generator in two processes.

The trainer has fp32 master weights and Adam's state, and the generator has bf16 weights. They are
never resident together. After each step, the generator's weights are checked against the trainer's.
"""

import argparse
import multiprocessing
import time
import zlib
from multiprocessing.connection import Connection

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import tms

PROMPT = "My favourite animal is"
SAMPLES, NEW_TOKENS = 4, 4

logging.disable_progress_bar()


def checksum(model: torch.nn.Module) -> int:
    """Of the weights in bf16."""
    total = 0
    with tms.outside():
        for weight in model.parameters():
            raw = weight.detach().bfloat16().cpu().view(torch.uint8)
            total = zlib.crc32(raw.numpy().data, total)
    return total


def generate(pipe: Connection, name: str) -> None:
    """The generator needs no backup, because it gets new weights each time that it wakes."""
    torch.manual_seed(0)
    model = tms.from_pretrained(AutoModelForCausalLM, name, tag="generator", dtype=torch.bfloat16)
    tms.adopt(model.requires_grad_(False), "generator", backup=None)
    tms.pause()
    pipe.send("ready")
    weights = pipe.recv()
    while prompt := pipe.recv():
        start = time.perf_counter()
        tms.resume()
        tms.copy_state(weights, model)
        seconds = time.perf_counter() - start
        tokens = torch.tensor([prompt] * SAMPLES, device=model.device)
        for _ in range(NEW_TOKENS):
            odds = model(tokens, logits_to_keep=1).logits[:, -1].float().softmax(-1)
            tokens = torch.cat([tokens, odds.multinomial(1)], dim=1)
        answer = tokens.tolist(), checksum(model), seconds
        tms.pause()
        pipe.send(answer)


def train(pipe: Connection, name: str, steps: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT).input_ids
    pipe.recv()
    policy = tms.from_pretrained(AutoModelForCausalLM, name, tag="trainer", dtype=torch.float32)
    # A region would miss the gradients, which autograd allocates on threads of its own.
    tms.capture_all("trainer")
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-5, fused=True)
    pipe.send(tms.share_state(policy))

    def roll_out(step: int) -> list[list[int]]:
        expected = checksum(policy)
        tms.pause()
        pipe.send(prompt)
        rollouts, found, seconds = pipe.recv()
        tms.resume()
        assert found == expected, "the generator's weights are not the trainer's"
        text = tokenizer.decode(rollouts[0])
        print(f"step {step}: weights {found:08x}, hand-over {1000 * seconds:.0f} ms, {text!r}")
        return list(rollouts)

    samples = roll_out(0)
    for step in range(1, steps + 1):
        # This is REINFORCE, with the group's mean as the baseline.
        tokens = torch.tensor(samples, device=policy.device)
        rewards = -tokens.new_tensor([len(tokenizer.decode(own)) for own in samples]).float()
        logits = policy(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
        chosen = logits.log_softmax(-1).gather(-1, tokens[:, -NEW_TOKENS:, None]).sum((1, 2))
        ((rewards.mean() - rewards) * chosen).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        samples = roll_out(step)
    pipe.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    generator = context.Process(target=generate, args=(theirs, options.model), daemon=True)
    generator.start()
    theirs.close()
    train(ours, options.model, options.steps)
    generator.join()


if __name__ == "__main__":
    main()
