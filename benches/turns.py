"""Times a hand-over between two processes against a swap inside one, in room for 1.1 models."""

import argparse
import multiprocessing
import time
import uuid
from collections.abc import Callable
from multiprocessing.connection import Connection
from statistics import median

import torch

import shapes
import tms

Use = Callable[[str, bool], float]

TURNS = 8


def start(options: argparse.Namespace, tags: str, group: str | None) -> Use:
    """Returns a function that uses a model, may change it, and returns the wait in milliseconds."""
    budget = 1.1 * shapes.nbytes(options.model)
    residency = tms.Residency(budget, device=options.device, shared=group)
    backup: tms.Backup = "disk" if options.device == "cpu" else "host"
    models, expected = {}, {}
    for tag in tags:
        with tms.region(tag, backup=backup, retain=True, device=options.device):
            models[tag] = shapes.allocate(options.model, device=options.device)
        shapes.fill(models[tag])
        expected[tag] = shapes.checksum(models[tag])
        tms.pause(tag)

    def use(tag: str, changes: bool) -> float:
        began = time.perf_counter()
        with residency.use(tag):
            waited = time.perf_counter() - began
            assert shapes.checksum(models[tag]) == expected[tag]
            if changes:
                shapes.fill(models[tag])
                expected[tag] = shapes.checksum(models[tag])
        return 1000 * waited

    return use


def serve(pipe: Connection, options: argparse.Namespace, tags: str, group: str | None) -> None:
    use = start(options, tags, group)
    pipe.send(None)
    while True:
        pipe.send(use(*pipe.recv()))


def measure(options: argparse.Namespace, owners: list[str], group: str | None) -> list[float]:
    """The waits for unchanged and changed models. Each owner has a model for each letter."""
    context, processes = multiprocessing.get_context("spawn"), []
    pipes: dict[str, Connection] = {}
    for tags in owners:
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, options, tags, group)))
        processes[-1].start()
        theirs.close()
        ours.recv()
        pipes |= dict.fromkeys(tags, ours)

    def use(tag: str, changes: bool) -> float:
        pipes[tag].send((tag, changes))
        return float(pipes[tag].recv())

    waits = [[use(tag, changes) for tag in "ab" * TURNS] for changes in (False, True)]
    for process in processes:
        process.kill()
        process.join()
    return [median(samples[2:]) for samples in waits]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=shapes.SHAPES, default="dense")
    parser.add_argument("--device", default="cuda:0")
    options = parser.parse_args()
    inside = measure(options, ["ab"], None)
    between = measure(options, ["a", "b"], str(uuid.uuid4()))
    card = "CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, {shapes.nbytes(options.model) / 1e9:.1f} GB each\n")
    print("| The model that leaves | One process, ms | Two processes, ms | Ratio | Target |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for label, one, two in zip(["Unchanged", "Changed"], inside, between, strict=True):
        print(f"| {label} | {one:,.0f} | {two:,.0f} | {two / one:.2f}x | 1.25x |")


if __name__ == "__main__":
    main()
