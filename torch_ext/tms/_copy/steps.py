"""Where an owner's optimizers are in their steps, so that no copy mixes the weights of two."""

import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._base.patches import Patch
from .._base.tensors import parameters_of

_counts = Counter[int]()
"""How often a step has begun or ended, by the weight's id. A weak reference to the weight would
make torch refuse to swap it, and a foreach step leaves a DTensor's version as it is."""

_counted: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def being_stepped() -> Iterator[torch.Tensor]:
    """The weights of each optimizer that is in its `step`, on any thread.

    A step may write nothing for a while, so fingerprints can miss it. Hooks would miss the end of a
    step that raises.
    """
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if (code := frame.f_code).co_name == "step" and code.co_argcount:
                owner = frame.f_locals.get(code.co_varnames[0])
                if isinstance(owner, torch.optim.Optimizer):
                    yield from parameters_of(owner)


@Patch
def _counting(undo: ExitStack) -> None:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def count(optimizer: torch.optim.Optimizer, *_: object) -> None:
        _counts.update(map(id, parameters_of(optimizer)))

    undo.callback(_counts.clear)
    undo.enter_context(register_optimizer_step_pre_hook(count))
    undo.enter_context(register_optimizer_step_post_hook(count))


def count_while_alive(holders: Iterable[object]) -> None:
    """Counts the steps of all optimizers until the last of `holders` has gone."""
    for holder in holders:
        if id(holder) not in _counted:
            _counted[id(holder)] = holder
            _counting.use(user := object())
            weakref.finalize(holder, _counting.release, user)


def count_of(weight: torch.Tensor) -> int:
    return _counts[id(weight)]
