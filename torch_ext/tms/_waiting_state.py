"""Making a read of a module's parameter or buffer wait for its data.

A kernel that is launched without torch's dispatcher, as Triton's are, gets its weights as
attributes of a module. `nn.Module` looks those up in two dictionaries, which this file replaces.
"""

from collections.abc import ItemsView, Iterable, ValuesView
from typing import Any

import torch

from ._library import ops
from ._tensors import plain_tensors


def _wait_for(tensors: Any) -> None:
    if not torch.compiler.is_compiling():
        ops._before_use(plain_tensors(tensors))


class _WaitingDict(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        if type(tensor) is torch.nn.Parameter and not torch.compiler.is_compiling():
            ops._before_use([tensor])
        elif tensor is not None:
            _wait_for(tensor)
        return tensor

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        _wait_for(dict(super().items()))
        return super().items()

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        _wait_for(dict(super().items()))
        return super().values()


class WaitingState:
    """The dictionaries that have been replaced."""

    def __init__(self) -> None:
        self._replaced: list[tuple[dict[str, Any], str, dict[str, Any]]] = []

    def install(self, modules: Iterable[torch.nn.Module]) -> None:
        for attributes in map(vars, modules):
            for name in "_parameters", "_buffers":
                if (original := attributes[name]) and not isinstance(original, _WaitingDict):
                    attributes[name] = _WaitingDict(original)
                    self._replaced.append((attributes, name, original))

    def uninstall(self) -> None:
        """Puts the original dictionaries back, with any changes that were made meanwhile."""
        while self._replaced:
            attributes, name, original = self._replaced.pop()
            original.clear()
            original.update(dict.items(attributes[name]))
            attributes[name] = original
