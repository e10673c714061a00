"""Which tags hold a model's tensors."""

from dataclasses import dataclass

from .._base.library import ops
from .._base.logs import warn
from .._base.table import name_text, size_text, table
from .._base.tensors import Named, Search, Tensors, by_name, plain_tensors, unwrapped
from .._copy.other_state import held_tensors

_MOST_NAMES_SHOWN = 10


@dataclass(frozen=True, repr=False)
class Coverage:
    """Where some tensors are, in bytes. Tied tensors count once. It prints as a table."""

    tags: dict[str, int]
    """The bytes in each tag."""
    untagged: dict[str, int]
    """By name, the tensors that are in no tag, and that no pause frees."""
    discarded: dict[str, int]
    """By name, the tensors whose contents a pause discards."""

    def __repr__(self) -> str:
        total = sum(self.tags.values()) + sum(self.untagged.values())

        def row(place: str, name: str, nbytes: int) -> list[str]:
            return [place, name_text(name), size_text(nbytes), f"{nbytes / (total or 1):.1%}"]

        rows = [["", "name", "size", "share"], *(row("tag", *entry) for entry in self.tags.items())]
        for place, sizes in ("in no tag", self.untagged), ("discarded by a pause", self.discarded):
            largest = sorted(sizes.items(), key=lambda item: -item[1])
            shown, rest = largest[:_MOST_NAMES_SHOWN], largest[_MOST_NAMES_SHOWN:]
            if rest:
                shown.append((f"and {len(rest):,} more", sum(nbytes for _, nbytes in rest)))
            rows += [row(place, *entry) for entry in shown or [("nothing", 0)]]
        return table(rows)


def coverage(tensors: Tensors) -> Coverage:
    """The bytes of `tensors` in each tag, and those that a pause would not free or would lose.

    A module's gradients count, and so do tensors that it holds as plain attributes.
    """
    search = Search(gradients=True, attributes=True, other_state=held_tensors)
    found = by_name(_dense(unwrapped(search(tensors))))
    return Coverage(*ops.coverage(found))


def _dense(tensors: Named) -> Named:
    """An embedding's gradient may be sparse."""
    for name, tensor in tensors:
        if tensor.is_sparse:
            yield f"{name}.indices", tensor._indices()
            yield f"{name}.values", tensor._values()
        else:
            yield name, tensor


def tag_of(tensor: Tensors) -> str | None:
    """The tag that holds a tensor's memory, or all of a module's parameters and buffers.

    If they are in several tags, or only some are in a tag, it warns and returns None.
    """
    parts = plain_tensors(tensor)
    tags = {ops.tag_of(part) for part in [part for part in parts if part.numel() > 0] or parts}
    if len(tags) <= 1:
        return next(iter(tags), None)
    places = sorted("no tag" if tag is None else f'tag "{tag}"' for tag in tags)
    warn(f"the tensors are split among {' and '.join(places)}; tms.coverage lists them")
    return None
