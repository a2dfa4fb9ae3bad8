"""Structured logs: one line for each event, in which no text can start another line."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

_LOGGER = logging.getLogger("foxfire.server")
_PLAIN = re.compile(r"[\w.:/+-]+", re.ASCII)


def log(event: str, level: int = logging.INFO, *, exc_info: BaseException | None = None, **fields: object) -> None:
    _LOGGER.log(level, "%s", event, exc_info=exc_info, extra={"fields": fields})


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(entry, default=str)
        texts = {key: str(value) for key, value in entry.items()}
        return " ".join(f"{key}={text if _PLAIN.fullmatch(text) else json.dumps(text)}" for key, text in texts.items())


def configure(level: str, style: str) -> None:
    """Send Foxfire's events, and the warnings of every library, to stderr as `json` or as `text` (logfmt)."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter(style == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("foxfire").setLevel(level.upper())
