"""A partition plan as an SVG picture: a box for each partition, and an arrow for each dependency."""

from collections import Counter
from html import escape

from foxfire.host.devices.spec import describe_size
from foxfire.report import Report
from foxfire_server.cli.common import printable

_WIDTH, _HEIGHT, _GAP, _LINE_CHARACTERS = 300, 82, 36, 40
_COLOURS = ("#d5efe3", "#d8e4f7", "#fbe8cd", "#ead9f2", "#f7d9d9", "#e8e8e8")


def draw_plan(report: Report) -> str:
    corners = _lay_out(report)
    operators: list[Counter[str]] = [Counter() for _ in report.partitions]
    for node in report.nodes:
        if node.partition is not None:
            operators[node.partition][node.op_type] += 1
    groups = list(dict.fromkeys(partition.devices for partition in report.partitions))
    arrows, boxes = [], []
    for index, (partition, (x, y)) in enumerate(zip(report.partitions, corners, strict=True)):
        arrows += [_arrow(corners[earlier], (x, y)) for earlier in partition.depends_on]
        lines = [
            f"{index}: {' or '.join(partition.devices)}",
            f"{operators[index].total()} nodes, {describe_size(partition.memory_bytes)}",
            ", ".join(f"{count} {op_type}" for op_type, count in operators[index].most_common()),
        ]
        boxes.append(_box(x, y, lines, _COLOURS[groups.index(partition.devices) % len(_COLOURS)]))
    width = max((x for x, _ in corners), default=0) + _WIDTH + 2 * _GAP
    height = max((y for _, y in corners), default=0) + _HEIGHT + _GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/><marker id="tip" markerWidth="8" '
        'markerHeight="8" refX="8" refY="4" orient="auto"><path d="M0 0L8 4L0 8z"/></marker>'
    )
    return "\n".join([head, *arrows, *boxes, "</svg>\n"])


def _lay_out(report: Report) -> list[tuple[int, int]]:
    """Each partition goes in the row below its last dependency, so those in one row can run side by side."""
    rows: list[int] = []
    filled: Counter[int] = Counter()
    corners = []
    for partition in report.partitions:
        row = 1 + max((rows[earlier] for earlier in partition.depends_on), default=-1)
        corners.append((_GAP + filled[row] * (_WIDTH + _GAP), _GAP + row * (_HEIGHT + _GAP)))
        rows.append(row)
        filled[row] += 1
    return corners


def _arrow(start: tuple[int, int], end: tuple[int, int]) -> str:
    (x0, y0), (x1, y1) = start, end
    if y1 - y0 == _HEIGHT + _GAP:
        path = f"M{x0 + _WIDTH // 2} {y0 + _HEIGHT}L{x1 + _WIDTH // 2} {y1}"
    else:  # Round the boxes in between.
        lane = x0 + _WIDTH + _GAP // 2
        path = f"M{x0 + _WIDTH} {y0 + _HEIGHT // 2}H{lane}V{y1 - _GAP // 2}H{x1 + _WIDTH - _GAP}V{y1}"
    return f'<path d="{path}" fill="none" stroke="#222" marker-end="url(#tip)"/>'


def _box(x: int, y: int, lines: list[str], colour: str) -> str:
    parts = [f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="{colour}" stroke="#555"/>']
    for row, line in enumerate(map(printable, lines)):
        shown = line if len(line) <= _LINE_CHARACTERS else f"{line[: _LINE_CHARACTERS - 3]}..."
        weight = "normal" if row else "bold"
        parts.append(f'<text x="{x + 12}" y="{y + 24 + 21 * row}" font-weight="{weight}">{escape(shown)}</text>')
    return f"<g><title>{escape(printable('; '.join(lines)))}</title>{''.join(parts)}</g>"
