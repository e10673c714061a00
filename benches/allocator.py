"""Compares tms under capture_all with torch's allocator, with and without expandable segments.

Each run has a process of its own. It needs a GPU with 40 GB, and `pip install peft`.
"""

import argparse
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from report import table

GIB = 1 << 30
CAP = 10.6 * GIB
STEPS, WARM_UP = 30, 2


def empty(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def holes() -> Iterator[float]:
    """Free 16 GiB; allocate 1,024 x 16 MiB; free every other one; allocate 8 x 1 GiB."""
    empty(16 * GIB)
    tensors = [empty(GIB // 64) for _ in range(1024)][::2]
    tensors += [empty(GIB) for _ in range(8)]
    yield 0


def streams() -> Iterator[float]:
    """Four streams in turn each take and free 8 x 1 GiB."""
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        with torch.cuda.stream(stream):
            [empty(GIB).zero_() for _ in range(8)]
    yield 0


def lora(longest_comes_late: bool = False) -> Iterator[float]:
    """An 8-layer Llama-7B-shaped model in bf16, checkpointed, at batch 8 and lengths to 2,048."""
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, use_cache=False))
    torch.set_default_dtype(torch.float32)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=16)).train()
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], 1e-4)
    lengths = [random.randint(256, 2048) for _ in range(STEPS)]
    if longest_comes_late:
        lengths[STEPS // 2] = 2048
    for length in lengths:
        tokens = torch.randint(32000, (8, length), device="cuda")
        loss = tuned(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def experts() -> Iterator[float]:
    """Four layers of 16 experts, whose shares of 65,536 tokens never repeat."""
    up, down = (torch.randn(s, device="cuda").bfloat16() / 64 for s in [(1024, 8192), (8192, 1024)])
    for _ in range(STEPS):
        tokens = x = torch.randn(65536, 1024, dtype=up.dtype, device=up.device, requires_grad=True)
        for _ in range(4):
            cuts = sorted(random.sample(range(1, len(x)), 15))
            x = torch.cat(
                [torch.nn.functional.gelu(part @ up) @ down for part in x.tensor_split(cuts)]
            )
        loss = x.float().square().mean()
        loss.backward()
        del tokens, x
        yield loss.item()


WORKLOADS: dict[str, Callable[[], Iterator[float]]] = {
    "holes": holes,
    "streams": streams,
    "lora": lora,
    "lora-late": lambda: lora(longest_comes_late=True),
    "experts": experts,
}


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    milliseconds: list[float] = field(default_factory=list)
    live: int = 0
    reserved: int = 0
    stitches: str = ""


def measure(workload: str, allocator: str, cap: float | None, traces: Path | None) -> Run | None:
    print(f"{workload}: {allocator}", file=sys.stderr)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if allocator == "expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    random.seed(0)
    torch.manual_seed(0)
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(cap / total if cap else 1.0)
    run = Run()
    with ExitStack() as stack:
        if allocator == "tms":
            import tms

            tms.capture_all()
            if traces and not cap:
                stack.enter_context(tms.trace(traces / f"{workload}.jsonl"))
        start = time.perf_counter()
        try:
            for loss in WORKLOADS[workload]():
                torch.cuda.synchronize()
                run.losses.append(loss)
                run.milliseconds.append(1000 * (time.perf_counter() - start))
                start = time.perf_counter()
        except torch.OutOfMemoryError:
            return None
    run.live, run.reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    if allocator == "tms" and (count := tms.stats()["stitches"]):
        run.stitches = f"{count} of {tms.stats()['stitch_microseconds'] / count / 1000:.1f} ms"
    return run


def in_own_process(*arguments: object) -> Run | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, *arguments).result()  # type: ignore[arg-type]


def cells(run: Run | None, reference: Run) -> list[str]:
    if run is None:
        return ["out of memory", *[""] * 6]
    first, later = run.milliseconds[:WARM_UP], run.milliseconds[WARM_UP:]
    sizes = [f"{run.live / GIB:.2f}", f"{run.reserved / GIB:.2f}", f"{run.live / run.reserved:.1%}"]
    times = [f"{sum(first):,.0f}", f"{mean(later):.1f}" if later else ""]
    losses = "identical" if run.losses == reference.losses else "DIFFERENT"
    return [*sizes, *times, run.stitches, losses if later else ""]


def rows(workloads: list[str], traces: Path | None) -> Iterator[list[str]]:
    for workload in workloads:
        reference = in_own_process(workload, "torch", None, None)
        assert reference, "the card is too small"
        yield [f"{workload}, torch", *cells(reference, reference)]
        runs: list[tuple[str, float | None]] = [("expandable", None), ("tms", None)]
        if workload == "lora":
            runs += [(allocator, CAP) for allocator in ("torch", "expandable", "tms")]
        for allocator, limit in runs:
            label = f"{workload} under {limit / GIB:.2f} GiB" if limit else workload
            run = in_own_process(workload, allocator, limit, traces)
            yield [f"{label}, {allocator}", *cells(run, reference)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--traces", type=Path, help="record tms's runs in this folder (slower)")
    options = parser.parse_args()
    sizes = ["Live, GiB", "Reserved, GiB", "Live / reserved"]
    heading = ["Workload", *sizes, "Start, ms", "Step, ms", "Stitches", "Losses"]
    print(table(heading, rows(options.workloads, options.traces)))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
