"""Keeping torch.compile out of the modules that hold offloaded weights.

A compiled kernel reads a weight's memory without an op, which an offload refuses.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from ._opaque import is_scripted


class _EagerForward:
    """Takes the place of a module's `forward`. A copy of the module gets the plain `forward`."""

    def __init__(self, module: torch.nn.Module) -> None:
        functools.update_wrapper(self, module.forward, updated=())
        self.module, self.replaced = module, vars(module).get("forward")
        self.call = torch.compiler.disable(module.forward, reason="tms has offloaded this module")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_same, (self.replaced,)) if self.replaced else (getattr, (self.module, "forward"))


def _same(forward: object) -> object:
    return forward


def keep_eager(modules: Iterable[torch.nn.Module]) -> None:
    for module in modules:
        if not is_scripted(module) and not isinstance(module.forward, _EagerForward):
            vars(module)["forward"] = _EagerForward(module)


def stop_keeping_eager(modules: Iterable[torch.nn.Module]) -> None:
    for attributes in map(vars, modules):
        if isinstance(forward := attributes.get("forward"), _EagerForward):
            del attributes["forward"]
            if forward.replaced:
                attributes["forward"] = forward.replaced
