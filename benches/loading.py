"""Times loading a checkpoint from a cold disk, the page cache and tmpfs, a process for each run.

It needs `pip install safetensors runai-model-streamer fastsafetensors instanttensor`.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch

import shapes

Tensors = dict[str, torch.Tensor]

SHARDS = 4
RESUMES = 3
SOURCES = {"cold": "Disk, cold", "cached": "Page cache", "tmpfs": "tmpfs"}


def files_in(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.safetensors")))


def with_tms(device: str) -> Callable[[Path], Tensors]:
    import tms

    return lambda folder: tms.load(folder, "model", device=device)


def with_safetensors(device: str) -> Callable[[Path], Tensors]:
    from safetensors.torch import load_file

    # On the CPU it only maps the file, so the clone is what reads it.
    return lambda folder: {
        name: tensor.clone() if device == "cpu" else tensor
        for file in files_in(folder)
        for name, tensor in load_file(file, device).items()
    }


def with_streamer(device: str) -> Callable[[Path], Tensors]:
    from runai_model_streamer import SafetensorsStreamer

    def load(folder: Path) -> Tensors:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(files_in(folder))
            return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}

    return load


def with_fastsafetensors(device: str) -> Callable[[Path], Tensors]:
    from fastsafetensors import fastsafe_open

    def load(folder: Path) -> Tensors:
        with fastsafe_open(files_in(folder), device=device, nogds=True) as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names}

    return load


def with_instanttensor(device: str) -> Callable[[Path], Tensors]:
    from instanttensor import safe_open

    def load(folder: Path) -> Tensors:
        with safe_open(files_in(folder), framework="pt", device=device) as opened:
            return dict(opened.tensors())

    return load


LOADERS = {
    "tms": with_tms,
    "tms, packed": with_tms,
    "safetensors": with_safetensors,
    "Run:ai Model Streamer": with_streamer,
    "fastsafetensors": with_fastsafetensors,
    "InstantTensor": with_instanttensor,
}


def checksum(tensors: Tensors) -> list[int]:
    return shapes.checksum(tensors[name] for name in sorted(tensors))


def run_here(tool: str, folder: Path, device: str, resumes: int) -> list[float]:
    """Returns the milliseconds of the load, and for tms those of each later resume."""
    load, times = LOADERS[tool](device), []
    expected = json.loads((folder / "checksum.json").read_text())
    torch.zeros(1, device=device).item()

    @contextmanager
    def timed() -> Iterator[None]:
        start = time.perf_counter()
        yield
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))

    with timed():
        tensors = load(folder)
    assert checksum(tensors) == expected
    if tool.startswith("tms"):
        import tms

        for _ in range(resumes):
            tms.pause("model")
            with timed():
                tms.resume("model")
        assert checksum(tensors) == expected
    return times


def write(model: str, folder: Path, device: str) -> None:
    """Writes the checkpoint into the folders `plain` and `packed`."""
    import tms

    shapes.fill(weights := shapes.allocate(model, device=device))
    tensors = {f"{number:04}": tensor for number, tensor in enumerate(weights)}
    shard_of = {name: f"model-{int(name) % SHARDS}.safetensors" for name in tensors}
    for kind, suffix in ("plain", ""), ("packed", ".packed"):
        (target := folder / kind).mkdir()
        for shard in set(shard_of.values()):
            part = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
            tms.save(part, target / (shard + suffix), packed=bool(suffix))
        (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
        (target / "checksum.json").write_text(json.dumps(checksum(tensors)))


def set_page_cache(folder: Path, *, is_warm: bool) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            if not is_warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while is_warm and file.read(1 << 24):
                pass


def run_once(tool: str, folder: Path, source: str, device: str) -> list[float]:
    folder /= "packed" if tool.endswith("packed") else "plain"
    if source != "tmpfs":
        set_page_cache(folder, is_warm=source == "cached")
    resumes = 0 if source == "cold" else RESUMES
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(run_here, tool, folder, device, resumes).result()


def measure(folder: Path, source: str, options: argparse.Namespace) -> list[str]:
    """Prints a row for each tool, and returns those that failed.

    The tools take turns at each run, because a disk's speed drifts.
    """
    runs, errors = defaultdict[str, list[list[float]]](list), dict[str, Exception]()
    for tool in options.runs * options.tools:
        try:
            runs[tool].append(run_once(tool, folder, source, options.device))
        except Exception as error:
            errors[tool] = error
    for tool in options.tools:
        if tool in errors:
            print(f"| {SOURCES[source]} | {tool} | {errors[tool]!r} | | |", flush=True)
            continue
        loads = [run[0] for run in runs[tool]]
        later = [sample for run in runs[tool] for sample in run[2:]]
        cells = f"{median(loads):,.0f} | {min(loads):,.0f} to {max(loads):,.0f}"
        resume = f"{median(later):,.0f}" if later else ""
        print(f"| {SOURCES[source]} | {tool} | {cells} | {resume} |", flush=True)
    return [f"{tool} ({source})" for tool in errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=shapes.SHAPES, default="half")
    parser.add_argument("--tools", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--disk", default="/var/tmp")
    parser.add_argument("--tmpfs", default="/dev/shm")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch"])

    card = "CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, {shapes.nbytes(options.model) / 1e9:.1f} GB, ms\n")
    print("| From | Tool | Load | Range | A later resume |\n| --- | --- | ---: | ---: | ---: |")
    failures = []
    with (
        tempfile.TemporaryDirectory(dir=options.disk) as disk,
        tempfile.TemporaryDirectory(dir=options.tmpfs) as tmpfs,
    ):
        write(options.model, Path(disk), options.device)
        if "tmpfs" in options.sources:
            shutil.copytree(disk, tmpfs, dirs_exist_ok=True)
        # The kernel marks a page as active in its first two reads, which would slow the first tool.
        for copy in 2 * list(Path(tmpfs).iterdir()):
            set_page_cache(copy, is_warm=True)
        for source in options.sources:
            failures += measure(Path(tmpfs if source == "tmpfs" else disk), source, options)
    if failures:
        sys.exit(f"These failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
