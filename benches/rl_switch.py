"""Times the whole switch in RL: from an optimizer's step to the generator's first token, and back.

It compares tms with plain torch ("baseline") and torch_memory_saver ("peer"), in one process and in
two. Each tool has processes of its own, and the tools take turns at each run, because the link's
speed drifts. With Adam's state, each tool takes about 25 GB of the GPU and 16 GB of RAM. Without a
GPU it runs only tms, on the CPU: try `--model tiny`.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from subprocess import PIPE

import torch

import report
import shapes
from rl_routes import ROUTES, Routes
from rl_sides import Generator, RemoteGenerator, Trainer, synchronize
from sampling import rss
from switch import environment_of
from tools import TOOLS, Tool

STATES = {"bf16": "bf16 weights", "adam": "fp32 and Adam"}
MODELS = {"bf16": "medium", "adam": "small"}
Row = dict[str, float]


def time_once(routes: Routes, is_remote: bool, has_room: bool) -> Row:
    trainer = routes.trainer
    trainer.step()
    state = trainer.checksum()
    weights = shapes.checksum(weight.bfloat16() for weight in trainer.weights)
    synchronize()
    start = time.monotonic()
    first_token = routes.there_remotely(has_room) if is_remote else routes.there(has_room)
    synchronize()
    there = time.monotonic()
    found = routes.remote.call("take_checksum") if is_remote else routes.generator.take_checksum()
    turn = time.monotonic()
    (routes.back_remotely if is_remote else routes.back)()
    synchronize()
    back = time.monotonic() - turn
    if (found, trainer.checksum()) != (weights, state):
        raise ValueError("the generator's or the trainer's bytes differ")
    seconds = {"first token": first_token - start, "there": there - start, "back": back}
    return {name: 1000 * value for name, value in seconds.items()}


def serve(name: str, state: str, model: str) -> None:
    """Times the route that each line of the input names, and prints a line of JSON for it."""
    remote, tool = RemoteGenerator(name, model), TOOLS[name]()
    generator = Generator(tool, model)
    routes = ROUTES[name](tool, Trainer(tool, model, state == "adam"), generator, remote)
    remote.call("set_buckets", [])  # It has started.
    before = rss()
    for line in sys.stdin:
        row = time_once(routes, *json.loads(line))
        print(json.dumps(row | {"RAM": (rss() - before) / 1e9}), flush=True)
    remote.close()


def measure(state: str, options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Row]]]:
    """Yields each route's medians by tool. Its first run pins and warms up, and does not count."""

    def start(tool: str) -> subprocess.Popen[str]:
        command = [sys.executable, *sys.argv, "--only", tool, state]
        environment = environment_of(tool, None)
        return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment, text=True)

    def run(tools: list[str], route: tuple[bool, bool]) -> list[Row]:
        for tool in tools:
            print(json.dumps(route), file=processes[tool].stdin, flush=True)
        return [answer(tool) for tool in tools]

    def answer(tool: str) -> Row:
        for line in processes[tool].stdout or ():
            if line.startswith('{"first token"'):
                return dict(json.loads(line))
        sys.exit(f"{tool} failed with {STATES[state]}")

    with ExitStack() as stack:
        processes = {tool: stack.enter_context(start(tool)) for tool in options.tools}
        for route in itertools.product([False, True], [True, False]):
            run(options.tools, route)
            runs = defaultdict[str, list[Row]](list)
            for tool in options.runs * options.tools:
                runs[tool] += run([tool], route)
            where = "two processes" if route[0] else "one process"
            label = f"{STATES[state]}, {where}, {'room' if route[1] else 'no room'}"
            yield label, {tool: medians(rows) for tool, rows in runs.items()}


def medians(rows: list[Row]) -> Row:
    return {step: median(row[step] for row in rows) for step in rows[0]}


def present(results: dict[str, dict[str, Row]]) -> None:
    def cells(label: str, tool: str) -> list[str]:
        totals = {name: row["there"] + row["back"] for name, row in results[label].items()}
        rivals = [total for name, total in totals.items() if name != "tms"]
        speedup = min(rivals) / totals[tool] if rivals and tool == "tms" else None
        row = results[label][tool]
        figures = row["first token"], row["there"], row["back"], totals[tool], row["RAM"]
        return [
            label,
            report.NAMES[tool],
            *map(report.show, figures),
            report.times_as_fast(speedup),
        ]

    heading = [
        "Milliseconds",
        "Tool",
        "First token",
        "There",
        "Back",
        "Both",
        "Host GB",
        "Speed-up",
    ]
    print(
        report.table(heading, (cells(label, tool) for label in results for tool in results[label]))
    )


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["medium", "small", "tiny"])
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument(
        "--tools", nargs="+", choices=ROUTES, default=list(ROUTES) if has_gpu else ["tms"]
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    Tool.device_type = "cuda" if has_gpu else "cpu"
    if options.only:
        tool, state = options.only
        serve(tool, state, options.model or MODELS[state])
        return
    for state in options.states:
        present(dict(measure(state, options)))


if __name__ == "__main__":
    main()
