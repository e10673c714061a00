"""Keeping the backups of tags that were paused before `retain_cpu_backup` was turned on.

The original reads that setting at the resume. tms decides at the pause, because only a retained
backup is worth pinning. So such a tag is paused and resumed a second time, which makes the backup
that its next pause would have made.
"""

import tms

_late: set[str] = set()


def turn(is_on: bool) -> None:
    _late.clear()
    if is_on:
        _late.update(filter(_is_all_paused_in_ram, tms.tags()))


def resume(tags: list[str]) -> None:
    late = [tag for tag in tags if tag in _late and _is_all_paused_in_ram(tag)]
    tms.resume(tags)
    _late.difference_update(tags)
    if dropped := [tag for tag in late if not tms.stats(tag)["host_bytes"]]:
        tms.pause(dropped)
        tms.resume(dropped)


def _is_all_paused_in_ram(tag: str) -> bool:
    """A second pause would discard a resident tensor that has no backup."""
    stats = tms.stats(tag)
    return stats["host_bytes"] > 0 and stats["paused_bytes"] == stats["live_bytes"] > 0
