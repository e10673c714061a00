"""Generate with a real model, pause it, show what the system got back, resume, generate again."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import tms


def used_mib(device: str) -> float:
    """According to the driver or the kernel."""
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**20
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    model = tms.from_pretrained(transformers.AutoModelForCausalLM, name, tag="weights")
    device = model.device.type

    def generate() -> str:
        prompt = tokenizer("The three primary colours are", return_tensors="pt").to(device)
        tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
        return str(tokenizer.decode(tokens[0]))

    print(f"{name} on {device}")
    print(f"before:  {(before := generate())!r}")
    resident = used_mib(device)
    report = tms.pause("weights")
    print(f"paused   {report.bytes / 2**20:.0f} MiB in {1000 * report.seconds:.0f} ms;", end=" ")
    print(f"memory in use went from {resident:.0f} to {used_mib(device):.0f} MiB")
    try:
        generate()
    except RuntimeError as error:
        print(f"touched: {error}")
    print(f"resumed  in {1000 * tms.resume('weights').seconds:.0f} ms")
    print(f"after:   {(after := generate())!r}")
    if after != before:
        sys.exit("The two texts differ.")


if __name__ == "__main__":
    main()
