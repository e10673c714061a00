"""The example's server under load, with real models."""

import asyncio
import random
import runpy
from contextlib import aclosing

import pytest
import torch

import tms
from machine import HAS_GPU, ROOT, call, require_hub

NAME, BUDGET = "distilbert/distilgpt2", 400e6
PROMPTS = "Once upon a time", "The capital of France"


async def load():
    server, rng = (
        runpy.run_path(f"{ROOT}/examples/asyncio_server.py")["Server"](BUDGET),
        random.Random(1),
    )

    async def ask(name, prompt):
        return "".join([piece async for piece in server.stream(name, prompt, 3)])

    async def hang_up(name):
        async with aclosing(server.stream(name, PROMPTS[0], 1000)) as stream:
            await anext(stream)

    async def client():
        for _ in range(3):
            name, prompt = rng.choice("ab"), rng.choice(PROMPTS)
            impatient = asyncio.create_task(ask(name, prompt))
            asyncio.get_running_loop().call_later(rng.random() / 4, impatient.cancel)
            assert await ask(name, prompt) == expected[prompt]
            await asyncio.wait([impatient])
            assert impatient.cancelled() or impatient.result() == expected[prompt]

    for name in "ab":
        await server.publish(name, NAME)
    expected = {prompt: await ask("a", prompt) for prompt in PROMPTS}
    assert len(set(expected.values())) == 2
    await asyncio.gather(*(client() for _ in range(6)), server.publish("b", NAME))

    # A stream that is closed stops its model, far short of the tokens that it asked for.
    passes = []
    server._versions["a"].model.register_forward_hook(lambda *_: passes.append(None))
    await hang_up("a")
    await ask("b", PROMPTS[0])
    assert 0 < len(passes) < 900

    # Neither an error that a client keeps nor a model that is refused leaves a tag behind.
    with pytest.raises(ValueError, match="max_new_tokens") as _kept:
        await anext(server.stream("b", PROMPTS[0], 0))
    await server.publish("b", NAME)
    with pytest.raises(torch.OutOfMemoryError, match="budget"):
        await type(server)(BUDGET / 4).publish("c", NAME)
    stats = server.residency.stats()
    assert (tms.tags(), stats["leases"], stats["waiting"]) == (["a v1", "b v4"], 0, 0)
    assert stats["evictions"] >= 3
    assert tms.stats()["peak_resident_bytes"] <= BUDGET


def run_load():
    asyncio.run(load())


def test_clients_get_right_answers_while_others_cancel_and_a_model_is_replaced(monkeypatch):
    require_hub(NAME)
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    call(run_load, cuda=HAS_GPU)
