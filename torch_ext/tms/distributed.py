"""Pausing, resuming and swapping on all ranks or on none."""

from collections.abc import Callable

import torch.distributed as dist

from ._base.arguments import Tags, tag_names
from ._base.rendezvous import Rendezvous, kind_of
from ._inspection import queries
from ._switching import switching
from ._switching.switching import Report

__all__ = ["pause", "resume", "swap"]

_Sides = tuple[list[str], list[str]]
"""The tags to pause, and the tags to resume."""


def pause(
    *tags: Tags, group: "dist.ProcessGroup | None" = None, timeout: float | None = None
) -> Report:
    """`tms.pause` on every rank of `group`, each with its own tags, or on none.

    If one rank fails, all raise the same error and resume what they paused; what was discarded by
    then is lost. Every rank must make every call. They agree through the group's store, which needs
    no GPU memory. A wait for the others ends after `timeout` seconds, by default the store's, and a
    rank that arrives later fails too.
    """
    return _switch(
        "pause",
        lambda: (_named_or_all(tags), []),
        lambda leaving, _: switching.pause(leaving),
        Rendezvous(group, timeout),
    )


def resume(
    *tags: Tags, group: "dist.ProcessGroup | None" = None, timeout: float | None = None
) -> Report:
    """`tms.resume` on every rank of `group`. If one fails, all pause again and raise its error."""
    return _switch(
        "resume",
        lambda: ([], _named_or_all(tags)),
        lambda _, arriving: switching.resume(arriving),
        Rendezvous(group, timeout),
    )


def swap(
    pause: Tags = (),
    resume: Tags = (),
    *,
    group: "dist.ProcessGroup | None" = None,
    timeout: float | None = None,
) -> Report:
    """`tms.swap` on every rank of `group`. If one fails, all swap back and raise its error."""
    return _switch(
        "swap",
        lambda: (tag_names(pause), tag_names(resume)),
        switching.swap,
        Rendezvous(group, timeout),
    )


def _named_or_all(tags: tuple[Tags, ...]) -> list[str]:
    return tag_names(*tags) if tags else queries.tags()


def _switch(
    verb: str,
    read_sides: Callable[[], _Sides],
    do: Callable[[list[str], list[str]], Report],
    rendezvous: Rendezvous,
) -> Report:
    def plan() -> tuple[_Sides, _Sides]:
        """The switch, and the swap that would undo it."""
        leaving, arriving = read_sides()
        if both := [tag for tag in leaving if tag in arriving]:
            raise ValueError(f'tms: tag "{both[0]}" is on both sides of the swap')
        resident = [tag for tag in leaving if not queries.is_paused(tag)]
        return (leaving, arriving), (list(filter(queries.is_paused, arriving)), resident)

    # Nothing is discarded until every rank is here, with tags that it knows.
    there, back = rendezvous.agree(verb, plan)
    try:
        return rendezvous.agree(verb, lambda: do(*there))
    except BaseException as error:
        failure = error
    try:
        rendezvous.agree(f"undo its {verb}", lambda: switching.swap(*back))
    except Exception as second:
        raise kind_of(failure)(f"{failure}\nThe ranks may now differ. {second}") from failure
    raise failure
