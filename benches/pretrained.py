"""Times a Llama-3-8B from the page cache to its first token, in a new process for each run."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

import first_token
from loading import set_page_cache

T = TypeVar("T")


def write(folder: str) -> str:
    import tms

    tms.save(first_token.llama(), folder)
    return torch.cuda.get_device_name()


@torch.no_grad()
def run(tool: str, folder: str) -> tuple[float, float, list[float]]:
    """The milliseconds to the model and to its first token, and the logits."""
    # Importing the architecture takes seconds, which are not to be timed.
    from transformers import AutoModelForCausalLM, LlamaForCausalLM, logging

    import tms

    logging.disable_progress_bar()
    prompt = first_token.prompt(128)
    torch.cuda.synchronize()
    start = time.perf_counter()
    model: Any
    if tool == "transformers":
        model = AutoModelForCausalLM.from_pretrained(folder, device_map="cuda")
    else:
        model = tms.from_pretrained(AutoModelForCausalLM, folder, paused=tool == "tms, overlapped")
    loaded = time.perf_counter()
    if tool == "tms, overlapped":
        tms.resume_async()
    logits = model(prompt, logits_to_keep=1).logits.flatten().cpu()
    end = time.perf_counter()
    assert isinstance(model, LlamaForCausalLM)
    return 1000 * (loaded - start), 1000 * (end - start), logits.tolist()


def in_a_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", default="/var/tmp")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    os.environ["USE_HUB_KERNELS"] = "0"  # Transformers would download kernels for the GPU.
    with tempfile.TemporaryDirectory(dir=options.disk) as folder:
        print(f"{in_a_process(write, folder)}, torch {torch.__version__}, ms\n")
        print("| Tool | The call | To the first token | Each run |\n| --- | ---: | ---: | --- |")
        # The kernel marks a page as active in its first two reads, which would slow the first tool.
        for _ in range(2):
            set_page_cache(Path(folder), is_warm=True)
        expected = None
        for tool in "transformers", "tms", "tms, overlapped":
            runs = [in_a_process(run, tool, folder) for _ in range(options.runs)]
            calls, totals, logits = zip(*runs, strict=True)
            expected = expected or logits[0]
            assert all(found == expected for found in logits)
            each = ", ".join(f"{total:,.0f}" for total in totals)
            print(f"| {tool} | {median(calls):,.0f} | {median(totals):,.0f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
