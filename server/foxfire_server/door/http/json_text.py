"""JSON of any size, read and written in short steps. `turns.py` says why.

A long text is cut at commas into runs of members or items, and `json` parses each run. The runs of a long array stay
text until they are asked for, since millions of Python objects would stall the process to collect and to free.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire_server.door.turns import in_turns

_STEP_CHARACTERS = 1 << 17
_STEP_ELEMENTS = 1 << 12
_MAX_DEPTH = 100  # Of values longer than a step. Each level costs a look at one more.
_SPACE = re.compile(r"[ \t\n\r]*")
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_DECODER = json.JSONDecoder()
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class LongArray:
    """An array whose items are parsed, and so checked, as they are asked for. It is never empty."""

    def __init__(self, text: str, parts: list[slice | list[Any]]) -> None:
        self._text, self._parts = text, parts

    def __repr__(self) -> str:
        return "[...]"

    def __iter__(self) -> Iterator[Any]:
        for run in in_turns(self.runs()):
            yield from run

    def runs(self) -> Iterator[list[Any]]:
        """The items, some at a time. One that is a LongArray itself comes alone."""
        for part in self._parts:
            try:
                yield _parse_run(self._text, part, "[]") if isinstance(part, slice) else part
            except (RecursionError, ValueError) as error:
                raise _not_json(error) from None


def parse(data: bytes) -> Any:
    """As `json.loads`, but that a long array is a LongArray."""
    try:
        if len(data) <= _STEP_CHARACTERS:
            return json.loads(data)
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        value, end = _parse_value(text, _skip_space(text, 0), 0)
        if (end := _skip_space(text, end)) != len(text):
            _expected("the end", text, end)
        return value
    except (RecursionError, ValueError) as error:
        raise _not_json(error) from None


def dump(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def is_long(elements: int) -> bool:
    return elements > _STEP_ELEMENTS


def dump_elements(array: Array) -> Iterator[bytes]:
    """The pieces of one flat JSON array."""
    flat = array.ravel()
    runs = (dump(flat[start : start + _STEP_ELEMENTS].tolist()) for start in range(0, flat.size, _STEP_ELEMENTS))
    yield b"["
    for index, run in enumerate(in_turns(runs)):
        yield b"," + run[1:-1] if index else run[1:-1]
    yield b"]"


def _parse_value(text: str, start: int, depth: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    if not text.startswith(("[", "{"), start):
        return _DECODER.raw_decode(text, start)
    if depth == _MAX_DEPTH:
        raise RecursionError
    brackets = "[]" if text[start] == "[" else "{}"
    position = _skip_space(text, start + 1)
    if text.startswith(brackets[1], position):
        return json.loads(brackets), position + 1
    parts: list[slice | list[Any]] = []
    members: dict[str, Any] = {}
    while True:
        end = position + _run_length(text[position : position + _STEP_CHARACTERS])
        if end > position and brackets == "[]":
            parts.append(slice(position, end))
        elif end > position:
            members |= _parse_run(text, slice(position, end), brackets)
        elif brackets == "[]":
            item, end = _parse_value(text, position, depth + 1)
            parts.append([item])
        else:
            key, position = _parse_key(text, position)
            members[key], end = _parse_value(text, position, depth + 1)
        end = _skip_space(text, end)
        if text.startswith(brackets[1], end):
            return (LongArray(text, parts) if brackets == "[]" else members), end + 1
        if not text.startswith(",", end):
            _expected(f"',' or '{brackets[1]}'", text, end)
        position = _skip_space(text, end + 1)


def _parse_key(text: str, start: int) -> tuple[str, int]:
    """A member's name, and where its value begins."""
    if not text.startswith('"', start):
        _expected("a name in double quotes", text, start)
    key, end = _DECODER.raw_decode(text, start)
    end = _skip_space(text, end)
    if not text.startswith(":", end):
        _expected("':'", text, end)
    return key, _skip_space(text, end + 1)


def _run_length(window: str) -> int:
    """How much of a text that begins with an item is whole items: up to the bracket that ends them, or the last comma
    between two. It is 0 if the first does not end within the text."""
    if not any(each in window for each in '[]{}"'):
        return max(window.rfind(","), 0)
    # One byte for each character, and no quote but those that begin and end strings.
    plain = window.encode("ascii", "replace").replace(b"\\\\", b"??").replace(b'\\"', b"??")
    codes = np.frombuffer(plain, np.uint8)
    outside_strings = ~np.logical_xor.accumulate(codes == ord('"'))
    depths = np.cumsum(_DEPTH_CHANGE[codes] * outside_strings, dtype=np.int32)
    if depths.min() < 0:
        return int(np.argmax(depths < 0))
    commas = np.flatnonzero((codes == ord(",")) & outside_strings & (depths == 0))
    return int(commas[-1]) if commas.size else 0


def _parse_run(text: str, run: slice, brackets: str) -> Any:
    try:
        return json.loads(brackets[0] + text[run] + brackets[1])
    except json.JSONDecodeError as error:
        raise json.JSONDecodeError(error.msg, text, run.start + error.pos - 1) from None


def _skip_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    assert match is not None
    return match.end()


def _expected(what: str, text: str, position: int) -> NoReturn:
    raise json.JSONDecodeError(f"Expecting {what}", text, position)


def _not_json(error: Exception) -> FoxfireError:
    cause = "the JSON is nested too deeply" if isinstance(error, RecursionError) else f"the body is not JSON: {error}"
    return FoxfireError(Status.INVALID_VALUE, cause)
