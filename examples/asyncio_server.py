"""Stream text from two hub models in the room of one, and replace a model meanwhile."""

import argparse
import asyncio
import itertools
import threading
import traceback
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.utils import logging

import tms


@dataclass
class Version:
    """One loaded model. Each version has a tag of its own."""

    tag: str
    tokenizer: Any
    model: Any
    requests: set[asyncio.Task[None]] = field(default_factory=set)
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(4))

    def generate(
        self, prompt: str, tokens: int, send: Callable[[str], object], stop: threading.Event
    ) -> None:
        streamer = TextStreamer(self.tokenizer, skip_prompt=True)
        streamer.on_finalized_text = lambda text, stream_end=False: send(text)
        try:
            self.model.generate(
                **self.tokenizer(prompt, return_tensors="pt").to(self.model.device),
                max_new_tokens=tokens,
                do_sample=False,
                streamer=streamer,
                stopping_criteria=[lambda *_: stop.is_set()],
            )
        except Exception as error:
            # A client that kept the error would otherwise keep the model from being removed.
            traceback.clear_frames(error.__traceback__)
            raise


class Server:
    def __init__(self, budget_bytes: float) -> None:
        self.residency = tms.Residency(budget_bytes)
        self._versions: dict[str, Version] = {}
        self._numbers = itertools.count(1)

    async def stream(self, name: str, prompt: str, tokens: int) -> AsyncGenerator[str, None]:
        """Yields text as it is generated. Closing or cancelling the stream stops the model."""
        version, loop = self._versions[name], asyncio.get_running_loop()
        pieces, stop = asyncio.Queue[str | None](), threading.Event()

        def send(text: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, text)

        async def serve() -> None:
            # `generate` has its own lease. With this one, a request waits for room without a
            # thread, and one that is cancelled in the queue wakes nothing.
            async with self.residency.use_async(version.tag, timeout=300):
                await loop.run_in_executor(
                    version.threads, version.generate, prompt, tokens, send, stop
                )

        version.requests.add(request := asyncio.create_task(serve()))
        request.add_done_callback(version.requests.discard)
        request.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            await request
        finally:
            stop.set()
            request.cancel()

    async def publish(self, name: str, repository: str) -> None:
        """Loads a model, sends it the new requests for `name`, and removes the one before it."""
        new = await asyncio.to_thread(self._load, f"{name} v{next(self._numbers)}", repository)
        old, self._versions[name] = self._versions.get(name), new
        if old is not None:
            await asyncio.gather(*old.requests, return_exceptions=True)
            await asyncio.to_thread(old.threads.shutdown)
            del old.model
            await asyncio.to_thread(tms.remove, old.tag)

    def _load(self, tag: str, repository: str) -> Version:
        tokenizer = AutoTokenizer.from_pretrained(repository)
        model = tms.from_pretrained(AutoModelForCausalLM, repository, tag=tag, paused=True)
        try:
            self.residency.add(model)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            del model
            tms.remove(tag)
            raise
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

    async def ask(name: str) -> None:
        pieces = [piece async for piece in server.stream(name, "Once upon a time", 6)]
        print(f"{name}: {''.join(pieces)!r}")

    async def hang_up(name: str) -> None:
        async with aclosing(server.stream(name, "Once upon a time", 1000)) as stream:
            await anext(stream)

    def clients() -> list[asyncio.Task[None]]:
        names = "chat", "story"
        return [asyncio.create_task(act(name)) for act in (ask, hang_up, ask) for name in names]

    await asyncio.gather(*clients(), server.publish("story", options.next_story))
    await asyncio.gather(*clients())
    evictions, peak = server.residency.stats()["evictions"], tms.stats()["peak_resident_bytes"]
    print(f"tags {tms.tags()}, {evictions} evictions, at most {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    asyncio.run(main())
