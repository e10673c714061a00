"""Each tool's ways from an optimizer's step to the generator's first token, and back.

A way there returns when the first token came, and ends with the trainer's memory freed. With room,
the generator's weights fit beside the whole trainer. Without, they need the trainer's memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch

from rl_sides import BUCKET, Generator, RemoteGenerator, Trainer, pieces
from tools import Baseline, Peer, Tms, Tool


class Routes(ABC):
    def __init__(
        self, tool: Tool, trainer: Trainer, generator: Generator, remote: RemoteGenerator
    ) -> None:
        self.tool, self.trainer, self.generator, self.remote = tool, trainer, generator, remote

    @abstractmethod
    def there(self, has_room: bool) -> float: ...

    @abstractmethod
    def send(self, is_paused: bool) -> None:
        """Fills the generator in the other process."""

    def back(self) -> None:
        self.generator.pause()
        self.resume_trainer()

    def pause_trainer(self) -> None:
        for tag in self.trainer.tags:
            self.tool.pause(tag)

    def resume_trainer(self) -> None:
        for tag in self.trainer.tags:
            self.tool.resume(tag)

    def there_remotely(self, has_room: bool) -> float:
        if not has_room:
            self.pause_trainer()
        self.remote.call("resume")
        self.send(is_paused=not has_room)
        self.remote.start("first_token")
        if has_room:
            self.pause_trainer()
        return float(self.remote.wait())

    def back_remotely(self) -> None:
        self.remote.call("pause")
        self.resume_trainer()


class TmsRoutes(Routes):
    tool: Tms
    _shared: object = None

    def there(self, has_room: bool) -> float:
        tms, tags = self.tool.tms, self.trainer.tags
        if has_room:
            tms.resume_async("generator")
            tms.copy_state(self.trainer.weights, self.generator.weights)
            pending = tms.swap_async(pause=tags)
        else:
            pending = tms.swap_async(pause=tags, resume="generator")
            tms.copy_state(self.trainer.weights, self.generator.weights)
        first_token = self.generator.first_token()
        pending.wait()
        return first_token

    def back(self) -> None:
        self.tool.tms.swap(pause="generator", resume=self.trainer.tags)

    def pause_trainer(self) -> None:
        self.tool.tms.pause(self.trainer.tags)

    def resume_trainer(self) -> None:
        self.tool.tms.resume(self.trainer.tags)

    def send(self, is_paused: bool) -> None:
        self._shared = self._shared or self.tool.tms.share_state(self.trainer.weights)
        self.remote.call("copy_state", self._shared)


class BucketRoutes(Routes):
    """Sends through two buckets, which the generator maps once through CUDA IPC."""

    _buckets: list[torch.Tensor] | None = None

    @abstractmethod
    def backups(self) -> Iterable[torch.Tensor]: ...

    def fill_generator(self, has_room: bool) -> None:
        if has_room:
            self.generator.resume()
            torch._foreach_copy_(self.generator.weights, self.trainer.weights)
        else:
            self.tool.swap_and_hand_over("weights", "generator")

    def send(self, is_paused: bool) -> None:
        if self._buckets is None:
            self._buckets = [torch.empty(BUCKET, dtype=torch.bfloat16, device="cuda") for _ in "ab"]
            self.remote.call("set_buckets", self._buckets)
        buckets = pieces(self.backups() if is_paused else self.trainer.weights)
        for number, bucket in enumerate(buckets):
            for place, piece in bucket:
                self._buckets[number % 2][place].copy_(piece, non_blocking=True)
            torch.cuda.synchronize()
            self.remote.start("empty_bucket", number)
            if number > 0:
                self.remote.wait()
        self.remote.wait()


class BaselineRoutes(BucketRoutes):
    tool: Baseline

    def there(self, has_room: bool) -> float:
        self.fill_generator(has_room)
        rest = [tensor for state in self.trainer.state[not has_room :] for tensor in state]
        self.tool.offloader.save_all(rest)
        first_token = self.generator.first_token()
        torch.cuda.synchronize()
        for tensor in rest:
            tensor.untyped_storage().resize_(0)
        return first_token

    def back(self) -> None:
        """The memory stays in torch's cache, as it can within one process."""
        self.tool.swap("generator", "weights")
        for tag in self.trainer.tags[1:]:
            self.tool.resume(tag)

    def backups(self) -> Iterable[torch.Tensor]:
        return (self.tool.offloader.pinned[weight] for weight in self.trainer.weights)


class PeerRoutes(BucketRoutes):
    tool: Peer

    def there(self, has_room: bool) -> float:
        """Its pause blocks, so whatever need not go first goes after the first token."""
        self.fill_generator(has_room)
        first_token = self.generator.first_token()
        for tag in self.trainer.tags[not has_room :]:
            self.tool.pause(tag)
        return first_token

    def backups(self) -> Iterable[torch.Tensor]:
        for weight in self.trainer.weights:
            backup = self.tool.saver.get_cpu_backup(weight, zero_copy=True)
            assert backup is not None
            yield backup


ROUTES: dict[str, type[Routes]] = {"tms": TmsRoutes, "baseline": BaselineRoutes, "peer": PeerRoutes}
