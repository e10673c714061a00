"""Making a read of a module's parameter or buffer wait for its data.

An extension that asks for a tensor's address in C++, without an op, cannot be made to wait. But it
gets its weights as attributes of a module. `nn.Module` looks those up in two dictionaries, which
this file replaces.
"""

from collections.abc import Callable, ItemsView, Iterable, ValuesView
from typing import Any, TypeAlias

import torch

from .._base.tensors import plain_tensors

Wait: TypeAlias = Callable[[list[torch.Tensor]], None]


class _WaitingDict(dict[str, Any]):
    def __init__(self, original: dict[str, Any], wait: Wait) -> None:
        super().__init__(original)
        self._wait = wait

    def _wait_for(self, tensors: Any) -> None:
        if tensors is not None and not torch.compiler.is_compiling():
            self._wait([tensors] if type(tensors) is torch.nn.Parameter else plain_tensors(tensors))

    def __getitem__(self, name: str) -> Any:
        self._wait_for(tensor := super().__getitem__(name))
        return tensor

    def items(self) -> ItemsView[str, Any]:  # type: ignore[override]
        self._wait_for(dict(super().items()))
        return super().items()

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        self._wait_for(dict(super().items()))
        return super().values()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a plain dictionary."""
        return dict, (list(self.items()),)


class WaitingState:
    """The dictionaries that have been replaced. `wait` is given the tensors that are read."""

    def __init__(self, wait: Wait) -> None:
        self._wait = wait
        self._replaced: list[tuple[dict[str, Any], str, dict[str, Any]]] = []

    def install(self, modules: Iterable[torch.nn.Module]) -> None:
        for attributes in map(vars, modules):
            for name in "_parameters", "_buffers":
                if (original := attributes[name]) and not isinstance(original, _WaitingDict):
                    attributes[name] = _WaitingDict(original, self._wait)
                    self._replaced.append((attributes, name, original))

    def uninstall(self) -> None:
        """Puts the original dictionaries back, with any changes that were made meanwhile."""
        while self._replaced:
            attributes, name, original = self._replaced.pop()
            original.clear()
            original.update(dict.items(attributes[name]))
            attributes[name] = original
