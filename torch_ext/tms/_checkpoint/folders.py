"""Replacing the checkpoint in a folder, so that every loader then reads all of the new one."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .interrupts import run_to_its_end

_READ_BY_LOADERS = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)(\.\w+)?(-\d+-of-\d+)?"
    r"(\.\w+)?\.(safetensors|bin)(\.packed|\.index(\.\w+)?\.json)?",
    re.IGNORECASE,
)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder, whose files move into `folder` once they are all on the disk."""
    with ExitStack() as undo:
        make_folders(folder, undo)
        with tempfile.TemporaryDirectory(prefix=".tms-", dir=folder) as name:
            yield (staging := Path(name))
            files = {
                it: folder / it.relative_to(staging) for it in staging.rglob("*") if it.is_file()
            }
            for file, target in files.items():
                make_folders(target.parent, undo)
                if target.exists():
                    shutil.copymode(target, file)
                _sync(file)
            undo.pop_all()
            run_to_its_end(lambda _: _commit(files))


def make_folders(folder: Path, undo: ExitStack) -> None:
    for parent in reversed((folder, *folder.parents)):
        if not parent.is_dir():
            parent.mkdir()
            undo.callback(parent.rmdir)


def require_no_rival(file: Path) -> None:
    """Refuses a folder in which some loader would read another checkpoint rather than `file`."""
    names = {it.name for it in file.parent.iterdir()} if file.parent.is_dir() else set()
    rivals = set(filter(_READ_BY_LOADERS.fullmatch, names))
    if not file.name.startswith("adapter_model"):
        rivals |= names & {"adapter_config.json"}
    if rivals := rivals - {file.name, *(it.name for it in _sharded_form(file))}:
        raise ValueError(
            f"tms: {file.parent} has {', '.join(sorted(rivals))}, which a loader could read in "
            f"place of the new {file.name}. Delete that, or save to another folder"
        )


def _sharded_form(file: Path) -> list[Path]:
    """The index and then the shards of an older checkpoint that has the name of `file`."""
    stem, is_weights, _ = file.name.partition(".safetensors")
    if not is_weights or not file.parent.is_dir():
        return []
    shard = re.compile(rf"{re.escape(stem)}-\d+-of-\d+\.safetensors(\.packed)?")
    shards = (it for it in file.parent.iterdir() if shard.fullmatch(it.name))
    return [file.with_name(f"{stem}.safetensors.index.json"), *shards]


def _commit(files: dict[Path, Path]) -> None:
    # Freeing a replaced file's blocks takes long, so an open descriptor puts it off until the end.
    with ExitStack() as old_files:
        for file, target in files.items():
            if target.is_file():
                old_files.callback(os.close, os.open(target, os.O_PATH))
                if target.name == "README.md":
                    continue  # The model card may be the user's own work.
            file.replace(target)
        for stale in (it for target in files.values() for it in _sharded_form(target)):
            stale.unlink(missing_ok=True)
    for folder in {target.parent for target in files.values()}:
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
