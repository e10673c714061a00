"""Copying the state of one model, which may be paused, into another."""

import itertools
from copy import deepcopy
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils._pytree import tree_leaves, tree_map

from .._access.backup_reads import reading_backups
from .._adopt import adopted
from .._base.fsdp import drop_stale_copies, is_dtensor, with_shards
from .._base.library import ops
from .._base.logs import logged, warn
from .._base.tensors import Tensors, unwrapped
from .._regions.regions import outside
from .gather import Gather
from .pairs import Pairs, is_gathered
from .ranks import Ranks
from .shared_state import SharedState, opened
from .state import State, view_of, with_common_names


@logged
def copy_state(source: Tensors, target: Tensors, *, strict: bool = True) -> _IncompatibleKeys:
    """Copy the state of `source` into the tensors of the same names in `target`.

    The source may be paused, resident or partly each, and stays so. Either side may be a state
    dict. Buffers that `state_dict` omits are copied if both sides have them. So are a quantizer's
    scales and extra state. State that cannot be written in place, such as a block size, has to be
    the same on both sides, and a dict's value that is no tensor gets a warning if it differs.

    Names are matched without the prefixes of `torch.compile`, DDP, FSDP and activation
    checkpointing, and one name is enough for tied weights. Dtypes, strides and devices are
    converted as by `copy_`, but nothing is broadcast and floats never become integers. A wrapper
    subclass is copied part by part, into one of the same class.

    A DTensor, such as a weight under FSDP2, may also be copied from or into a whole tensor. A copy
    into whole tensors gathers, so every rank of the mesh has to make the call, and if one fails all
    raise its error. Any other copy is each rank's own. An FSDP2 target is resharded, as by
    `load_state_dict`.

    After a `swap_async` from the source's tags to the target's, the copy does not wait for the swap
    to end. Each tensor comes back from a retained backup as soon as it has been saved. The
    staging then stays until the next switch or `empty_cache`.

    The source may also be what `share_state` has given in another process. The call then waits for
    the bytes, and the owner's device needs room for an eighth of them more, up to 512 MiB.

    For a target on a GPU, the packed backup crosses the link and is unpacked in the order of the
    current stream. That takes 140 MiB of staging during the call, up to 256 MiB more if dtypes or
    strides differ, and 64 MiB more to gather.

    Args:
        strict: Whether both sides must have the same names. Otherwise a tensor that one side lacks
            is left out, unless it is a quantizer's state and its weight is copied.

    Returns:
        The names that were left out, as `missing_keys` and `unexpected_keys`, like
        `load_state_dict`.

    Raises:
        ValueError: Names, shapes or states do not match, a source was discarded or a target is
            paused. It lists them, and nothing is written.
        RuntimeError: The owner of a shared source has died, or has freed it or changed it during
            the copy. The target may be partly written. If the owner's module has other tensors than
            it has shared, or its ranks are at different steps, nothing is written.
    """
    if isinstance(source, SharedState):
        with opened(source) as state:
            return _copy_state(state, target, strict)
    return _copy_state(source, target, strict)


def _copy_state(source: Tensors, target: Tensors, strict: bool) -> _IncompatibleKeys:
    try:
        own = State.of(target)
    except Exception as error:
        Ranks(State.of(source).tensors).fail(error)
    own.tensors = with_shards(own.tensors)
    given = State.of(source, keeps_extra_state_whole=bool(own.extra_states))
    given, own = with_common_names(given, own)
    ranks = Ranks(given.tensors if _gathers(given, own) else {})

    def prepare() -> _Copy:
        copy = _Copy(given, own, strict)
        if ranks.are_several():
            copy.pairs.check()
        if given.check:
            given.check()
        return copy

    copy = ranks.agree(prepare, lambda copy: str(copy.gather))
    ranks.agree(copy.write_own_pieces)
    copy.gather.run()
    copy.warn_of_omissions()
    return copy.left_out


def _gathers(given: State, own: State) -> bool:
    """A rank whose target has the wrong names must also meet the others, to tell them so."""
    return not any(map(is_dtensor, own.tensors.values())) or any(
        is_gathered(tensor, own.tensors[name])
        for name, tensor in given.tensors.items()
        if name in own.tensors
    )


