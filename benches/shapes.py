"""The benchmark's models: the shapes of real ones, in bf16, drawn from N(0, 0.02)."""

import math
from collections.abc import Iterable

import torch

Shape = tuple[int, ...]


def _llama(
    layers: int, width: int, kv: int, hidden: int, embeddings: int, tokens: int = 128256
) -> list[Shape]:
    attention: list[Shape] = [(width, width), (kv, width), (kv, width), (width, width)]
    layer = [*attention, *[(hidden, width)] * 3, (width,), (width,)]
    return [*layer * layers, *[(tokens, width)] * embeddings, (width,)]


SHAPES: dict[str, list[Shape]] = {
    "dense": _llama(32, 4096, 1024, 14336, embeddings=2),  # Llama-3-8B
    "half": _llama(16, 4096, 1024, 14336, embeddings=1),  # Half of Llama-3-8B
    "medium": _llama(16, 3072, 1024, 8192, embeddings=1),  # Llama-3.2-3B, with 16 of 28 layers
    "small": _llama(16, 2048, 512, 8192, embeddings=1),  # Llama-3.2-1B
    "tiny": _llama(2, 512, 128, 1024, embeddings=1, tokens=512),
    "moe": [(768, 2048)] * 4608,
}


def nbytes(model: str) -> int:
    return 2 * sum(map(math.prod, SHAPES[model]))


def allocate(
    model: str, dtype: torch.dtype = torch.bfloat16, device: str = "cuda"
) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device) for shape in SHAPES[model]]


def fill(tensors: list[torch.Tensor], noise: bool = False) -> None:
    for tensor in tensors:
        if noise:
            tensor.view(torch.int64).random_(-(2**63), None)
        else:
            tensor.normal_(0, 0.02)


def checksum(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Depends on every byte, and on where in its tensor each KiB lies."""

    def of(tensor: torch.Tensor) -> torch.Tensor:
        blocks = tensor.view(torch.int64).view(-1, 128).sum(1)
        return (blocks * torch.arange(1, 2 * len(blocks), 2, device=tensor.device)).sum()

    return torch.stack([of(tensor) for tensor in tensors]).tolist()
