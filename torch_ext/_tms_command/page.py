"""Draws a trace as one HTML page that loads nothing and runs nothing."""

import bisect
import html
from collections.abc import Iterator
from typing import Any

from tms._base.table import name_text, size_text

WIDTH, HEIGHT, LEFT, TOP = 860, 110, 76, 10

STYLE = """
body { font: 14px system-ui, sans-serif; color: #1f2328; max-width: 960px; margin: 2em auto; }
h2 { font-size: 15px; margin: 1.2em 0 0; overflow-wrap: anywhere; }
small, text { color: #59636e; fill: #59636e; font-size: 12px; font-weight: normal; }
line { stroke: #d1d9e0; }
.key { display: inline-block; width: 12px; height: 12px; margin: 0 4px -1px 12px; }
.resident { fill: #b6d4fe; background: #b6d4fe; }
.live { fill: #1f6feb; background: #1f6feb; }
.paused { fill: #fff1c2; background: #fff1c2; }
.mark { stroke: #bf8700; }
"""


def _panel(series: dict[str, Any], micros: int) -> Iterator[str]:
    points = series["points"]
    peak = max(1, *(max(point[1:]) for point in points))
    floor = TOP + HEIGHT

    def x(time: float) -> float:
        return round(LEFT + WIDTH * time / micros, 1)

    yield f'<svg viewBox="0 0 {LEFT + WIDTH + 24} {floor + 22}" role="img">'
    ends = [*series["resumes"], micros]
    for start in series["pauses"]:
        width = x(ends[bisect.bisect_left(series["resumes"], start)]) - x(start)
        place = f'x="{x(start)}" y="{TOP}" width="{width:.1f}" height="{HEIGHT}"'
        yield f'<rect class="paused" {place}><title>paused at {start / 1e6:.3f} s</title></rect>'
        yield f'<line class="mark" x1="{x(start)}" x2="{x(start)}" y1="{TOP}" y2="{floor}"/>'
    for name, column in ("resident", 2), ("live", 1):
        steps = "".join(f"H{x(p[0])}V{floor - HEIGHT * p[column] / peak:.1f}" for p in points)
        yield f'<path class="{name}" d="M{LEFT} {floor}{steps}H{x(micros)}V{floor}Z"/>'
    for y, size in (TOP, peak), (floor, 0):
        yield f'<line x1="{LEFT}" x2="{x(micros)}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{size_text(size)}</text>'
    for time in (micros * fifth / 5 for fifth in range(6)):
        yield f'<text x="{x(time)}" y="{floor + 16}" text-anchor="middle">{time / 1e6:.3g} s</text>'
    yield "</svg>"


def page(name: str, timeline: dict[str, Any]) -> str:
    title = html.escape(f"tms: {name_text(name)}")
    keys = {"live": "in tensors", "resident": "resident but idle", "paused": "paused"}
    legend = "".join(f'<span class="key {key}"></span>{label}' for key, label in keys.items())
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f"<style>{STYLE}</style><h1>{title}</h1>",
        f"<p>{timeline['events']:,} events; each tag has its own scale. {legend}</p>",
    ]
    for tag, series in timeline["tags"].items():
        peak = size_text(max(point[1] for point in series["points"]))
        note = f"<small>peak in tensors: {peak}; pauses: {len(series['pauses'])}</small>"
        parts.append(f"<h2>{html.escape(name_text(tag) or '(no tag)')} {note}</h2>")
        parts.extend(_panel(series, max(timeline["micros"], 1)))
    return "\n".join([*parts, "</html>\n"])
