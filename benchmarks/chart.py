"""Draws the .json results of benchmarks.speed as a bar chart in SVG."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import click

from benchmarks.models import MODELS

_COLOURS = ("#2a9d6f", "#3f6fb5", "#d98a2b", "#9a5bb5")
_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 760, 210, 50, 62, 13, 10


def speed_chart(results: Sequence[Mapping[str, Any]]) -> str:
    """Each group's geometric mean, and then its cases from the fastest to the slowest."""
    counts = sorted({result["threads"] for result in results})
    groups: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        model = MODELS[result["model"]]
        label = f"{model.name} {result['case']}" if len(model.cases) > 1 else model.name
        groups[model.group][label][result["threads"]] = result["ratios"]["onnxruntime"]
    rows = {}
    for group, cases in groups.items():
        if lacking := [label for label, ratios in cases.items() if len(ratios) < len(counts)]:
            raise click.ClickException(f"{lacking[0]} was not timed with each of {counts} threads")
        bars = {label: [ratios[count] for count in counts] for label, ratios in cases.items()}
        rows[f"{group.upper()}, mean of {len(bars)}"] = [
            *map(statistics.geometric_mean, zip(*bars.values(), strict=True))
        ]
        rows |= sorted(bars.items(), key=lambda bar: -bar[1][0])
    series = [f"{count} thread{'s' * (count > 1)}" for count in counts]
    return bar_chart("Speed relative to ONNX Runtime (longer is faster)", series, rows)


def bar_chart(title: str, series: Sequence[str], rows: Mapping[str, Sequence[float]]) -> str:
    """Each row has one bar for each of `series`. A dashed line marks a ratio of one."""
    most = math.ceil(2 * max(1, *(value for values in rows.values() for value in values))) / 2
    scale = (_WIDTH - _LEFT - _RIGHT) / most
    pitch = len(series) * _BAR + _GAP
    bottom = _TOP + len(rows) * pitch
    parts = [_text(16, 24, title, 'font-size="15" font-weight="bold"')]
    for index, name in enumerate(series):
        parts += [_bar(_LEFT + 110 * index, 36, 12, index), _text(_LEFT + 110 * index + 18, 46, name)]
    for row, (label, values) in enumerate(rows.items()):
        top = _TOP + row * pitch
        parts.append(_text(_LEFT - 8, top + len(series) * _BAR / 2 + 4, label, 'text-anchor="end"'))
        for index, value in enumerate(values):
            y = top + index * _BAR
            parts.append(_bar(_LEFT, y, value * scale, index))
            parts.append(_text(_LEFT + max(value, 1) * scale + 5, y + 10, f"{value:.2f}", 'font-size="11"'))
    parity = _LEFT + scale
    parts.append(f'<path d="M{parity:.1f} {_TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="4 3"/>')
    parts.append(_text(parity, bottom + 14, "same speed", 'text-anchor="middle"'))
    size = f'width="{_WIDTH}" height="{bottom + 26}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _bar(x: float, y: float, width: float, series: int) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 1}" fill="{_COLOURS[series % len(_COLOURS)]}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'


@click.command(help=__doc__)
@click.argument("saved", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--output", type=Path, default="docs/speed.svg", show_default=True)
def main(saved: Sequence[Path], output: Path) -> None:
    output.write_text(speed_chart([result for path in saved for result in json.loads(path.read_bytes())["results"]]))


if __name__ == "__main__":
    main()
