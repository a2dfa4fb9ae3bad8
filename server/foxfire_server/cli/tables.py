"""Reads a CSV file as the inputs of a tabular model: by the columns' names, or all of them in order for one input."""

import csv
import io
import math
import re
import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import click

from foxfire.dtypes import Array, ValueSpec, describe_tensor, numpy_type
from foxfire.host.binder import list_names
from foxfire_server.cli.cells import Cell, decimal_mark, is_missing, looks_numeric, to_array
from foxfire_server.cli.common import printable

# The comma is last, since it also stands inside the numbers of files that use another.
_SEPARATORS = "\t;|,"
_ROWS_SEARCHED = 50
_SUMMARIES = ("total", "totals", "subtotal", "grand total", "sum", "average")


class _Row(NamedTuple):
    line: int
    texts: list[str]


def read_table(path: Path, specs: Sequence[ValueSpec]) -> dict[str, Array]:
    """A value for each of `specs` that is required. A fault is a ValueError."""
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text")
    heads = {each: list(islice(_rows(text, each, strict=False), _ROWS_SEARCHED)) for each in _SEPARATORS}
    if not any(heads.values()):
        raise ValueError("it is empty")
    tensors = [spec for spec in specs if spec.declared.kind == "tensor"]
    required = [spec for spec in tensors if spec.required] or tensors
    if not required:
        raise ValueError("the model has no tensor input left for its columns")
    keys = {_key(spec.name) for spec in tensors if _width(spec) in (1, None)}

    def matches(row: _Row) -> int:
        return len(keys.intersection(map(_key, row.texts)))

    separator, header = max(
        ((separator, row) for separator, rows in heads.items() for row in rows),
        key=lambda found: (matches(found[1]), -found[1].line, len(found[1].texts)),
    )
    # A free width takes the whole table, even if a column happens to have the input's name.
    if matches(header) and (len(required) > 1 or _width(required[0]) == 1):
        return _by_name(header, [row for row in _rows(text, separator) if row.line > header.line], tensors, separator)
    separator = next((each for each, rows in heads.items() if _usual_width(rows) > 1), ",")
    if len(required) > 1:
        names, first = list_names(spec.name for spec in required), list_names(heads[separator][0].texts)
        raise ValueError(f"expected a header that names the inputs {names}; its first row is {first}")
    return {required[0].name: _in_order(list(_rows(text, separator)), required[0], separator)}


def _rows(text: str, separator: str, *, strict: bool = True) -> Iterator[_Row]:
    """Without the empty ones. A lone "" is not empty: it is how a single column writes a missing value."""
    lines = io.StringIO(text).readlines() if strict else list(islice(io.StringIO(text), 20 * _ROWS_SEARCHED))
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 1
    try:
        for fields in reader:
            texts = [field.strip() for field in fields]
            if any(texts) or lines[line - 1].strip() == '""':
                yield _Row(line, texts)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {line}: {error}; check its quotes") from None


