"""`tms pack` and `tms unpack`."""

import argparse
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from tms._library import ops
from tms._table import size_text

_PACKED = ".packed"


def pack(options: argparse.Namespace) -> None:
    _convert(options.source, _target(options.target), packed=True)


def unpack(options: argparse.Namespace) -> None:
    _convert(options.source, _target(options.target), packed=False)


def _target(typed: str) -> Path:
    if typed.endswith("/"):
        Path(typed).mkdir(parents=True, exist_ok=True)
    return Path(typed)


def _convert(source: Path, target: Path, *, packed: bool) -> None:
    if not source.is_dir():
        named = _renamed(target / source.name, packed) if target.is_dir() else target
        return _convert_file(source, named, packed)
    is_in_place = target.exists() and target.samefile(source)
    if (revision := source / "refs/main").is_file():
        source = source / "snapshots" / revision.read_text().strip()
    files = sorted(it for it in source.rglob("*") if not it.is_dir() and ".git" not in it.parts)
    checkpoints = list(filter(_is_checkpoint, files))
    if not checkpoints:
        raise ValueError(f"tms: {source} has no safetensors file")
    if not is_in_place:
        _convert_into(target, {it: it.relative_to(source) for it in files}, packed)
    elif any(it.is_symlink() for it in checkpoints):
        raise ValueError(f"tms: {source} has links, as the hub's cache does; name another target")
    else:
        for file in checkpoints:
            _convert_file(file, converted := _renamed(file, packed), packed)
            if converted != file:
                file.unlink()


def _convert_into(folder: Path, names: dict[Path, Path], packed: bool) -> None:
    """Other files are copied as they are. The folder gets a whole model, or stays as it was."""
    if folder.is_dir() and any(folder.iterdir()):
        raise ValueError(f"tms: {folder} is not empty, and its files could be overwritten")
    with ExitStack() as undo:
        for file, name in names.items():
            copy = _renamed(folder / name, packed) if _is_checkpoint(file) else folder / name
            for parent in reversed(copy.parents):
                if not parent.is_dir():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            undo.callback(copy.unlink, missing_ok=True)
            if _is_checkpoint(file):
                _convert_file(file, copy, packed)
            else:
                shutil.copyfile(file, copy)
        undo.pop_all()


def _renamed(file: Path, packed: bool) -> Path:
    return file.with_name(file.name.removesuffix(_PACKED) + _PACKED * packed)


def _is_checkpoint(file: Path) -> bool:
    return file.name.removesuffix(_PACKED).endswith(".safetensors") and file.name[:2] != "._"


def _convert_file(source: Path, target: Path, packed: bool) -> None:
    before = source.stat().st_size
    ops._convert_checkpoint(os.fsencode(source), os.fsencode(target), packed)
    print(f"{target}: {size_text(target.stat().st_size)}, from {size_text(before)}")
