"""The trainer and the generator of the RL benchmark, and the pipe to a generator in a process."""

import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import shapes
from tools import TOOLS, Tms, Tool

PROMPT, HEAD = 128, 64
BUCKET = 128 << 20
"""In elements, so 256 MiB."""


def synchronize() -> None:
    if Tool.device_type == "cuda":
        torch.cuda.synchronize()


def pieces(tensors: Iterable[torch.Tensor]) -> list[list[tuple[slice, torch.Tensor]]]:
    """Cuts tensors into buckets. Each piece comes with its place in its bucket."""
    buckets: list[list[tuple[slice, torch.Tensor]]] = []
    end = BUCKET
    for piece in (piece for tensor in tensors for piece in tensor.view(-1).split(BUCKET)):
        if end + len(piece) > BUCKET:
            buckets.append([])
            end = 0
        buckets[-1].append((slice(end, end := end + len(piece)), piece))
    return buckets


class Trainer:
    """It has bf16 weights, or else fp32 master weights and Adam's two moments."""

    def __init__(self, tool: Tool, model: str, has_adam: bool) -> None:
        self.tags = ["weights", "mean", "variance"] if has_adam else ["weights"]
        dtype = torch.float32 if has_adam else torch.bfloat16
        self.state = [tool.load(tag, model, "host", True, dtype) for tag in self.tags]
        self.weights, *moments = self.state
        shapes.fill(self.weights)
        for tensor in (tensor for moment in moments for tensor in moment):
            tensor.zero_()

    def step(self) -> None:
        """Changes every tensor, by a random gradient."""
        for weight, *moments in zip(*self.state, strict=True):
            update = torch.randn_like(weight)
            if moments:
                mean, variance = moments
                mean.lerp_(update, 0.1)
                variance.lerp_(update.square_(), 0.001)
                update = mean / (variance.sqrt() + 1e-8)
            weight.sub_(update, alpha=2e-4)

    def checksum(self) -> list[list[int]]:
        return [shapes.checksum(tensors) for tensors in self.state]


class Generator:
    """It has bf16 weights with no backup, and begins paused."""

    def __init__(self, tool: Tool, model: str) -> None:
        self.tool, self.weights = tool, tool.load("generator", model)
        self._prompt = torch.arange(PROMPT, device=tool.device_type)
        self._pieces = pieces(self.weights)
        self._buckets: list[torch.Tensor] = []
        self.pause()

    def pause(self) -> None:
        self.tool.pause("generator")

    def resume(self) -> None:
        self.tool.resume("generator")

    def copy_state(self, shared: object) -> None:
        assert isinstance(self.tool, Tms)
        self.tool.tms.copy_state(shared, self.weights)

    def set_buckets(self, buckets: list[torch.Tensor]) -> None:
        self._buckets = buckets

    def empty_bucket(self, number: int) -> None:
        for place, piece in self._pieces[number]:
            piece.copy_(self._buckets[number % 2][place])
        synchronize()

    def first_token(self) -> float:
        """Runs a Llama's pass with no rotary embedding, and returns the time of its end."""
        *layers, table, last_norm = self.weights
        hidden = table[self._prompt]
        for start in range(0, len(layers), 9):
            *attention, out, gate, up, down, first, second = layers[start : start + 9]
            normed = rms_norm(hidden, first.shape, first)
            heads = (linear(normed, weight).view(1, PROMPT, -1, HEAD) for weight in attention)
            query, key, value = (head.transpose(1, 2) for head in heads)
            mixed = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            hidden = hidden + linear(mixed.transpose(1, 2).reshape(PROMPT, -1), out)
            normed = rms_norm(hidden, second.shape, second)
            hidden = hidden + (silu(linear(normed, gate)) * linear(normed, up)) @ down
        linear(rms_norm(hidden[-1], last_norm.shape, last_norm), table).argmax().item()
        return time.monotonic()

    def take_checksum(self) -> list[int]:
        """It then spoils the weights, or a side that inherits their memory could pass by luck."""
        checksum = shapes.checksum(self.weights)
        for tensor in self.weights:
            tensor.zero_()
        synchronize()
        return checksum


def _serve(pipe: Connection, tool: str, model: str, device: str) -> None:
    Tool.device_type = device
    generator = Generator(TOOLS[tool](), model)
    while call := pipe.recv():
        pipe.send(getattr(generator, call[0])(*call[1:]))


class RemoteGenerator:
    def __init__(self, tool: str, model: str) -> None:
        context = torch.multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, tool, model, Tool.device_type))
        self._process.daemon = True
        self._process.start()
        theirs.close()

    def start(self, method: str, *arguments: object) -> None:
        self._pipe.send((method, *arguments))

    def wait(self) -> Any:
        return self._pipe.recv()

    def call(self, method: str, *arguments: object) -> Any:
        self.start(method, *arguments)
        return self.wait()

    def close(self) -> None:
        self.call("set_buckets", [])
        self._pipe.send(None)
        self._process.join()
