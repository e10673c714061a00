"""`tms pack` and `tms unpack`."""

import argparse
import os
import shutil
from pathlib import Path

from tms._library import ops
from tms._table import size_text


def pack(options: argparse.Namespace) -> None:
    _convert(options.source, options.target, packed=True)


def unpack(options: argparse.Namespace) -> None:
    _convert(options.source, options.target, packed=False)


def _convert(source: Path, target: Path, *, packed: bool) -> None:
    """A folder's other files are copied as they are, so that the result is a whole model."""
    if not source.is_dir():
        return _convert_file(source, target / source.name if target.is_dir() else target, packed)
    files = sorted(it for it in source.rglob("*") if not it.is_dir() and ".git" not in it.parts)
    if not any(map(_is_checkpoint, files)):
        raise ValueError(f"tms: {source} has no safetensors file")
    for file in files:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if _is_checkpoint(file):
            _convert_file(file, copy, packed)
        elif not (copy.exists() and copy.samefile(file)):
            shutil.copyfile(file, copy)


def _is_checkpoint(file: Path) -> bool:
    return file.suffix == ".safetensors" and not file.name.startswith("._")


def _convert_file(source: Path, target: Path, packed: bool) -> None:
    before = source.stat().st_size
    ops._convert_checkpoint(os.fsencode(source), os.fsencode(target), packed)
    print(f"{target}: {size_text(target.stat().st_size)}, from {size_text(before)}")
