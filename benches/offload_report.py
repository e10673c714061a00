"""The tables and the chart of the offload benchmark."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from offloading import BUDGETS

Samples = dict[str, list[float]]

TOOLS = {"tms": "#1f6feb", "baseline": "#d29922", "accelerate": "#a8b1bb"}
HEADING = ["Offload", *TOOLS, "Baseline / tms", "tms / resident", "Target"]
TARGETS = {
    "128 tokens at 4.0": "1.3x the baseline",
    "128 tokens at 10.0": "2x the baseline",
    "128 tokens at 13.5": "within 1.8x of resident",
    "8192 tokens at 13.5": "within 1.15x of resident",
}
_STEPS = {
    "128 tokens": "128 tokens, ms",
    "8192 tokens": "8,192 tokens, ms",
    "decode": "decode, tokens/s",
    "graph": "decode in a graph, tokens/s",
    "bytes held": "GB held",
}


def _figure(case: dict[str, Samples], tool: str, step: str, budget: object) -> float | None:
    samples = case.get(tool, {}).get(f"{step} at {budget}")
    return median(samples) if samples else None


def rows(case: dict[str, Samples]) -> Iterator[list[str]]:
    def shown(step: str, value: float | None) -> str:
        if value and step in ("decode", "graph", "bytes held"):
            value = value / 1e9 if step == "bytes held" else 1000 / value
        return f"{value:,.1f}" if value else ""

    for step, label in _STEPS.items() if case else ():
        resident = _figure(case, "tms", step, "resident")
        for budget in (*BUDGETS, "resident"):
            ours, theirs, _ = figures = [_figure(case, tool, step, budget) for tool in TOOLS]
            pairs = (theirs, ours), (ours, resident)
            ratios = [f"{part / whole:.2f}x" if part and whole else "" for part, whole in pairs]
            target = TARGETS.get(f"{step} at {budget}", "")
            yield [
                f"{label} at {budget}",
                *(shown(step, figure) for figure in figures),
                *ratios,
                target,
            ]


def draw(case: dict[str, Samples], title: str, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tms"})
    chart, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for tool, colour in TOOLS.items():
        times = {budget: _figure(case, tool, "128 tokens", budget) for budget in BUDGETS}
        speeds = {budget: 1000 / time for budget, time in times.items() if time}
        if speeds:
            axes.plot(list(speeds), list(speeds.values()), "o-", color=colour, label=tool)
    if resident := _figure(case, "tms", "128 tokens", "resident"):
        axes.axhline(1000 / resident, color="black", linestyle=":", label="resident")
    axes.set(title=title, xlabel="budget in GB, for 16.1 GB of bf16 weights", ylim=0)
    axes.set_ylabel("passes of 128 tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    chart.savefig(path, metadata={"Date": None})
