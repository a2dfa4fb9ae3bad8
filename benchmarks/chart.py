"""A bar chart of speed ratios, as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

_COLOURS = ("#2a9d6f", "#3f6fb5", "#d98a2b", "#9a5bb5")
_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 720, 170, 50, 62, 13, 10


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
