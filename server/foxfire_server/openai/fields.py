"""Takes a request's fields one by one, so that none that would change the answer is passed over."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from foxfire.errors import FoxfireError
from foxfire_server.door.http.json_body import typed
from foxfire_server.door.http.json_text import LongArray
from foxfire_server.openai.errors import FieldError

_Kind = TypeVar("_Kind")

# For each field that is not supported, the values that ask for nothing. Null always does.
Neutral = Mapping[str, Sequence[object]]


class Fields:
    """The members of one JSON object, whose place in the request is `prefix`. A null counts as absent."""

    def __init__(self, members: dict[str, Any], prefix: str = "") -> None:
        self._members, self._prefix = members, prefix

    def raw(self, name: str, *, required: bool = False) -> Any:
        value = self._members.pop(name, None)
        if value is None and required:
            raise FieldError(self._prefix + name, f"{self._prefix + name!r} is missing", "missing_required_parameter")
        return value

    def optional(self, name: str, kind: type[_Kind]) -> _Kind | None:
        value = self.raw(name)
        return None if value is None else of_kind(value, kind, self._prefix + name)

    def required(self, name: str, kind: type[_Kind]) -> _Kind:
        return of_kind(self.raw(name, required=True), kind, self._prefix + name)

    def number(self, name: str, default: float, most: float) -> float:
        value = self.raw(name)
        if value is not None and not (type(value) in (int, float) and 0 <= value <= most):
            raise self.invalid(name, f"a number from 0 to {most}", value)
        return default if value is None else value

    def whole(self, name: str, least: int = 1, most: int = 2**63 - 1) -> int | None:
        value = self.raw(name)
        if type(value) is float and value.is_integer():
            value = int(value)
        if value is not None and not (type(value) is int and least <= value <= most):
            raise self.invalid(name, f"a whole number from {least} to {most}", value)
        return value

    def invalid(self, name: str, expected: str, value: object) -> FieldError:
        return FieldError(self._prefix + name, f"{self._prefix + name!r} must be {expected}, got {value!r:.60}")

    def finish(self, idle: Sequence[str] = (), neutral: Neutral | None = None) -> None:
        """Refuse what has not been taken, but for `idle` fields, which change no answer, and `neutral` values."""
        for name, value in self._members.items():
            allowed = (neutral or {}).get(name, ())
            if value is None or name in idle or any(_same(value, each) for each in allowed):
                continue
            hint = f" other than as {json.dumps(allowed[0])}" if allowed else ""
            field = self._prefix + name
            raise FieldError(field, f"{field!r:.100} is not supported{hint}", "unsupported_parameter")


def of_kind(value: Any, kind: type[_Kind], field: str) -> _Kind:
    try:
        return typed(value, kind, repr(field))
    except FoxfireError as error:
        raise FieldError(field, error.message, "invalid_type") from None


def is_array(value: Any) -> bool:
    return isinstance(value, list | LongArray)


def items(value: Any, most: int, field: str) -> list[Any]:
    """An array, of which no more is parsed than is allowed."""
    found = list(itertools.islice(value if is_array(value) else of_kind(value, list, field), most + 1))
    if len(found) > most:
        raise FieldError(field, f"{field!r} has too many items: the limit is {most}", "array_above_max_length")
    return found


def texts_or_ids(value: Any, most: int, token_limit: int, field: str) -> list[Any]:
    """From a string, token ids, or an array of either. Of ids past the limit, only enough is kept to show that."""
    if isinstance(value, str):
        return [value]
    if not is_array(value) or not (first := list(itertools.islice(value, 1))):
        raise FieldError(field, f"{field!r} must be a string, token ids, or an array of either, and not empty")
    texts = items(value, most, field) if isinstance(first[0], str) or is_array(first[0]) else [value]
    if not all(isinstance(text, str) or is_array(text) for text in texts):
        raise FieldError(field, f"each item of {field!r} must be a string or an array of token ids", "invalid_type")
    return [list(itertools.islice(text, token_limit + 1)) if isinstance(text, LongArray) else text for text in texts]


def _same(value: object, neutral: object) -> bool:
    """To Python, false is 0."""
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
