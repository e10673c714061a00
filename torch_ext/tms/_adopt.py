"""Changing what a pause does to tensors that exist already."""

from types import EllipsisType

from ._arguments import Backup, backup_name, tag_name
from ._library import ops
from ._logs import logged, warn
from ._overlap import tensors_have_moved
from ._tensors import Search, Tensors, plain_tensors, unwrapped


@logged
def adopt(
    module_or_tensors: Tensors,
    tag: str,
    *,
    backup: Backup | EllipsisType = ...,
    retain: bool | None = None,
) -> None:
    """Move a module, an optimizer's state, a pipeline or any other tensors into `tag`.

    Their addresses change, this once. Views and tied weights stay tied. Call it again to pick up
    new parts.

    Args:
        backup: As for `region`. By default, tensors that are in `tag` stay as they are, and the
            others get the backup that the tag's tensors have, or else keep their own.
        retain: As for `region`. By default it goes with the backup.
    """
    tag = tag_name(tag)
    search = Search(gradients=True, on_stateless=lambda: _warn_of_stateless_optimizer(tag))
    found = [tensor for _, tensor in unwrapped(search(module_or_tensors))]
    tensors = [tensor for tensor in found if not tensor.is_meta]
    ops.adopt(
        tensors,
        tag,
        None if backup is ... else backup_name(backup),
        None if retain is None else bool(retain),
    )
    tensors_have_moved(tensors)
    if found and not tensors:
        warn(f'nothing joined tag "{tag}", because the tensors are on the meta device')


def _warn_of_stateless_optimizer(tag: str) -> None:
    warn(
        f'an optimizer has no state yet, so nothing of it joined tag "{tag}"; '
        "adopt it after its first step"
    )


def keep(module_or_tensors: Tensors) -> None:
    """Have pauses back these up in host RAM although their region discards."""
    tensors = plain_tensors(module_or_tensors, gradients=True)
    ops.keep(tensors)
    if tensors and not any(map(ops.tag_of, tensors)):
        warn("none of the tensors is in a tag, so there is nothing to keep")
