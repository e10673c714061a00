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


def run_here(tool: str, folder: Path, device: str) -> list[float]:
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

        for _ in range(RESUMES):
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


def measure(tool: str, folder: Path, source: str, options: argparse.Namespace) -> list[list[float]]:
    folder /= "packed" if tool.endswith("packed") else "plain"
    runs = []
    for _ in range(options.runs):
        if source != "tmpfs":
            set_page_cache(folder, is_warm=source == "Page cache")
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            runs.append(process.submit(run_here, tool, folder, options.device).result())
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=shapes.SHAPES, default="half")
    parser.add_argument("--tools", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--disk", default="/var/tmp")
    parser.add_argument("--tmpfs", default="/dev/shm")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch"])

    card = "CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, {shapes.nbytes(options.model) / 1e9:.1f} GB, ms\n")
    print("| From | Tool | Load | A resume, from the second on |\n| --- | --- | ---: | ---: |")
    failures = []
    with (
        tempfile.TemporaryDirectory(dir=options.disk) as disk,
        tempfile.TemporaryDirectory(dir=options.tmpfs) as tmpfs,
    ):
        write(options.model, Path(disk), options.device)
        shutil.copytree(disk, tmpfs, dirs_exist_ok=True)
        # The kernel marks a page as active in its first two reads, which would slow the first tool.
        for copy in 2 * list(Path(tmpfs).iterdir()):
            set_page_cache(copy, is_warm=True)
        for source, folder in ("Disk, cold", disk), ("Page cache", disk), ("tmpfs", tmpfs):
            for tool in options.tools:
                try:
                    runs = measure(tool, Path(folder), source, options)
                except Exception as error:
                    print(f"| {source} | {tool} | {error!r} | |", flush=True)
                    failures.append(f"{tool} ({source})")
                    continue
                later = [sample for run in runs for sample in run[2:] if source != "Disk, cold"]
                load, resume = median(run[0] for run in runs), later and f"{median(later):,.0f}"
                print(f"| {source} | {tool} | {load:,.0f} | {resume or ''} |", flush=True)
    if failures:
        sys.exit(f"These failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