def _key(name: str) -> str:
    """Converters put _ for what an identifier cannot hold, and people vary the case."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def _width(spec: ValueSpec) -> int | None:
    """How many values an input takes from each row, if that is fixed."""
    sizes = [dim for dim in (spec.shape or ())[1:] if isinstance(dim, int)]
    return math.prod(sizes) if spec.shape is not None and len(sizes) == len(spec.shape[1:]) else None


def _usual_width(rows: Sequence[_Row]) -> int:
    return max(statistics.multimode(len(row.texts) for row in rows), default=0)


def _by_name(header: _Row, rows: list[_Row], specs: Sequence[ValueSpec], separator: str) -> dict[str, Array]:
    exact: dict[str, list[int]] = {}
    alike: dict[str, list[int]] = {}
    names = {spec.name for spec in specs}
    for index, title in enumerate(header.texts):
        (exact.setdefault(title, []) if title in names else alike.setdefault(_key(title), [])).append(index)
    columns: dict[ValueSpec, list[int]] = {}
    for spec in specs:
        found = exact.get(spec.name) or alike.pop(_key(spec.name), [])
        if len(found) > 1:
            raise ValueError(f"columns {found[0] + 1} and {found[1] + 1} both name the input {spec.name!r}")
        if found:
            columns[spec] = found
    missing = [spec for spec in specs if spec.required and spec not in columns]
    if len(missing) == 1 and (_width(missing[0]) or 0) > 1:
        taken = {indices[0] for indices in columns.values()}
        free = [index for index in _data_columns(header.texts, rows) if index not in taken]
        columns[missing[0]] = _features(missing[0], free, header.texts, rows)
    elif missing:
        wanted = list_names(spec.name for spec in missing)
        raise ValueError(f"it has no column for {wanted}; its columns are {list_names(header.texts)}")
    return _gather(header.texts, rows, columns, separator)


def _in_order(rows: list[_Row], spec: ValueSpec, separator: str) -> Array:
    header, rows = _split_header(rows, spec)
    if header is None:
        titles = [""] * _usual_width(rows)
        free = [index for index in range(len(titles)) if index < (_width(spec) or 0) or _has_values(rows, index)]
    else:
        titles, free = header.texts, _data_columns(header.texts, rows)
    return _gather(titles, rows, {spec: _features(spec, free, titles, rows)}, separator)[spec.name]


def _data_columns(titles: list[str], rows: Sequence[_Row]) -> list[int]:
    """A first column without a name is the index that pandas and R write."""
    return [index for index, title in enumerate(titles) if title or (index and _has_values(rows, index))]


def _features(spec: ValueSpec, free: list[int], titles: list[str], rows: Sequence[_Row]) -> list[int]:
    """Those of the `free` columns that go to an input with no names for them. Words cannot be meant for numbers."""
    if (width := _width(spec)) is not None and len(free) != width:
        numeric = [i for i in free if any(i < len(row.texts) and looks_numeric(row.texts[i]) for row in rows)]
        if len(numeric) != width or _holds_strings(spec) or not any(titles):
            named = f" ({list_names(titles[index] for index in free)})" if any(titles) else ""
            wanted = f"which takes {width}; keep only its features, in the model's order"
            raise ValueError(f"it has {len(free)} columns{named} for input {spec.name!r}, {wanted}")
        free = numeric
    if any(titles) and max(len(free), len(titles)) > 1:
        order = list_names(titles[index] for index in free)
        click.echo(printable(f"Input {spec.name!r} takes these columns, in the file's order: {order}"), err=True)
    return free


def _holds_strings(spec: ValueSpec) -> bool:
    return numpy_type(spec.declared.code or 1).kind == "O"


def _has_values(rows: Sequence[_Row], index: int) -> bool:
    return any(index < len(row.texts) and row.texts[index] for row in rows)


def _split_header(rows: list[_Row], spec: ValueSpec) -> tuple[_Row | None, list[_Row]]:
    """The header is the last row above the numbers. Above strings, it is the first that has the table's width."""
    width = _usual_width(rows)
    if _holds_strings(spec):
        if width == 1:
            raise ValueError(f"expected a header that names the input {spec.name!r}")
        start = 1 + next((i for i, row in enumerate(rows) if len(row.texts) == width and all(row.texts[1:])), 0)
        return rows[start - 1], rows[start:]
    start = next((index for index, row in enumerate(rows) if _is_numbers(row)), len(rows))
    if start == len(rows):
        raise ValueError(f"it has no row of numbers for the input {spec.name!r}")
    counting = [str(number) for number in range(width)]
    if rows[start].texts == ["", *counting[:-1]]:
        start += 1
    elif not start and width > 1 and rows[0].texts == counting:
        raise ValueError(f"line {rows[0].line} may be values or numbered columns; start with a row of names")
    has_header = start > 0 and (width == 1 or sum(map(bool, rows[start - 1].texts)) > 1)
    return rows[start - 1] if has_header else None, rows[start:]


def _is_numbers(row: _Row) -> bool:
    return any(map(looks_numeric, row.texts)) or all(map(is_missing, row.texts))


def _gather(
    titles: list[str], rows: list[_Row], columns: dict[ValueSpec, list[int]], separator: str
) -> dict[str, Array]:
    rows = [row for row in rows if row.texts != titles]  # Files that were joined repeat their header.
    if not rows:
        raise ValueError("it has no rows below its header")
    width = 1 + max(*(index for index, title in enumerate(titles) if title), *map(max, columns.values()), 0)
    for row in rows:
        if len(row.texts) < width or any(row.texts[len(titles) :]):
            raise ValueError(f"line {row.line} has {len(row.texts)} fields, and the table has {width} columns")
    first = next(filter(None, rows[-1].texts), "")
    if first.casefold().rstrip(":") in _SUMMARIES and sum(first in row.texts for row in rows) == 1 < len(rows):
        raise ValueError(
            f"line {rows[-1].line} looks like a summary ({first!r}); remove it, or move it up if it is data"
        )
    cells = {
        spec: [Cell(row.texts[index], row.line, titles[index] or index + 1) for row in rows for index in indices]
        for spec, indices in columns.items()
    }
    types = {spec: numpy_type(spec.declared.code or 1) for spec in columns}
    mark = decimal_mark((cell for spec in columns if types[spec].kind != "O" for cell in cells[spec]), separator)
    return {spec.name: _shaped(to_array(cells[spec], types[spec], mark), len(rows), spec) for spec in columns}


def _shaped(values: Array, rows: int, spec: ValueSpec) -> Array:
    if spec.shape == [] and rows == 1:
        return values.reshape(())
    if _width(spec) is None:
        return values.reshape(rows, -1)
    if values.size != rows * (_width(spec) or 0):
        raise ValueError(f"input {spec.name!r} is {describe_tensor(spec.declared.code, spec.shape)}, not one column")
    return values.reshape(rows, *(int(dim or 0) for dim in (spec.shape or ())[1:]))
