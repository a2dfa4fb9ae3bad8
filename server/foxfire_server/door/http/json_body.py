"""Takes the members of a JSON body, and says what is wrong with them."""

import itertools
from typing import Any, TypeVar

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.budgets import too_large
from foxfire_server.door.http import json_text
from foxfire_server.door.http.json_text import LongArray

_Kind = TypeVar("_Kind")
_KINDS = {
    dict: "an object",
    list: "an array",
    LongArray: "an array",
    str: "a string",
    bool: "true or false",
    type(None): "null",
}


def parse_object(data: bytes, max_bytes: int) -> dict[str, Any]:
    """An empty body counts as an empty object."""
    if len(data) > max_bytes:
        raise too_large("the JSON", "max_json_bytes", max_bytes)
    return typed(json_text.parse(data), dict, "the body") if data and not data.isspace() else {}


def typed(value: Any, kind: type[_Kind], place: str) -> _Kind:
    """Where a list is wanted, a LongArray becomes one."""
    if kind is list and type(value) is LongArray:
        value = list(value)
    if type(value) is not kind:
        message = f"{place} must be {_KINDS[kind]}, got {_KINDS.get(type(value), 'a number')}"
        raise FoxfireError(Status.INVALID_VALUE, message)
    return value


def member(holder: dict[str, Any], key: str, kind: type[_Kind], *, required: bool = False) -> _Kind:
    """A member of an object. One that is null or absent is empty, unless it is required."""
    value = holder.get(key)
    if value is None and required:
        found = ", ".join(map(repr, itertools.islice(holder, 8))) or "{}"
        raise FoxfireError(Status.INVALID_VALUE, f"{key!r} is missing; found only {found}")
    return kind() if value is None else typed(value, kind, repr(key))
