"""Deciding which tensor of a checkpoint each tensor of a module gets, or why none may."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from .._base.tensors import Search, joined, parts_of
from .._copy.other_state import EXTRA_STATE, other_state_of, overrides
from .._copy.read_backup import read_backup
from .._copy.state import WRAPPING
from . import libraries

_MOST_LISTED_OF_A_KIND = 40
_USE_ITS_LOADER = "use tms.from_pretrained, or adopt the module after its own loader has filled it"

Problems = Iterator[tuple[str, str]]
"""Each mismatch, with its kind."""


@dataclass(eq=False)
class Target:
    """A parameter or a buffer, with all the places at which the module has it."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[dict[str, torch.Tensor | None], str]] = field(default_factory=list)
    is_saved: bool = False
    stays: bool = False
    """It is in the tag already, and keeps its address."""
    source: str | None = None
    """Its name in the checkpoint."""
    dtype: torch.dtype = field(init=False)


def targets_of(module: torch.nn.Module) -> list[Target]:
    found: dict[int, Target] = {}
    owners: list[torch.nn.Module] = []
    for name, tensor in Search(on_module=owners.append)(module):
        owner, key = owners[-1], name.rpartition(".")[2]
        target = found.setdefault(id(tensor), Target(tensor))
        target.names.append(WRAPPING.sub("", name))
        table = owner._parameters if key in owner._parameters else owner._buffers
        target.places.append((table, key))  # type: ignore[arg-type]
        target.is_saved |= key not in owner._non_persistent_buffers_set
    dtype_of = libraries.dtypes_of(module)
    for target in found.values():
        target.dtype = target.tensor.dtype
        if target.is_saved and target.dtype.is_floating_point:
            target.dtype = dtype_of(target.names[0]) or target.dtype
    return list(found.values())


