"""Serve two hub models from one event loop, in the room of one, and replace a model meanwhile."""

import argparse
import asyncio
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import tms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Version:
    """One loaded model. Each version has a tag of its own."""

    tag: str
    tokenizer: Any
    model: Any
    requests: set[asyncio.Task[str]] = field(default_factory=set)

    def complete(self, prompt: str) -> str:
        inputs = self.tokenizer(prompt, return_tensors="pt").to(DEVICE)
        tokens = self.model.generate(**inputs, max_new_tokens=6, do_sample=False)
        return f"{self.tag}: {self.tokenizer.decode(tokens[0])!r}"


class Server:
    def __init__(self, budget_bytes: float) -> None:
        self.residency = tms.Residency(budget_bytes)
        self._versions: dict[str, Version] = {}
        self._numbers = itertools.count(1)

    async def complete(self, name: str, prompt: str) -> str:
        async def serve(version: Version) -> str:
            async with self.residency.use_async(version.tag, timeout=300):
                return await asyncio.to_thread(version.complete, prompt)

        version = self._versions[name]
        version.requests.add(request := asyncio.create_task(serve(version)))
        request.add_done_callback(version.requests.discard)
        # Cancelling cannot stop a thread, so the lease has to outlast a client that gives up.
        return await asyncio.shield(request)

    async def publish(self, name: str, repository: str) -> None:
        """Loads a model, sends it the new requests for `name`, and removes the one before it."""
        new = await asyncio.to_thread(self._load, f"{name} v{next(self._numbers)}", repository)
        old, self._versions[name] = self._versions.get(name), new
        if old is not None:
            await asyncio.gather(*old.requests, return_exceptions=True)
            del old.model
            await asyncio.to_thread(tms.remove, old.tag)

    def _load(self, tag: str, repository: str) -> Version:
        tokenizer = AutoTokenizer.from_pretrained(repository)
        # The tag counts toward the budget as it grows, and is not evicted while its region is open.
        with tms.region(tag, threads=True):
            self.residency.add(tag)
            model = AutoModelForCausalLM.from_pretrained(repository, device_map=DEVICE)
            # On the CPU, the loader leaves the weights in a mapping of the file.
            tms.adopt(model, tag)
        return Version(tag, tokenizer, model)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--story", default="distilbert/distilgpt2")
    parser.add_argument("--next-story", default="openai-community/gpt2")
    parser.add_argument("--budget", type=float, default=550e6, help="in bytes")
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    server = Server(options.budget)
    await server.publish("chat", options.chat)
    await server.publish("story", options.story)
    replacement = asyncio.create_task(server.publish("story", options.next_story))

    async def client(name: str) -> None:
        is_last = False
        while not is_last:
            is_last = replacement.done()
            print(await server.complete(name, "Once upon a time"))

    await asyncio.gather(replacement, *map(client, ["chat", "story"] * 3))
    print(f"tags {tms.tags()}, {server.residency.stats()['evictions']} evictions")


if __name__ == "__main__":
    asyncio.run(main())
