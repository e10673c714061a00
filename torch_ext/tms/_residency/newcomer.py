"""Putting a model that is added to a residency into a tag, without going over the budget."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .._access.methods import storage_id
from .._access.replay import check_replays
from .._adopt import adopted
from .._adopt.adopt import move
from .._base.library import ops
from .._base.table import size_text
from .._base.tensors import Search, Tensors, is_pipeline, unwrapped
from .._checkpoint.load import removing_if_unused
from .._checkpoint.moving import Others
from .._copy.other_state import held_tensors
from .._overlap.follower import tags_of
from .._overlap.opaque import is_scripted
from .._overlap.overlap import tensors_have_moved

_PAGE, _BLOCK = 2 << 20, 512

_WRAPPED = "_orig_mod", "base_model"
"""Where `torch.compile` and PEFT keep the module whose methods they pass on."""

_naming = threading.Lock()
"""Held from the choice of a new tag's name until the tag exists."""


def is_model(value: object) -> bool:
    return isinstance(value, torch.nn.Module) or is_pipeline(value)


def ample_room(live_bytes: int, tags: int = 1) -> int:
    """Enough for tags with that much in tensors, and for the gaps between the tensors."""
    return live_bytes + live_bytes // 8 + tags * 2 * _PAGE


class Newcomer:
    """A module or a pipeline, some or all of whose tensors may be in no tag."""

    def __init__(self, model: Any) -> None:
        if is_scripted(model):
            raise TypeError("tms: to serve a TorchScript module, wrap it in an nn.Sequential")
        self._model, self._parts = model, list[torch.nn.Module]()
        found = _tensors_by_id(model, self._parts.append)
        self._tensors = [tensor for tensor in found.values() if not tensor.is_meta]
        if not self._tensors:
            cause = "its tensors are on the meta device" if found else "it has no tensors"
            raise ValueError(f"tms: cannot serve this {type(model).__name__}, because {cause}")
        self._tags = tags_of(self._tensors)
        self._loose = [tensor for tensor in self._tensors if ops.tag_of(tensor) is None]
        self._dense = list(filter(torch._C._has_storage, self._loose))
        storages = {storage_id(tensor): tensor for tensor in self._dense}
        self._loose_bytes = Counter[torch.device]()
        for tensor in storages.values():
            self._loose_bytes[tensor.device] += _round_up(tensor.untyped_storage().nbytes(), _BLOCK)

    @property
    def models(self) -> list[Any]:
        """The model, and those of its parts that a program is likely to call by themselves."""
        wrapped = [part._modules.get(name) for part in self._parts for name in _WRAPPED]
        pretrained = [part for part in self._parts if hasattr(type(part), "from_pretrained")]
        found = {id(model): model for model in (self._model, *wrapped, *pretrained)}
        return [model for model in found.values() if model is not None and not is_scripted(model)]

    def require_place(self, device: torch.device | None, budget: int) -> None:
        """Raises now what the core would raise only after the adoption."""
        kind, index = ops._one_device(device).type, device and device.index
        places = {tensor.device for tensor in self._tensors}
        covered = [place for place in places if place.type == kind and index in (None, place.index)]
        if not covered:
            raise ValueError(
                f"tms: the model is on {self._tensors[0].device}, which this residency does not "
                "cover; move the model, or pass that device to Residency"
            )
        for place in covered:
            if (needed := _round_up(self._loose_bytes[place], _PAGE)) > budget:
                raise torch.OutOfMemoryError(
                    f"tms: the model needs {size_text(needed)} on {place}, "
                    f"and the budget is {size_text(budget)}"
                )
        # A tag's size is known only for all devices together, and the core checks a lone tag.
        if len(places) == 1 and len(self._tags) + bool(self._loose) > 1:
            tagged = sum(ops.stats(tag)["live_bytes"] for tag in self._tags)
            if (needed := tagged + self._loose_bytes.total()) > budget:
                names = ", ".join(f'"{tag}"' for tag in self._tags)
                raise torch.OutOfMemoryError(
                    f"tms: the model needs {size_text(needed)} with the whole of {names}, and the "
                    f"budget is {size_text(budget)}. If it shares parts with another model, adopt "
                    "the shared parts into a tag of their own"
                )

    def adopt(self, spare_bytes: int) -> list[str]:
        """Returns the model's tags. A new one is paused if it needs more than `spare_bytes`."""
        if self._tags and not self._loose_bytes.total():
            return self._tags
        if (tag := self._adopting_tag()) is not None:
            self._move(tag, [])
            return self._tags
        with _naming, removing_if_unused(tag := self._new_name()):
            if ample_room(self._loose_bytes.total()) <= spare_bytes:
                self._move(tag, [])
            else:
                self._move(tag, _unaliased(self._dense))
                ops.pause_tags([tag])
        return [tag, *self._tags]

    def _adopting_tag(self) -> str | None:
        """The tag whose adopted modules have all the loose tensors, as they have a new LoRA's.

        Any other tag may be another model's, which must not come to need room for these tensors.
        """
        for tag in self._tags:
            theirs = _tensors_by_id([adoption.root() for adoption in adopted.adoptions_of([tag])])
            if all(id(tensor) in theirs for tensor in self._loose):
                return tag
        return None

    def _new_name(self) -> str:
        paths = (getattr(model, "name_or_path", None) for model in (self._model, self._parts[0]))
        name = str(next(filter(None, paths), type(self._model).__name__))
        names = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
        taken = set(ops.tags())
        return next(name for name in names if name not in taken)

    def _move(self, tag: str, stored: list[torch.Tensor]) -> None:
        """The tensors in `stored` go straight to a backup, and take none of the tag's memory."""
        ids = set(map(id, stored))
        move([tensor for tensor in self._loose if id(tensor) not in ids], tag, self._parts)
        for device in {tensor.device for tensor in stored}:
            here = [tensor for tensor in stored if tensor.device == device]
            ops._move_loaded(here, tag, device, Others.STORED)
            check_replays(tag, device)
        if any(tensor.is_cuda for tensor in stored):
            torch.cuda.empty_cache()
        tensors_have_moved(stored)
        self._follow(tag)

    def _follow(self, tag: str) -> None:
        """A part that has been adopted keeps its tag, whichever model it is later cast with."""
        adoptions = adopted.adoptions_of(self._tags)
        tags = {id(part): own.tag for own in adoptions for part in adopted.own_parts(own.root())}
        for name in {tag, *tags.values()}:
            adopted.follow([part for part in self._parts if tags.get(id(part), tag) == name], name)


def _tensors_by_id(
    source: Tensors, on_module: Callable[[torch.nn.Module], None] = lambda module: None
) -> dict[int, torch.Tensor]:
    search = Search(gradients=True, on_module=on_module, other_state=held_tensors)
    return {id(tensor): tensor for _, tensor in unwrapped(search(source))}


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _unaliased(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those that can be given new storages, because nothing else refers to their old ones."""
    own = Counter(
        storage_id(tensor)
        for tensor in tensors
        if tensor._use_count() == 1 and not (tensor.is_cpu and tensor.is_shared())  # type: ignore[attr-defined]
    )
    # A storage's Python object is one more user.
    alone = {key for key, count in own.items() if torch._C._storage_Use_Count(key) == count + 1}
    return [tensor for tensor in tensors if storage_id(tensor) in alone]
