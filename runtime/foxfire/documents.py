"""Parses the JSON that users type."""

import json
from collections.abc import Iterable
from typing import Any

_CHARACTERS_SHOWN = 20


def parse_json(text: str | bytes) -> Any:
    """Raises a ValueError that shows the text at fault. A repeated key is one: the parser would keep the last."""
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + _CHARACTERS_SHOWN].partition("\n")[0]
        place = f"line {error.lineno} column {error.colno}, found {repr(found) if found else 'the end'}"
        cause = f"{error.msg.removesuffix(' at')} at {place}" if error.doc.strip() else "it is empty"
        raise ValueError(f"not valid JSON: {cause}") from None


def without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{key!r} is given twice")
        members[key] = value
    return members
