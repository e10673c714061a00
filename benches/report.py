"""Turns samples into Markdown tables and a chart. A figure is the median of its samples."""

import argparse
import json
from collections.abc import Iterable, Iterator
from operator import truediv
from pathlib import Path
from statistics import median
from typing import NamedTuple

import offload_report
import shapes

Samples = dict[str, list[float]]
Results = dict[str, dict[str, Samples]]


class Row(NamedTuple):
    label: str
    case: str
    steps: list[str]
    target: float | None = None
    """How many times faster than torch_memory_saver tms means to be."""
    charted: bool = False


ROWS = [
    Row("host backup: first pause", "host", ["first pause"], 8),
    Row("host backup: pause", "host", ["pause"], 8, charted=True),
    Row("host backup: first resume", "host", ["first resume"], 4.5),
    Row("host backup: resume", "host", ["resume"], 4.5, charted=True),
    Row("retained: first pause", "retained", ["first pause"], 6),
    Row("retained: pause, all changed", "retained", ["pause"], 1.3, charted=True),
    Row("retained: pause, 1% changed", "retained", ["pause, 1% changed"], 8),
    Row("retained: pause, unchanged", "retained", ["pause, unchanged"], 12, charted=True),
    Row("retained: resume", "retained", ["resume"], 1.3, charted=True),
    Row("retained: resume, straight after an unchanged pause", "retained", ["resume, unchanged"]),
    Row("swap, unchanged", "swap", ["unchanged"], 2.6, charted=True),
    Row("swap, outgoing changed", "swap", ["changed"], 2, charted=True),
    Row("discard: first pause + resume", "discard", ["first pause", "first resume"]),
    Row("discard: pause + resume", "discard", ["pause", "resume"], 1.5),
    Row("moe, discard: first pause + resume", "moe", ["first pause", "first resume"]),
    Row("moe, discard: pause + resume", "moe", ["pause", "resume"], 4),
    Row("small, disk: pause", "disk", ["pause"], 1.3),
    Row("small, disk: resume", "disk", ["resume"], 1.7),
]


class HandoverRow(NamedTuple):
    label: str
    case: str
    steps: list[str]
    rival_steps: list[str] | None = None
    """What the other tools do for the same result, if it is not the same steps."""
    speedup: float | None = None
    """How many times faster than torch_memory_saver tms means to be."""
    rate: float | None = None
    """How many GB of bf16 weights a second tms means to deliver."""


JOB = ["to the generator", "to the trainer"]
HANDOVER_ROWS = [
    HandoverRow("`copy_state`, retained backup", "handover", ["retained"], speedup=1.2),
    HandoverRow("`copy_state`, plain host backup", "handover", ["plain"], ["retained"], 1.2),
    HandoverRow("`copy_state`, fp32 into bf16", "handover", ["fp32"], speedup=1.2),
    HandoverRow("`copy_state`, disk backup", "handover-host", ["disk"]),
    HandoverRow("`read_backup(out=GPU)`, in a loop", "handover", ["loop"], ["retained"], 1.2),
    HandoverRow("`read_backup`, new host memory", "handover-host", ["new host memory"], rate=5),
    HandoverRow("`read_backup(out=host)`", "handover-host", ["existing host memory"], rate=5),
    HandoverRow("job: from a training step to a ready generator", "handover", JOB[:1]),
    HandoverRow("job: back to a resident trainer", "handover", JOB[1:]),
    HandoverRow("job: there and back", "handover", JOB),
]

NAMES = {"tms": "tms", "baseline": "baseline", "peer": "torch_memory_saver"}
FIRST_TOKEN = ["First token, milliseconds", "Resident", "tms: resume, then run", "tms: `overlap`"]
QUANTIZED_STEPS = ["pause", "raw pause", "resume", "raw resume", "pause, unchanged"]
SPEEDUPS = [f"Speed-up over {NAMES[tool]}" for tool in ("baseline", "peer")]


