"""`tms pack` and `tms unpack`."""

import argparse
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tms._base.library import ops
from tms._base.table import size_text
from tms._checkpoint.folders import HIDDEN, make_folders
from tms._checkpoint.interrupts import run_job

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
    files = sorted(_files_in(source, ()))
    checkpoints = list(filter(_is_checkpoint, files))
    for folder in {file.parent for file in files}:
        ops._require_all_shards(os.fsencode(folder))
    if not checkpoints:
        raise ValueError(f"tms: {source} has no safetensors file")
    if not is_in_place:
        _convert_into(target, {file: file.relative_to(source) for file in files}, packed)
    elif any(file.resolve() != source.resolve() / file.relative_to(source) for file in checkpoints):
        raise ValueError(f"tms: {source} has links, as the hub's cache does; name another target")
    else:
        for file in checkpoints:
            _convert_in_place(file, packed)


def _files_in(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """It follows links, and leaves out git's files and what a crashed save has left behind."""
    if folder.resolve() in ancestors:
        raise ValueError(f"tms: {folder} is a link to a folder that it is in")
    for path in folder.iterdir():
        if path.name == ".git" or path.name.startswith(HIDDEN):
            continue
        yield from _files_in(path, (*ancestors, folder.resolve())) if path.is_dir() else [path]


def _convert_in_place(file: Path, packed: bool) -> None:
    """Also after Ctrl-C the folder has one of the two forms, since with both it would not load."""
    converted = _renamed(file, packed)
    if converted != file and converted.exists():
        raise ValueError(f"tms: both {file} and {converted} exist; delete one")
    try:
        _convert_file(file, converted, packed)
    finally:
        if converted != file and converted.exists():
            file.unlink()


def _convert_into(folder: Path, names: dict[Path, Path], packed: bool) -> None:
    """Other files are copied as they are. The folder gets a whole model, or stays as it was."""
    if folder.is_dir() and any(folder.iterdir()):
        raise ValueError(f"tms: {folder} is not empty, and its files could be overwritten")
    with ExitStack() as undo:
        for file, name in names.items():
            copy = _renamed(folder / name, packed) if _is_checkpoint(file) else folder / name
            make_folders(copy.parent, undo)
            undo.callback(copy.unlink, missing_ok=True)
            if _is_checkpoint(file):
                _convert_file(file, copy, packed)
            else:
                shutil.copy(file, copy)
        undo.pop_all()


def _original_name(file: Path) -> str:
    return file.stem if file.suffix.lower() == _PACKED else file.name


def _renamed(file: Path, packed: bool) -> Path:
    return file.with_name(_original_name(file) + _PACKED * packed)


def _is_checkpoint(file: Path) -> bool:
    return _original_name(file).lower().endswith(".safetensors") and file.name[:2] != "._"


def _convert_file(source: Path, target: Path, packed: bool) -> None:
    before = source.stat().st_size
    run_job(ops._begin_converting(os.fsencode(source), os.fsencode(target), packed))
    print(f"{target}: {size_text(target.stat().st_size)}, from {size_text(before)}")
