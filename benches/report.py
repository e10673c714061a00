"""Turns samples into Markdown tables and a chart. A figure is the median of its samples."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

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


def figure(results: Results, case: str, tool: str, *steps: str) -> float | None:
    samples = results.get(case, {}).get(tool)
    return sum(median(samples[step]) for step in steps) if samples else None


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heading, ["---", *["---:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def show(value: float | None) -> str:
    return "" if value is None else f"{value:,.{1 if value < 100 else 0}f}"


def switch_row(results: Results, row: Row) -> list[str]:
    times = [figure(results, row.case, tool, *row.steps) for tool in ("tms", "peer", "to", "raw")]
    speedup = times[1] / times[0] if times[0] and times[1] else None
    missed = " (missed)" if speedup and row.target and speedup < row.target else ""
    ratios = [f"{speedup:.2f}x" if speedup else "", f"{row.target}x{missed}" if row.target else ""]
    return [row.label, *map(show, times), *ratios]


def stand_in_rows(results: Results) -> Iterator[list[str]]:
    for row in ROWS:
        ours, theirs = (figure(results, row.case, it, *row.steps) for it in ("stand-in", "peer"))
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
        ours, link = (figure(results, "noise", "tms", it) for it in (step, f"raw {step}"))
        yield from row(f"random bytes, retained: {step} / raw copy", ours, link, "<= 1.05")
    for where, target in ("inside", "<= 1.1"), ("outside", "<= 1.03"):
        ours, theirs = (figure(results, "allocate", "tms", it) for it in (where, "torch"))
        yield from row(
            f"`torch.empty` and free {where} a region / torch alone", ours, theirs, target
        )

    for name, label in ("all", "time"), ("bytes of RAM", "RAM"):
        many, few = (figure(results, "scale", count, name) for count in ("100000", "10000"))
        yield from row(f"{label} for 100,000 tensors / 10,000", many, few, "about 10")


def pin_rows(results: Results) -> Iterator[list[str]]:
    for way, samples in results["pin"].items():
        times = [show(median(samples[step])) for step in ("pin", "copy")]
        yield [way, *times, f"{samples['bytes of RAM'][0] / 2**20:,.0f}"]


def tables(results: Results) -> Iterator[str]:
    tools = ["tms", "torch_memory_saver", '`.to("cpu")`', "raw copy"]
    rows = (switch_row(results, row) for row in ROWS if row.case in results)
    yield table(["Milliseconds", *tools, "Speed-up", "Target"], rows)
    yield table(["Ratio", "Measured", "Target"], ratio_rows(results))
    if through := list(stand_in_rows(results)):
        yield table(["Through the stand-in", "Milliseconds", "Speed-up", "Target"], through)
    if "pin" in results:
        yield table(
            ["3 GiB", "Pin, ms", "Copy to the GPU, ms", "Extra RSS, MiB"], pin_rows(results)
        )


def draw(results: Results, title: str, path: Path) -> None:
    from matplotlib import pyplot

    rows = [row for row in ROWS if row.charted and row.case in results]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tms"})
    chart, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    series = [("tms", "tms", "#1f6feb", -0.2), ("peer", "torch_memory_saver", "#a8b1bb", 0.2)]
    for tool, label, colour, offset in series:
        times = [figure(results, row.case, tool, *row.steps) or 0 for row in rows]
        places = [index + offset for index in range(len(rows))]
        bars = axes.barh(places, times, 0.4, label=label, color=colour)
        axes.bar_label(bars, [show(time) for time in times], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set(xlabel="milliseconds for 16.1 GB of bf16 weights", title=title)
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    chart.savefig(path, metadata={"Date": None})