class _Copy:
    """What one rank has to do. Making it writes nothing."""

    def __init__(self, given: State, own: State, is_strict: bool) -> None:
        self._given, self._own = given, own
        for table in given.tensors, given.values:  # A state dict does not tell these apart.
            given.fixed |= {name: table.pop(name) for name in own.fixed.keys() & table.keys()}
        _require_same_fixed_state(given, own, is_strict)
        sources, unexpected = _sorted_out(given, own, is_strict)
        self._targets, missing = _sorted_out(own, given, is_strict)
        self.left_out = _IncompatibleKeys(missing, unexpected)
        self._extra_states = {
            name: extra_state_of(holder)
            for name, holder in given.extra_states.items()
            if name in own.extra_states
        }
        self.pairs = Pairs(sources, self._targets, given.shards)
        self.gather = Gather(self.pairs.wholes)

    def write_own_pieces(self) -> None:
        self.pairs.copy()
        drop_stale_copies(self._targets.values())
        for name, state in self._extra_states.items():
            self._own.extra_states[name].set_extra_state(state)

    def warn_of_omissions(self) -> None:
        given, own = self._given, self._own
        if skipped := _differing(given.values, own.values):
            warn(f"copy_state copies only tensors, and so has not copied {_listed(skipped)}")
        if self.left_out.unexpected_keys and not (self._targets or self._extra_states):
            names = _listed(self.left_out.unexpected_keys)
            warn(f"copy_state has copied nothing, because the target has none of {names}")
        unsaved = {
            name: tensor for name, tensor in own.not_in(given).items() if id(tensor) in own.unsaved
        }
        _warn_of_discarded(unsaved, "source")
        if not own.holders and len(own.tensors) > 1:
            _warn_of_discarded(_buffers_left_out_of(own), "target")


def _warn_of_discarded(buffers: dict[str, torch.Tensor], side: str) -> None:
    if lost := _discarded(buffers):
        warn(
            f"the {side} lacks {_listed(lost)}, whose contents a pause of the target discards; "
            f"pass the {side}'s module, or call tms.keep(target.buffers()) before the pause"
        )


def _discarded(tensors: dict[str, torch.Tensor]) -> list[str]:
    return list(ops.coverage(dict(unwrapped(tensors.items())))[2]) if tensors else []


def _buffers_left_out_of(state: State) -> dict[str, torch.Tensor]:
    """If `state` has all the weights of an adopted module that discards, the buffers it lacks."""
    first = dict(itertools.islice(unwrapped(state.tensors.items()), 1))
    if not _discarded(first):
        return {}
    views = set(map(view_of, state.tensors.values()))
    for adoption in adopted.adoptions_of(map(ops.tag_of, first.values())):
        if (root := adoption.root()) is None:
            continue
        are_given = (view_of(weight) in views for weight in root.parameters())
        if next(are_given, False) and all(are_given):
            buffers = root.named_buffers()
            return {name: buffer for name, buffer in buffers if view_of(buffer) not in views}
    return {}


def _sorted_out(
    side: State, other: State, is_strict: bool
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """The tensors that must have a partner on the `other` side, and the names that are left out."""
    needed = {name: tensor for name, tensor in side.tensors.items() if name in other.tensors}
    copied, left_out = set(map(id, needed.values())), []
    for name, tensor in side.not_in(other).items():
        if id(tensor) in side.unsaved:
            continue
        if is_strict or not copied.isdisjoint(side.weights_of.get(id(tensor), ())):
            needed[name] = tensor
        else:
            left_out.append(name)
    return needed, left_out + [name for name in side.extra_states if name not in other.extra_states]


def _require_same_fixed_state(given: State, own: State, is_strict: bool) -> None:
    unmatched = sorted(given.extra_states.keys() ^ own.extra_states.keys()) if is_strict else []
    fixed = {name: value for name, value in given.fixed.items() if is_strict or name in own.fixed}
    if refused := unmatched + _differing(fixed, own.fixed):
        raise ValueError(
            f"tms: nothing was copied, because the two sides differ in {_listed(refused)}, which "
            "cannot be written in place. To copy only tensors, pass them in a dict"
        )


def _differing(given: dict[str, Any], own: dict[str, Any]) -> list[str]:
    return [name for name, value in given.items() if not _are_equal(value, own.get(name))]


def _listed(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names[:5]) + " and others" * (len(names) > 5)


def extra_state_of(holder: Any) -> Any:
    """A copy, because `set_extra_state` may keep what it is given."""

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return deepcopy(leaf)
        copy_state(leaf, new := torch.empty_like(leaf))
        return new

    with reading_backups(device=None):
        state = holder.get_extra_state() if isinstance(holder, torch.nn.Module) else holder
    with outside():
        return tree_map(copy, state)


def _are_equal(first: Any, second: Any) -> bool:
    def same(one: Any, other: Any) -> bool:
        if torch.is_tensor(one) and torch.is_tensor(other):
            return one.dtype == other.dtype and torch.equal(one.cpu(), other.cpu())
        if hasattr(one, "tolist") and hasattr(other, "tolist"):
            return bool(one.tolist() == other.tolist())
        return type(one) is type(other) and bool(one == other)

    leaves = tree_leaves(first), tree_leaves(second)
    return len(leaves[0]) == len(leaves[1]) and all(map(same, *leaves))