def figure(results: Results, case: str, tool: str, *steps: str) -> float | None:
    samples = results.get(case, {}).get(tool, {})
    is_measured = all(step in samples for step in steps)
    return sum(median(samples[step]) for step in steps) if is_measured else None


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heading, ["---", *["---:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def show(value: float | None) -> str:
    return "" if value is None else f"{value:,.{1 if value < 100 else 0}f}"


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part and whole else None


def times_as_fast(speedup: float | None) -> str:
    return f"{speedup:.2f}x" if speedup else ""


def goal(measured: float | None, target: float | None, unit: str) -> str:
    missed = " (missed)" if measured and target and measured < target else ""
    return f"{target}{unit}{missed}" if target else ""


def comparison(ours: float | None, baseline: float | None, peer: float | None) -> list[str]:
    """The cells under `NAMES` and `SPEEDUPS`."""
    speedups = ratio(baseline, ours), ratio(peer, ours)
    return [*map(show, (ours, baseline, peer)), *map(times_as_fast, speedups)]


def switch_rows(results: Results) -> Iterator[list[str]]:
    for row in (row for row in ROWS if row.case in results):
        ours, baseline, peer, raw = (
            figure(results, row.case, tool, *row.steps) for tool in (*NAMES, "raw")
        )
        target = goal(ratio(peer, ours), row.target, "x")
        yield [row.label, *comparison(ours, baseline, peer), target, show(raw)]


def handover_rows(results: Results) -> Iterator[list[str]]:
    for row in (row for row in HANDOVER_ROWS if row.case in results):
        ours = figure(results, row.case, "tms", *row.steps)
        baseline, peer = (
            figure(results, row.case, tool, *row.rival_steps or row.steps)
            for tool in ("baseline", "peer")
        )
        rate = None if row.steps[0] in JOB else ratio(shapes.nbytes("medium") / 1e6, ours)
        target = goal(ratio(peer, ours), row.speedup, "x") or goal(rate, row.rate, " GB/s")
        yield [row.label, *comparison(ours, baseline, peer), target, show(rate)]


def first_token_rows(results: Results) -> Iterator[list[str]]:
    for tokens, target in ((128, 1.3), (8192, 1.25)) if "first-token" in results else ():
        resident, in_turn, ours = (
            figure(results, "first-token", "tms", f"{step} {tokens}")
            for step in ("resident", "in turn", "overlapped")
        )
        theirs = figure(results, "first-token", "baseline", f"overlapped {tokens}")
        speedup = ratio(theirs, ours)
        times = map(show, (resident, in_turn, ours, theirs))
        yield [f"{tokens:,} tokens", *times, times_as_fast(speedup), goal(speedup, target, "x")]


def stand_in_rows(results: Results) -> Iterator[list[str]]:
    for row in [*ROWS, Row("a copy from zero-copy views", "handover", ["retained"], 1)]:
        ours, theirs = (
            figure(results, row.case, rival, *row.steps) for rival in ("stand-in", "peer")
        )
        if ours and theirs and row.target:
            yield [row.label, show(ours), f"{theirs / ours:.2f}x", f"{row.target}x"]


def ratio_rows(results: Results) -> Iterator[list[str]]:
    def row(label: str, part: float | None, whole: float | None, target: str) -> list[list[str]]:
        return [[label, f"{part / whole:.3f}", target]] if part and whole else []

    def first(case: str, name: str) -> float | None:
        return results.get(case, {}).get("tms", {}).get(name, [None])[0]

    dense = shapes.nbytes("dense")
    yield from row(
        "device memory freed / live bytes", first("discard", "bytes freed"), dense, ">= 0.99"
    )
    yield from row(
        "host RAM held / live bytes", first("retained", "bytes of RAM"), dense, "<= 0.73"
    )
    for step in "pause", "resume":
        ours, link = (figure(results, "noise", "tms", label) for label in (step, f"raw {step}"))
        yield from row(f"random bytes, retained: {step} / raw copy", ours, link, "<= 1.05")
    for where, target in ("inside", "<= 1.1"), ("outside", "<= 1.03"):
        ours, theirs = (figure(results, "allocate", "tms", place) for place in (where, "torch"))
        yield from row(
            f"`torch.empty` and free {where} a region / torch alone", ours, theirs, target
        )

    overlapped, resume, resident, tick = (
        figure(results, "first-token", "tms", step)
        for step in ("overlapped 8192", "resume", "resident 8192", "slowest tick")
    )
    floor = max(resume or 0, resident or 0)
    yield from row("first token of 8,192 / the longer of its parts", overlapped, floor, "<= 1.07")
    if "decode" in (steps := results.get("first-token", {}).get("tms", {})):
        # Each step is compared with its neighbour, because the host's speed drifts.
        cost = median(map(truediv, steps["decode with overlap"], steps["decode"]))
        yield from row("a resident decode step with `overlap` / without", cost, 1, "<= 1.01")
    yield from row("another thread's slowest tick during switches, ms", tick, 1, "< 20")

    for name, label in ("all", "time"), ("bytes of RAM", "RAM"):
        many, few = (figure(results, "scale", count, name) for count in ("100000", "10000"))
        yield from row(f"{label} for 100,000 tensors / 10,000", many, few, "about 10")


def quantized_rows(results: Results) -> Iterator[list[str]]:
    for kind, samples in results.get("8-bit", {}).items():
        times = [show(median(samples[step])) for step in QUANTIZED_STEPS]
        yield [kind, *times, f"{2 * samples['bytes of RAM'][0] / shapes.nbytes('dense'):.3f}"]


def pin_rows(results: Results) -> Iterator[list[str]]:
    for way, samples in results.get("pin", {}).items():
        times = [show(median(samples[step])) for step in ("pin", "copy")]
        yield [way, *times, f"{samples['bytes of RAM'][0] / 2**20:,.0f}"]


def tables(results: Results) -> Iterator[str]:
    compared = [*NAMES.values(), *SPEEDUPS, "Target"]
    for heading, rows in [
        (["Milliseconds", *compared, "raw copy"], switch_rows),
        (["Hand-over, milliseconds", *compared, "tms, GB/s delivered"], handover_rows),
        ([*FIRST_TOKEN, "baseline", "Speed-up", "Target"], first_token_rows),
        (offload_report.HEADING, lambda results: offload_report.rows(results.get("offload", {}))),
        (["Ratio", "Measured", "Target"], ratio_rows),
        (["Through the stand-in", "Milliseconds", "Speed-up", "Target"], stand_in_rows),
        (["8 GB in 8 bits, milliseconds", *QUANTIZED_STEPS, "RAM / weights"], quantized_rows),
        (["3 GiB", "Pin, ms", "Copy to the GPU, ms", "Extra RSS, MiB"], pin_rows),
    ]:
        if lines := list(rows(results)):
            yield table(heading, lines)


def draw(results: Results, title: str, path: Path) -> None:
    """Each case has a scale of its own, since some take fifty times as long as others."""
    from matplotlib import patches, pyplot

    panels: dict[str, list[Row]] = {}
    for row in (row for row in ROWS if row.charted and row.case in results):
        panels.setdefault(row.case, []).append(row)
    if not panels:
        raise SystemExit("The chart needs one of the cases host, retained, swap and offload.")
    heights = [len(rows) for rows in panels.values()]
    colours = {"tms": "#1f6feb", "baseline": "#d29922", "peer": "#a8b1bb"}
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tms"})
    chart = pyplot.figure(figsize=(8, 1.4 + 0.65 * sum(heights)), layout="constrained")
    column = chart.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, rows in zip(column, panels.values(), strict=True):
        for index, row in enumerate(rows):
            times = {tool: figure(results, row.case, tool, *row.steps) for tool in NAMES}
            measured = {tool: time for tool, time in times.items() if time}
            for rank, (tool, time) in enumerate(measured.items()):
                place = index + 0.28 * (rank - (len(measured) - 1) / 2)
                bar = axes.barh(place, time, 0.28, color=colours[tool])
                axes.bar_label(bar, [show(time)], padding=3, fontsize=8)
        axes.set_yticks(range(len(rows)), [row.label for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    column[0].set_title(title)
    column[-1].set_xlabel("milliseconds for 16.1 GB of bf16 weights")
    keys = [patches.Patch(color=colours[tool], label=name) for tool, name in NAMES.items()]
    chart.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    chart.savefig(path, metadata={"Date": None})


def present(results: Results, title: str, chart: Path | None) -> None:
    print(title, *tables(results), sep="\n\n", flush=True)
    if chart and "offload" in results:
        offload_report.draw(results["offload"], title, chart.with_name("offload.svg"))
    if chart and results.keys() != {"offload"}:
        draw(results, title, chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "samples", nargs="+", type=Path, help="files from `switch.py --samples`; later ones win"
    )
    parser.add_argument("--chart", type=Path, help="draw the main rows into this SVG file")
    options = parser.parse_args()
    runs, results = [json.loads(path.read_text()) for path in options.samples], Results()
    for run in runs:
        for case, tools in run["results"].items():
            results.setdefault(case, {}).update(tools)
    present(results, "; ".join(sorted({run["title"] for run in runs})), options.chart)


if __name__ == "__main__":
    main()
