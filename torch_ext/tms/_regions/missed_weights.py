"""Warns when a model's weights are not in the tag of the region that the model was built in."""

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

import torch

from .._base.library import ops
from .._base.logs import warn
from .._base.table import size_text
from .._base.tensors import plain_tensors

_WITHOUT_MEMORY = torch.nn.UninitializedParameter, torch._subclasses.FakeTensor


class Weights:
    """The parameters that were given to modules in a region. It keeps none of them alive."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._names: WeakKeyDictionary[torch.nn.Module, set[str]] = WeakKeyDictionary()

    def add(self, module: torch.nn.Module, name: str) -> None:
        self._names.setdefault(module, set()).add(name)

    def discard(self, module: torch.nn.Module, name: str) -> None:
        self._names.get(module, set()).discard(name)

    def check_at_exit(self, has_threads: bool) -> None:
        causes = "A loader may make them on another device, or map them from a file."
        if not has_threads:
            causes += " If it makes them on other threads, pass threads=True to the region."
        self._check(lambda tag: tag != self._tag, f"{causes} In any case")
        _before_first_pause.setdefault(self._tag, Weights(self._tag))._names.update(self._names)

    def check_at_pause(self) -> None:
        self._check(lambda tag: tag is None, "Calls such as .to() make new tensors. After them")

    def _check(self, is_stray: Callable[[str | None], bool], cause: str) -> None:
        if self._tag in _warned:
            return
        own = ((dict(owner._parameters.items()), names) for owner, names in self._names.items())
        parameters = [held.get(name) for held, names in own for name in names]
        made = {
            id(weight): weight for weight in parameters if not isinstance(weight, _WITHOUT_MEMORY)
        }
        dense = [weight for weight in plain_tensors(made) if weight.layout == torch.strided]
        if stray := sum(weight.nbytes for weight in dense if is_stray(ops.tag_of(weight))):
            _warned.add(self._tag)
            warn(
                f'{size_text(stray)} of the weights that were built in region "{self._tag}" are '
                f"not in its tag, so pausing it does not free them. {cause}, "
                f'tms.adopt(model, "{self._tag}") moves them into the tag.'
            )


_before_first_pause: dict[str, Weights] = {}
_warned: set[str] = set()


def check_before_pause(
    tags: Iterable[str] | None, adopted: Callable[[], Iterable[torch.nn.Module]]
) -> None:
    """Checks the tags that are paused for the first time since a model was built. None is all.

    The pause itself deals with the modules that have been `adopted` since.
    """
    for tag in list(_before_first_pause) if tags is None else tags:
        if weights := _before_first_pause.pop(tag, None):
            for part in adopted():
                weights._names.pop(part, None)
            weights.check_at_pause()


def forget(tag: str) -> None:
    _before_first_pause.pop(tag, None)
    _warned.discard(tag)
