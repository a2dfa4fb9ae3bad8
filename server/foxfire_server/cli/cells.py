"""Reads the cells of a table as numbers, and refuses those that could mean two things."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from foxfire.dtypes import Array

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>")
_WORDS = {"true": "1", "false": "0", "inf": "inf", "-inf": "-inf", "infinity": "inf", "-infinity": "-inf"}
_GROUPING = "' \u00a0\u202f\u2019"
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d{{1,4}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_AS_PYTHON = {mark: str.maketrans(mark, ".", other + _GROUPING) for mark, other in (".,", ",.")}


class Cell(NamedTuple):
    text: str
    line: int
    column: str | int

    def fault(self, cause: str) -> ValueError:
        return ValueError(f"line {self.line}, column {self.column!r}: {self.text!r:.80} {cause}")


def _number(text: str, mark: str) -> str | None:
    """As Python writes it, if it is a number where `mark` is the decimal mark."""
    text = text.lower().replace("\u2212", "-")
    return text.translate(_AS_PYTHON[mark]) if _NUMBERS[mark].fullmatch(text) else _WORDS.get(text)


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def looks_numeric(text: str) -> bool:
    return bool(_number(text, ".") or _number(text, ","))


def decimal_mark(cells: Iterable[Cell], separator: str) -> str:
    """The first number that can be read in only one way decides for the file."""
    doubtful = None
    for cell in cells:
        with_point, with_comma = _number(cell.text, "."), _number(cell.text, ",")
        if (with_point is None) != (with_comma is None):
            return "." if with_point else ","
        # Semicolons are what spreadsheets write where a point groups thousands.
        if with_point != with_comma and (separator == ";" or "," in cell.text):
            doubtful = doubtful or cell
    if doubtful:
        raise doubtful.fault("may have decimals or thousands; save it with commas between fields and plain numbers")
    return "."


def to_array(cells: Sequence[Cell], dtype: np.dtype[Any], mark: str) -> Array:
    if dtype.kind == "O":
        return np.array([cell.text for cell in cells], object)
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array([_whole(cell, mark, low, high) for cell in cells], dtype)
    exact = np.array([math.nan if is_missing(cell.text) else float(_read(cell, mark)) for cell in cells])
    with np.errstate(over="ignore"):
        values = exact.astype(dtype)
    for index in np.flatnonzero(np.isinf(values)).tolist():
        if cells[index].text.lower() not in _WORDS:
            raise cells[index].fault(f"is too large for {dtype}")
    return values


def _read(cell: Cell, mark: str) -> str:
    if (number := _number(cell.text, mark)) is not None:
        return number
    if looks_numeric(cell.text):
        raise cell.fault(f"does not have the decimal mark {mark!r} of the numbers before it")
    raise cell.fault("is not a number" if cell.text else "is empty, which only a float or a string may be")


def _whole(cell: Cell, mark: str, low: int, high: int) -> int:
    number = Decimal(_read(cell, mark))
    if not low <= number <= high or number != number.to_integral_value():
        raise cell.fault(f"is not a whole number from {low} to {high}")
    return int(number)
