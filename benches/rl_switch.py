"""Times the whole switch in RL: from an optimizer's step to the generator's first token, and back.

It compares tms with plain torch ("baseline") and torch_memory_saver ("peer"), in one process and in
two. Without a GPU it runs only tms, on the CPU: try `--model tiny`.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from statistics import median

import torch

import report
import shapes
from rl_routes import ROUTES, Routes
from rl_sides import Generator, RemoteGenerator, Trainer, synchronize
from sampling import rss
from switch import environment_of
from tools import TOOLS, Tool

STATES = {"bf16": "bf16 weights", "adam": "fp32 and Adam"}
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


def measure(name: str, state: str, options: argparse.Namespace) -> None:
    """Prints a line of JSON for each route. Its first run pins and warms up, and does not count."""
    remote, tool = RemoteGenerator(name, options.model), TOOLS[name]()
    generator = Generator(tool, options.model)
    routes = ROUTES[name](tool, Trainer(tool, options.model, state == "adam"), generator, remote)
    remote.call("set_buckets", [])  # It has started.
    before = rss()
    for is_remote, has_room in itertools.product([False, True], [True, False]):
        runs = [time_once(routes, is_remote, has_room) for _ in range(1 + options.runs)][1:]
        row = {step: median(run[step] for run in runs) for step in runs[0]}
        processes = "two processes" if is_remote else "one process"
        label = f"{STATES[state]}, {processes}, {'room' if has_room else 'no room'}"
        print(json.dumps([label, row | {"RAM": (rss() - before) / 1e9}]), flush=True)
    remote.close()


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
    parser.add_argument("--model", choices=["medium", "small", "tiny"], default="medium")
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument(
        "--tools", nargs="+", choices=ROUTES, default=ROUTES if has_gpu else ["tms"]
    )
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    Tool.device_type = "cuda" if has_gpu else "cpu"
    if options.only:
        measure(options.only[0], options.only[1], options)
        return

    results: dict[str, dict[str, Row]] = {}
    failures = []
    for state, tool in itertools.product(options.states, options.tools):
        command = [sys.executable, *sys.argv, "--only", tool, state]
        try:
            environment = environment_of(tool, None)
            output = subprocess.check_output(command, env=environment, text=True)
        except subprocess.CalledProcessError as error:
            output = error.output or ""
            failures.append(f"{state}: {tool}")
        for line in (line for line in output.splitlines() if line.startswith('["')):
            label, row = json.loads(line)
            results.setdefault(label, {})[tool] = row
    present(results)
    if failures:
        sys.exit(f"These failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
