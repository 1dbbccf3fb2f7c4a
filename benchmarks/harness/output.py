"""Figures as text, Markdown tables and SVG bar charts."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple


def figure(value: float) -> str:
    """Three significant digits, which is more than two runs agree on."""
    return f"{float(f'{value:.3g}'):,.10g}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, padded so that it also reads in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


class Bar(NamedTuple):
    label: str
    value: float
    low: float
    high: float
    highlighted: bool


def bar_chart(panels: Mapping[str, Sequence[Bar]]) -> str:
    """A panel for each title, each on its own scale from zero. A whisker spans `low` to `high`."""
    left, span, row = 100, 480, 20
    shapes, y = [], 8
    for title, bars in panels.items():
        y += row
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        scale = span / max(bar.high for bar in bars)
        for bar in bars:
            y += row
            low, high = left + bar.low * scale, left + bar.high * scale
            width, fill = bar.value * scale, "#2563eb" if bar.highlighted else "#b6bdc8"
            shapes += [
                f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(bar.label)}</text>',
                f'<rect x="{left}" y="{y - 12}" width="{width:.1f}" height="15" fill="{fill}"/>',
                f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="black"/>',
                f'<text x="{high + 6:.1f}" y="{y}">{figure(bar.value)}</text>',
            ]
        y += row // 2
    size = f'width="{left + span + 80}" height="{y + 8}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
