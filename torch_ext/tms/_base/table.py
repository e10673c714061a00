"""Sizes, names and tables as text."""

from collections.abc import Sequence


def size_text(nbytes: float) -> str:
    for shift, unit in (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if nbytes >= 1 << shift:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes:.0f} B"


def name_text(name: str) -> str:
    return name if name.isprintable() else repr(name)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first two columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{'<' if n < 2 else '>'}{width}}}" for n, width in enumerate(widths))
    return "\n".join(layout.format(*row) for row in rows)
