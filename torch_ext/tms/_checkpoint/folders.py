"""Replacing the checkpoint in a folder, so that every loader then reads all of the new one."""

import ctypes
import filecmp
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .interrupts import run_to_its_end

HIDDEN = ".tms-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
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
        with tempfile.TemporaryDirectory(prefix=HIDDEN, dir=folder) as name:
            yield (staging := folder / Path(name).name)
            names = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
            for file, target in ((staging / relative, folder / relative) for relative in names):
                make_folders(target.parent, undo)
                if target.exists():
                    shutil.copymode(target, file)
                _sync(file)
            undo.pop_all()
            run_to_its_end(lambda _: _commit(folder.resolve(), staging.name, names))


def make_folders(folder: Path, undo: ExitStack) -> None:
    for parent in reversed((folder, *folder.parents)):
        if not parent.is_dir():
            parent.mkdir()
            undo.callback(parent.rmdir)


def require_no_rival(file: Path) -> None:
    """Refuses a folder in which some loader would read another checkpoint rather than `file`."""
    names = {path.name for path in file.parent.iterdir()} if file.parent.is_dir() else set()
    rivals = set(filter(_READ_BY_LOADERS.fullmatch, names))
    if not file.name.startswith("adapter_model"):
        rivals |= names & {"adapter_config.json", "model_index.json"}
    if rivals := rivals - {file.name, *(path.name for path in _sharded_form(file))}:
        raise ValueError(
            f"tms: {file.parent} has {', '.join(sorted(rivals))}, which a loader could read in "
            f"place of the new {file.name}. Delete that, or save to another folder"
        )


def require_no_index(file: Path) -> None:
    """Refuses a file that some loaders would pass over for a sharded checkpoint of its name."""
    if (index := file.with_name(f"{file.name}.index.json")).exists():
        raise ValueError(
            f"tms: some loaders would read {index} in place of the new {file.name}. "
            "Save to the folder, which replaces the shards"
        )


def _sharded_form(file: Path) -> list[Path]:
    """The index and then the shards of an older checkpoint that has the name of `file`."""
    stem, is_weights, _ = file.name.partition(".safetensors")
    if not is_weights or not file.parent.is_dir():
        return []
    shard = re.compile(rf"{re.escape(stem)}-\d+-of-\d+\.safetensors(\.packed)?")
    shards = (path for path in file.parent.iterdir() if shard.fullmatch(path.name))
    return [file.with_name(f"{stem}.safetensors.index.json"), *shards]


def _commit(folder: Path, staging: str, names: list[Path]) -> None:
    """Several renames are not atomic. So meanwhile the folder's path leads to a twin made of links,
    which has all the new files. The folder itself comes back, since it may be a working directory.
    """
    changes = [name for name in names if _differs(folder / name, folder / staging / name)]
    with ExitStack() as stack:
        renamed = folder
        if len(changes) > 1:
            # A mount point or a network file system allows no exchange.
            with suppress(OSError):
                renamed = _exchange_for_twin(folder, staging, names, stack)
        _move_in(renamed, staging, names)


def _exchange_for_twin(folder: Path, staging: str, names: list[Path], undo: ExitStack) -> Path:
    """Returns the path at which the folder itself now is."""
    twin = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix=HIDDEN, dir=folder.parent)))
    shutil.copytree(folder, twin, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
    _move_in(twin, staging, names)
    _exchange(folder, twin)
    undo.callback(_exchange, folder, twin)
    return twin


def _differs(old: Path, new: Path) -> bool:
    if ".safetensors" in new.name:
        return any(path.exists() for path in (old, *_sharded_form(old)))
    return old.is_file() and not filecmp.cmp(old, new, shallow=False)


def _exchange(first: Path, second: Path) -> None:
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    if ctypes.CDLL(None, use_errno=True).renameat2(*paths, _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(first))


def _move_in(folder: Path, staging: str, names: list[Path]) -> None:
    # Freeing a replaced file's blocks takes long, so an open descriptor puts it off until the end.
    with ExitStack() as old_files:
        for name in names:
            if (target := folder / name).is_file():
                old_files.callback(os.close, os.open(target, os.O_PATH))
                if target.name == "README.md":
                    continue  # The model card may be the user's own work.
            (folder / staging / name).replace(target)
        for stale in (path for name in names for path in _sharded_form(folder / name)):
            stale.unlink(missing_ok=True)
    for parent in {(folder / name).parent for name in names}:
        _sync(parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
