"""`tms pack` and `tms unpack`."""

import argparse
import os
import shutil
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
    """A folder's other files are copied as they are, so that the result is a whole model."""
    if not source.is_dir():
        named = _renamed(target / source.name, packed) if target.is_dir() else target
        return _convert_file(source, named, packed)
    is_in_place = target.exists() and target.samefile(source)
    if (revision := source / "refs/main").is_file():
        source = source / "snapshots" / revision.read_text().strip()
    files = sorted(it for it in source.rglob("*") if not it.is_dir() and ".git" not in it.parts)
    if not any(map(_is_checkpoint, files)):
        raise ValueError(f"tms: {source} has no safetensors file")
    if is_in_place and any(it.is_symlink() for it in filter(_is_checkpoint, files)):
        raise ValueError(f"tms: {source} has links, as the hub's cache does; name another target")
    if not is_in_place and target.is_dir() and any(target.iterdir()):
        raise ValueError(f"tms: {target} is not empty, and its files could be overwritten")
    for file in files:
        copy = file if is_in_place else target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if _is_checkpoint(file):
            _convert_file(file, converted := _renamed(copy, packed), packed)
            if is_in_place and converted != file:
                file.unlink()
        elif not is_in_place:
            shutil.copyfile(file, copy)


def _renamed(file: Path, packed: bool) -> Path:
    return file.with_name(file.name.removesuffix(_PACKED) + _PACKED * packed)


def _is_checkpoint(file: Path) -> bool:
    return file.name.removesuffix(_PACKED).endswith(".safetensors") and file.name[:2] != "._"


def _convert_file(source: Path, target: Path, packed: bool) -> None:
    before = source.stat().st_size
    ops._convert_checkpoint(os.fsencode(source), os.fsencode(target), packed)
    print(f"{target}: {size_text(target.stat().st_size)}, from {size_text(before)}")
