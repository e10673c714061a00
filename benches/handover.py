"""The hand-over in RL: copying the weights of a paused trainer into a resident generator."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

import shapes
from sampling import SAMPLES, drop_page_cache, publish, timed
from tools import TOOLS, Backup, Tms, Tool

MODEL = "medium"


class Handover:
    """One tool's generator, which has no backup, and the trainers that fill it."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.generator = tool.load("generator", MODEL)
        self.expected: list[int] = []
        self.failures: list[str] = []

    def train(self, tag: str) -> None:
        """Changes every weight, as a training step does."""
        shapes.fill(self.tool.models[tag])
        self.expected = shapes.checksum(tensor.bfloat16() for tensor in self.tool.models[tag])

    def paused_trainer(
        self, tag: str, backup: Backup, retain: bool = False, dtype: torch.dtype = torch.bfloat16
    ) -> list[torch.Tensor]:
        trainer = self.tool.load(tag, MODEL, backup, retain, dtype)
        self.train(tag)
        self.tool.pause(tag)
        return trainer

    def verify(self, tensors: list[torch.Tensor]) -> None:
        if shapes.checksum(tensors) != self.expected:
            raise ValueError("the copied bytes differ")

    @contextmanager
    def row(self, name: str) -> Iterator[None]:
        """Publishes a row's samples if it succeeds. If it fails, the later rows still run."""
        try:
            yield
            publish()
        except Exception:
            traceback.print_exc()
            SAMPLES.clear()
            self.failures.append(name)

    def time_copy(
        self,
        name: str,
        copy: Callable[[], object],
        target: list[torch.Tensor] | None = None,
        runs: int = 7,
    ) -> None:
        """Times a copy into `target`, which is the generator by default."""
        target = target or self.generator
        with self.row(name):
            for _ in range(runs):
                for tensor in target:
                    tensor.zero_()
                drop_page_cache()
                with timed(name):
                    copy()
                self.verify(target)

    def time_hand_over(self, tag: str, runs: int = 7) -> None:
        self.time_copy(tag, partial(self.tool.hand_over, tag, "generator"), runs=runs)

    def time_job(self, tag: str) -> None:
        """Times the way from a training step to a ready generator, and back to the trainer."""
        with self.row("job"):
            self.tool.swap("generator", tag)
            for _ in range(7):
                self.train(tag)
                with timed("to the generator"):
                    self.tool.swap_and_hand_over(tag, "generator")
                self.verify(self.generator)
                for tensor in self.generator:
                    tensor.zero_()  # Otherwise a trainer that inherits this memory always passes.
                with timed("to the trainer"):
                    self.tool.swap("generator", tag)
                self.verify(self.tool.models[tag])

    def finish(self) -> None:
        if self.failures:
            sys.exit(f"These rows failed: {', '.join(self.failures)}")


def read_each(tool: Tms, sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        tool.tms.read_backup(source, out=target)


def through_the_link(name: str) -> None:
    """Measures every route from a host backup to the GPU, and then the whole job."""
    tool = TOOLS[name]()
    bench = Handover(tool)
    trainer = bench.paused_trainer("retained", "host", retain=True)
    bench.time_hand_over("retained")
    if isinstance(tool, Tms):
        bench.time_copy("loop", lambda: read_each(tool, trainer, bench.generator))
        # The other tools have only one kind of host backup to read from, which is pinned.
        bench.paused_trainer("plain", "host")
        bench.time_hand_over("plain")
    bench.paused_trainer("fp32", "host", retain=True, dtype=torch.float32)
    bench.time_hand_over("fp32")
    bench.time_job("retained")
    bench.finish()


def through_the_host(_: str) -> None:
    """Measures the routes that the host limits: into its memory, and from its disk."""
    tool = Tms()
    bench = Handover(tool)
    trainer = bench.paused_trainer("retained", "host", retain=True)
    with bench.row("new host memory"):
        for _run in range(3):
            with timed("new host memory"):
                copies = [tool.tms.read_backup(tensor) for tensor in trainer]
            bench.verify(copies)
            del copies
    host = shapes.allocate(MODEL, device="cpu")
    bench.time_copy("existing host memory", lambda: read_each(tool, trainer, host), host, runs=3)
    bench.paused_trainer("disk", "disk")
    bench.time_hand_over("disk", runs=3)
    bench.finish()
