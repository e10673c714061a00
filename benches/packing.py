"""How far a real model's weights pack. It needs no GPU: the CPU's codec gives the same bytes."""

import argparse
import math
from collections.abc import Iterator
from functools import partial

import torch
import transformers
from transformers.pytorch_utils import Conv1D

import tms
from quantizers import QUANTIZERS


def entropy(tensor: torch.Tensor) -> float:
    """The least that a code of single bytes could take, in bytes."""
    counts = torch.bincount(tensor.view(torch.uint8).flatten()).double()
    return float(-torch.xlogy(counts, counts / tensor.nbytes).sum()) / math.log(256)


def measure(tag: str, tensors: list[torch.Tensor]) -> None:
    least = sum(map(entropy, tensors)) / sum(tensor.nbytes for tensor in tensors)
    tms.adopt(tensors, tag, backup="host")
    report = tms.pause(tag)
    print(f"{tag}: {report.bytes_copied / report.bytes:.3f}, entropy by byte {least:.3f}")


def matrices(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The weights that a quantizer takes, with a row for each output channel."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            weight = module.weight.detach()
            yield weight.T.contiguous() if isinstance(module, Conv1D) else weight


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
    parser.add_argument("models", nargs="*", default=default)
    tms.configure(packing="on")
    for name in parser.parse_args().models:
        load = partial(transformers.AutoModelForCausalLM.from_pretrained, name)
        for dtype in torch.bfloat16, torch.float16, torch.float32:
            measure(f"{name}, {dtype}", list(load(dtype=dtype).parameters()))
        weights = list(matrices(load(dtype=torch.float32)))
        for kind, quantize in QUANTIZERS.items():
            measure(f"{name}, {kind}", list(map(quantize, weights)))


if __name__ == "__main__":
    main()