@dataclass
class Matching:
    module: torch.nn.Module
    targets: list[Target]
    stored: dict[str, torch.Tensor]
    is_strict: bool
    can_convert: bool

    def run(self) -> None:
        """Gives each target its source, or raises an error that lists all that does not match."""
        by_kind = defaultdict(list)
        for kind, problem in (*self._problems_of_tensors(), *self._problems_of_module()):
            by_kind[kind].append(problem)
        lines = ["tms: nothing was loaded, because these do not match:"]
        for same in by_kind.values():
            more = len(same) - _MOST_LISTED_OF_A_KIND
            lines += same[:_MOST_LISTED_OF_A_KIND] + [f"and {more} more like that"] * (more > 0)
        if by_kind:
            raise ValueError("\n  ".join(lines))

    def _problems_of_tensors(self) -> Problems:
        own = {name for target in self.targets for name in target.names}
        reading = libraries.reading_of(self.module, own, self.stored)
        for name in reading.converted:
            yield "converted", f"{name}: its library converts this tensor; {_USE_ITS_LOADER}"
        sources = defaultdict(list)
        for stored, name in reading.names.items():
            sources[name].append(stored)
        missing = []
        for target in (target for target in self.targets if target.is_saved):
            if present := [stored for name in target.names for stored in sources.pop(name, ())]:
                target.source = present[0]
                yield from self._misfits(target, present)
            elif target.tensor.is_meta or (self.is_strict and target.names[0] in reading.needed):
                may_be_tied = target.tensor.is_meta and hasattr(self.module, "tie_weights")
                hint = "; if it is tied, call tie_weights() first" * may_be_tied
                yield "missing", f"{target.names[0]}: missing from the checkpoint{hint}"
            else:
                missing += target.names
        if not any(target.source for target in self.targets):
            yield "none", "the checkpoint has none of the module's tensors"
        left_out = {name: stored[0] for name, stored in sources.items() if name not in own}
        yield from self._problems_of_leaving_out(left_out, missing)

    def _misfits(self, target: Target, names: list[str]) -> Problems:
        first, tensor = self.stored[names[0]], target.tensor
        if parts_of(tensor):
            problem = f"the module has a {type(tensor).__name__}; {_USE_ITS_LOADER}"
        elif first.shape != tensor.shape:
            problem = (
                f"the checkpoint has shape {list(first.shape)} and the module {list(tensor.shape)}"
            )
        elif target.stays and tensor.dtype != target.dtype:
            problem = f"its library keeps it in {target.dtype}, and the module has {tensor.dtype}"
            problem += f"; {_USE_ITS_LOADER}"
        elif first.dtype != target.dtype and not (
            self.can_convert and torch.can_cast(first.dtype, target.dtype)
        ):
            problem = f"the checkpoint has {first.dtype} and the module {target.dtype}"
            problem += "; a paused load cannot convert it" * (not self.can_convert)
        elif others := [name for name in names[1:] if not _are_equal(first, self.stored[name])]:
            problem = f"the module ties it to {others[0]}, which differs in the checkpoint"
            problem += f"; {_USE_ITS_LOADER}"
        else:
            return
        yield "misfit", f"{names[0]}: {problem}"

    def _problems_of_leaving_out(self, left_out: dict[str, str], missing: list[str]) -> Problems:
        """`left_out` has the checkpoint's name for each name that the module lacks."""
        # Transformers lists the names that only older versions of a model had.
        obsolete = getattr(self.module, "_keys_to_ignore_on_load_unexpected", None) or ()
        quantized = {
            target.names[0].rpartition(".")[0]: target.source
            for target in self.targets
            if target.source and _may_be_quantized(self.stored[target.source], target)
        }
        layers = {_owners(name)[-1] for name in missing}
        incomplete = {owner for name in missing for owner in _owners(name)}
        renaming = {name for name, part in self._parts() if name in incomplete and _renames(part)}
        for name, stored in left_out.items():
            if any(re.search(pattern, name) for pattern in obsolete):
                continue
            if weight := next(filter(None, map(quantized.get, _owners(name))), None):
                yield "scale", f"{weight}: it may need {stored}, a scale; {_USE_ITS_LOADER}"
            elif _owners(name)[-1] in layers and _may_be_codes(self.stored[stored]):
                yield "codes", f"{stored}: it may be a quantized weight; {_USE_ITS_LOADER}"
            elif name.endswith(EXTRA_STATE) or renaming.intersection(_owners(name)):
                yield "custom", f"{stored}: the module's own code reads it; {_USE_ITS_LOADER}"
            elif self.is_strict:
                yield "unexpected", f"{stored}: unexpected; strict=False would leave it out"

    def _problems_of_module(self) -> Problems:
        for name, part in self._parts():
            for key in other_state_of(part).keys() - (set() if self.is_strict else {EXTRA_STATE}):
                problem = "this state is neither a parameter nor a buffer"
                yield "other", f"{joined(name, key)}: {problem}; {_USE_ITS_LOADER}"
        saved = {id(target.tensor) for target in self.targets if target.is_saved}
        for name, tensor in Search(attributes=True)(self.module):
            if tensor.is_meta and id(tensor) not in saved:
                problem = "this buffer is in no checkpoint, and would stay on the meta device"
                remedy = "build the module under accelerate.init_empty_weights(), which keeps it"
                yield "meta", f"{name}: {problem}; {remedy}"

    def _parts(self) -> Iterator[tuple[str, torch.nn.Module]]:
        for name, part in self.module.named_modules():
            yield WRAPPING.sub("", f"{name}.").removesuffix("."), part


def _owners(name: str) -> list[str]:
    """The names of the modules that a dotted name leads through."""
    steps = name.split(".")
    return [".".join(steps[:count]) for count in range(len(steps))]


def _renames(part: torch.nn.Module) -> bool:
    """Whether `load_state_dict` may take the module's tensors from other names."""
    return overrides(part, "_load_from_state_dict") or bool(part._load_state_dict_pre_hooks)


def _may_be_quantized(source: torch.Tensor, target: Target) -> bool:
    is_narrow = source.itemsize == 1 and source.dtype != torch.bool
    is_widened = not source.is_floating_point() and target.dtype.is_floating_point
    return source.dim() > 1 and (is_narrow or is_widened)


def _may_be_codes(source: torch.Tensor) -> bool:
    return source.dim() > 1 and (source.itemsize == 1 or not source.is_floating_point())


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(
        *(read_backup(tensor).reshape(-1).view(torch.uint8) for tensor in (first, second))
    )
