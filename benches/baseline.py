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

    def save_all(self, tensors: list[torch.Tensor]) -> None:
        """Queues the copies after earlier compute. Later compute does not wait for them."""
        self._outward.wait_stream(torch.cuda.current_stream())
        for tensor in tensors:
            self.save(tensor)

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
                (weight, torch.empty_like(weight, device="cpu", pin_memory=True).copy_(weight))
                for weight in layer.parameters()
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


class Streamed:
    """Keeps as many equal layers resident as fit, and sends the others through two buffers."""

    def __init__(self, layers: list[torch.nn.Module]) -> None:
        self._stream = torch.cuda.Stream()
        self._pinned = {}
        for layer in layers:
            flat = torch.cat([weight.flatten() for weight in layer.parameters()])
            self._pinned[layer] = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat)
            layer.register_forward_pre_hook(self._before)
            layer.register_forward_hook(self._after)
        self.nbytes = sum(copy.nbytes for copy in self._pinned.values())
        self._successors: dict[torch.nn.Module, torch.nn.Module] = {}
        self._arrivals: dict[torch.nn.Module, tuple[torch.Tensor, torch.cuda.Event]] = {}

    def fit(self, budget: int) -> None:
        """Spreads the resident layers evenly, so that the link is busy throughout a pass."""
        torch.cuda.synchronize()
        self._arrivals.clear()
        count = len(self._pinned)
        kept, streamed = budget // (self.nbytes // count) - 2, []
        for index, (layer, pinned) in enumerate(self._pinned.items()):
            if (index + 1) * kept // count > index * kept // count:
                self._point(layer, pinned.cuda())
            else:
                streamed.append(layer)
        self._successors = dict(zip(streamed, streamed[2:] + streamed[:2], strict=True))
        buffers = [self._pinned[layer].cuda() for layer in streamed[:2]]
        for layer in streamed:
            self._point(layer, buffers[0])
        for layer, buffer in zip(streamed, buffers, strict=False):
            self._send(layer, buffer)

    def _point(self, layer: torch.nn.Module, flat: torch.Tensor) -> None:
        weights = list(layer.parameters())
        for weight, part in zip(
            weights, flat.split([weight.numel() for weight in weights]), strict=True
        ):
            weight.data = part.view_as(weight)

    def _send(self, layer: torch.nn.Module, buffer: torch.Tensor) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            buffer.copy_(self._pinned[layer], non_blocking=True)
        self._arrivals[layer] = buffer, self._stream.record_event()

    def _before(self, layer: torch.nn.Module, _: object) -> None:
        if layer in self._successors:
            buffer, arrival = self._arrivals[layer]
            self._point(layer, buffer)
            torch.cuda.current_stream().wait_event(arrival)

    def _after(self, layer: torch.nn.Module, *_: object) -> None:
        if layer in self._successors:
            self._send(self._successors[layer], self._arrivals.pop(layer)[0])
