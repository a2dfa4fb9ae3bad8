"""Writes rows of cards as SVG, from the top down. The font is monospaced, so that lines can be wrapped by counting."""

import colorsys
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from foxfire_server.cli.common import printable

GAP = 28
_PADDING, _LINE, _HEAD, _CHARACTER = 10, 16, 26, 7.3
_MOST_LINES, _MOST_PARAGRAPHS = 8, 10
_INDENT = "  "
# Between words but for a count and its noun, between the parts of a path, and before a named dimension.
_BREAKS = re.compile(r"(?<![ \d])(?= )|(?= \w+\[)|(?<=\w/)|(?<=,)(?=[a-z])")
_GREY = "#e6e6e6"


@dataclass(frozen=True)
class Card:
    """`above` is what enters it, and stands above a rule."""

    heading: str
    lines: Sequence[str]
    colours: Sequence[str] = (_GREY,)
    above: Sequence[str] = ()
    is_dashed: bool = False


def device_colour(index: int) -> str:
    """Steps of the golden angle keep any number of hues apart."""
    channels = colorsys.hls_to_rgb((0.58 + 0.382 * index) % 1, 0.78, 0.7)
    return "#" + "".join(f"{round(255 * each):02x}" for each in channels)


class Canvas:
    def __init__(self, width: int) -> None:
        self._width = width
        self._parts: list[str] = []
        self._y = 0.0
        self._last: tuple[float, float] | None = None  # The middle of the latest card's lower edge.

    def title(self, heading: str, summary: str) -> None:
        self._text(0, 14, _cut(heading, self._width * 12 / 20), 'font-size="20" font-weight="bold"')
        self._text(0, 36, summary)
        self._y = 48

    def key(self, colour: str, meaning: str) -> None:
        self._rect(0, self._y, 14, 14, f'fill="{colour}" stroke="#555"')
        self._text(22, self._y + 11, _cut(meaning, self._width - 22))
        self._y += _LINE + 4

    def band(self, colours: Sequence[Sequence[str]]) -> None:
        """The whole plan at a glance, with a slice for each partition."""
        if len(colours) > 1:
            width = self._width / len(colours)
            for index, each in enumerate(colours):
                self._stripes(index * width, self._y + 4, width, 14, each)
            self._y += 18
        self._y += _PADDING

    def row(self, cards: Sequence[Card], columns: int) -> None:
        """Arrows lead from each card to the next, in reading order."""
        width, top = (self._width + GAP) / columns - GAP, self._y
        texts = [
            [[line for each in _few(part) for line in _wrap(each, width)] for part in (card.above, card.lines)]
            for card in cards
        ]
        height = _HEAD + max(sum(len(part) * _LINE + _PADDING for part in parts if part) for parts in texts) + 2
        if self._last is not None:
            self._arrow(f"M{self._last[0]:g} {self._last[1]:g}V{top - GAP * 0.6:g}H{width / 2:g}V{top:g}")
        for index, (card, (above, lines)) in enumerate(zip(cards, texts, strict=True)):
            x = index * (width + GAP)
            if index:
                self._arrow(f"M{x - GAP:g} {top + _HEAD / 2:g}H{x:g}")
            self._card(card, x, width, height, above, lines)
            self._last = x + width / 2, top + height
        self._y += height + GAP

    def svg(self) -> str:
        width, height = self._width + 2 * GAP, round(self._y + GAP)
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            'font-family="monospace" font-size="12"><rect width="100%" height="100%" fill="white"/><marker id="tip" '
            'markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto"><path d="M0 0L8 4L0 8z"/></marker>'
            f'<g transform="translate({GAP} {GAP})">'
        )
        return "\n".join([head, *self._parts, "</g></svg>\n"])

    def _card(self, card: Card, x: float, width: float, height: float, above: list[str], lines: list[str]) -> None:
        tooltip = "\n".join(map(printable, [card.heading, *card.above, *card.lines]))
        self._parts.append(f"<g><title>{escape(tooltip)}</title>")
        self._stripes(x, self._y, width, _HEAD, card.colours)
        dashes = ' stroke-dasharray="5 3"' if card.is_dashed else ""
        self._rect(x, self._y, width, height, f'fill="white" fill-opacity="0" stroke="#555"{dashes}')
        self._text(x + _PADDING, self._y + 17, _cut(card.heading, width - 2 * _PADDING), 'font-weight="bold"')
        y = self._y + _HEAD
        for line in above:
            self._text(x + _PADDING, y := y + _LINE, line, 'fill="#444"')
        if above:
            self._rect(x, y := y + _PADDING, width, 1, 'fill="#ccc"')
        for line in lines:
            self._text(x + _PADDING, y := y + _LINE, line)
        self._parts.append("</g>")

    def _stripes(self, x: float, y: float, width: float, height: float, colours: Sequence[str]) -> None:
        for index, colour in enumerate(colours):
            self._rect(x + index * width / len(colours), y, width / len(colours), height, f'fill="{colour}"')

    def _rect(self, x: float, y: float, width: float, height: float, style: str) -> None:
        self._parts.append(f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" {style}/>')

    def _text(self, x: float, y: float, text: str, style: str = "") -> None:
        self._parts.append(f'<text x="{x:g}" y="{y:g}" xml:space="preserve" {style}>{escape(text)}</text>')

    def _arrow(self, path: str) -> None:
        self._parts.append(f'<path d="{path}" fill="none" stroke="#222" marker-end="url(#tip)"/>')


def _few(paragraphs: Sequence[str]) -> Sequence[str]:
    """The card's tooltip has them all."""
    if len(paragraphs) <= _MOST_PARAGRAPHS + 1:
        return paragraphs
    return [*paragraphs[:_MOST_PARAGRAPHS], f"and {len(paragraphs) - _MOST_PARAGRAPHS} more"]


def _cut(text: str, width: float) -> str:
    text, most = printable(text), int(width / _CHARACTER)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _wrap(paragraph: str, width: float) -> list[str]:
    most, lines = int((width - 2 * _PADDING) / _CHARACTER), [""]
    for piece in _BREAKS.split(printable(paragraph)):
        if lines[-1] and len(lines[-1] + piece) > most:
            lines.append(_INDENT + piece.lstrip())
        else:
            lines[-1] += piece
        while len(lines[-1]) > most and len(lines) <= _MOST_LINES:
            lines[-1:] = lines[-1][:most], _INDENT + lines[-1][most:]
        if len(lines) > _MOST_LINES:
            return [*lines[:_MOST_LINES], f"{_INDENT}…"]
    return lines
