"""The ranks that take part in a copy from DTensors, and fail together."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from .._base.fsdp import is_dtensor
from .._base.rendezvous import Rendezvous

T = TypeVar("T")


class Ranks:
    """This rank, and the others on the meshes of the DTensors among `tensors`."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        names = sorted(name for name, tensor in tensors.items() if is_dtensor(tensor))
        meshes = dict.fromkeys(tensors[name].device_mesh for name in names)
        own = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
        groups = dict.fromkeys(group for mesh in own for group in mesh.get_all_groups())
        self._rendezvous = [Rendezvous(group, None) for group in groups if group.size() > 1]

    def are_several(self) -> bool:
        return bool(self._rendezvous)

    def agree(
        self,
        step: Callable[[], T],
        describe: Callable[[T], str] = lambda result: "",
        verb: str = "copy",
    ) -> T:
        """As `Rendezvous.agree`. A failure spreads along each dimension of a mesh in turn."""
        for rendezvous in self._rendezvous:
            step = partial(rendezvous.agree, verb, step, describe)
        return step()

    def fail(self, error: Exception) -> NoReturn:
        def step() -> NoReturn:
            raise error

        self.agree(step)
