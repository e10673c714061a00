"""The baseline's copies: plain torch, with a pinned copy of each tensor and side streams."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Offloader:
    """Moves single tensors, with a stream for each direction so that both can run at once."""

    def __init__(self) -> None:
        self.pinned: dict[torch.Tensor, torch.Tensor] = {}
        self._saved_versions: dict[torch.Tensor, int] = {}
        self._outward, self._inward = torch.cuda.Stream(), torch.cuda.Stream()

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Orders the copies that are queued inside after earlier compute, and before later."""
        compute = torch.cuda.current_stream()
        self._outward.wait_stream(compute)
        self._inward.wait_stream(compute)
        yield
        compute.wait_stream(self._inward)

    def save(self, tensor: torch.Tensor) -> None:
        """Queues a copy into pinned memory, unless torch's version counter shows no change."""
        if self._saved_versions.get(tensor) == tensor._version:
            return
        if tensor not in self.pinned:
            self.pinned[tensor] = torch.empty_like(tensor, device="cpu", pin_memory=True)
        with torch.cuda.stream(self._outward):
            self.pinned[tensor].copy_(tensor, non_blocking=True)
        # The next tensor to be restored may be given this tensor's memory.
        self._inward.wait_stream(self._outward)

    def restore(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """Queues a copy of what was saved of `source`. Compute waits for it by an event."""
        with torch.cuda.stream(self._inward):
            # A non-blocking copy converts the dtype on the GPU.
            tensor.copy_(self.pinned[source], non_blocking=True)
        torch.cuda.current_stream().wait_event(self._inward.record_event())
        if tensor is source:
            self._saved_versions[tensor] = tensor._version


class Layerwise:
    """Restores a model layer by layer on a side stream, while its forward pass follows behind."""

    def __init__(self, layers: list[torch.nn.Module]) -> None:
        self._stream = torch.cuda.Stream()
        self._arrivals: dict[torch.nn.Module, torch.cuda.Event] = {}
        self._pinned = {
            layer: [
                (it, torch.empty_like(it, device="cpu", pin_memory=True).copy_(it))
                for it in layer.parameters()
            ]
            for layer in layers
        }
        for layer in layers:
            layer.register_forward_pre_hook(self._wait)

    def pause(self) -> None:
        for pairs in self._pinned.values():
            for weight, _ in pairs:
                weight.untyped_storage().resize_(0)

    def resume(self) -> None:
        with torch.cuda.stream(self._stream):
            for layer, pairs in self._pinned.items():
                for weight, pinned in pairs:
                    weight.untyped_storage().resize_(weight.nbytes)
                    weight.copy_(pinned, non_blocking=True)
                self._arrivals[layer] = self._stream.record_event()

    def _wait(self, layer: torch.nn.Module, _: object) -> None:
        if arrival := self._arrivals.pop(layer, None):
            torch.cuda.current_stream().wait_event(arrival)
