"""The ways to switch a model, behind one interface."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch

import baseline
import shapes

Backup = Literal["host", "disk"] | None


class Tool(ABC):
    """Holds models by tag."""

    device_type = "cuda"

    def __init__(self) -> None:
        self.models: dict[str, list[torch.Tensor]] = {}
        self.backups: dict[str, Backup] = {}

    def load(
        self,
        tag: str,
        model: str,
        backup: Backup = None,
        retain: bool = False,
        dtype: torch.dtype = torch.bfloat16,
    ) -> list[torch.Tensor]:
        with self.region(tag, backup, retain):
            self.models[tag], self.backups[tag] = self.allocate(model, dtype), backup
        return self.models[tag]

    def region(self, tag: str, backup: Backup, retain: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def allocate(self, model: str, dtype: torch.dtype) -> list[torch.Tensor]:
        return shapes.allocate(model, dtype, self.device_type)

    @abstractmethod
    def pause(self, tag: str) -> None: ...

    @abstractmethod
    def resume(self, tag: str) -> None: ...

    def swap(self, pause: str, resume: str) -> None:
        self.pause(pause)
        self.resume(resume)

    def hand_over(self, source: str, target: str) -> None:
        """Copies a paused model's weights into a resident model."""
        raise NotImplementedError

    def swap_and_hand_over(self, source: str, target: str) -> None:
        self.swap(source, target)
        self.hand_over(source, target)


class Tms(Tool):
    def __init__(self) -> None:
        import tms

        super().__init__()
        self.tms = tms

    def region(self, tag: str, backup: Backup, retain: bool) -> AbstractContextManager[object]:
        if (backup, retain) == ("host", True):
            return self.tms.region(tag)  # This is what the defaults come to.
        return self.tms.region(tag, backup=backup, retain=retain)

    def pause(self, tag: str) -> None:
        self.tms.pause(tag)

    def resume(self, tag: str) -> None:
        self.tms.resume(tag)

    def swap(self, pause: str, resume: str) -> None:
        self.tms.swap(pause=pause, resume=resume)

    def hand_over(self, source: str, target: str) -> None:
        self.tms.copy_state(self.models[source], self.models[target])


class Peer(Tool):
    """torch_memory_saver or tms's stand-in for it, in the default preload mode."""

    def __init__(self) -> None:
        from torch_memory_saver import torch_memory_saver

        super().__init__()
        self.saver = torch_memory_saver

    def region(self, tag: str, backup: Backup, retain: bool) -> AbstractContextManager[object]:
        host, disk = backup == "host", backup == "disk"
        if host:
            self.saver.retain_cpu_backup = retain  # This setting holds for the whole process.
        return self.saver.region(tag, enable_cpu_backup=host, enable_disk_backup=disk)

    def pause(self, tag: str) -> None:
        self.saver.pause(tag)

    def resume(self, tag: str) -> None:
        self.saver.resume(tag)

    def hand_over(self, source: str, target: str) -> None:
        for old, new in zip(self.models[source], self.models[target], strict=True):
            backup = self.saver.get_cpu_backup(old, zero_copy=True)
            assert backup is not None
            new.copy_(backup, non_blocking=True)


class Baseline(Tool):
    """Plain torch, which gives a tensor a new address at each resume.

    A backup is always retained, and the first pause pins it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.offloader = baseline.Offloader()

    def pause(self, tag: str) -> None:
        with self.offloader.copying():
            for tensor in self.models[tag]:
                self._evict(tag, tensor)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def resume(self, tag: str) -> None:
        with self.offloader.copying():
            for tensor in self.models[tag]:
                self._admit(tensor, tensor if self.backups[tag] else None)

    def swap(self, pause: str, resume: str) -> None:
        """Goes tensor by tensor through torch's cache, and copies in both directions at once."""
        with self.offloader.copying():
            for old, new in self._pairs(pause, resume):
                self._evict(pause, old)
                self._admit(new, new if self.backups[resume] else None)

    def hand_over(self, source: str, target: str) -> None:
        with self.offloader.copying():
            for old, new in self._pairs(source, target):
                self.offloader.restore(new, old)

    def swap_and_hand_over(self, source: str, target: str) -> None:
        """Each tensor starts back to the GPU as soon as it has reached the host."""
        with self.offloader.copying():
            for old, new in self._pairs(source, target):
                self._evict(source, old)
                self._admit(new, old)

    def _pairs(self, first: str, second: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(zip(self.models[first], self.models[second], strict=True))

    def _evict(self, tag: str, tensor: torch.Tensor) -> None:
        if self.backups[tag]:
            self.offloader.save(tensor)
        tensor.untyped_storage().resize_(0)

    def _admit(self, tensor: torch.Tensor, source: torch.Tensor | None) -> None:
        tensor.untyped_storage().resize_(tensor.nbytes)
        if source is not None:
            self.offloader.restore(tensor, source)


class RawCopy(Tool):
    """One copy to or from memory that is pinned already, freeing nothing: the link's speed."""

    def allocate(self, model: str, dtype: torch.dtype) -> list[torch.Tensor]:
        sizes = [torch.Size(shape).numel() for shape in shapes.SHAPES[model]]
        self.device = torch.empty(sum(sizes), dtype=dtype, device="cuda")
        self.host = torch.empty_like(self.device, device="cpu", pin_memory=True)
        return list(self.device.split(sizes))

    def pause(self, tag: str) -> None:
        self.host.copy_(self.device, non_blocking=True)

    def resume(self, tag: str) -> None:
        self.device.copy_(self.host, non_blocking=True)


TOOLS: dict[str, type[Tool]] = {
    "tms": Tms,
    "baseline": Baseline,
    "peer": Peer,
    "stand-in": Peer,
    "raw": RawCopy,
}
