"""Structured logs: one line for each event, in which no text can start another line."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path

_LOGGER = logging.getLogger("foxfire.server")
_PLAIN = re.compile(r"[\w.:/+-]+", re.ASCII)
_IS_QUIET = ContextVar("is_quiet", default=False)


def log(event: str, level: int = logging.INFO, *, exc_info: BaseException | None = None, **fields: object) -> None:
    _LOGGER.log(level, "%s", event, exc_info=exc_info, extra={"fields": fields})


@contextmanager
def quiet() -> Iterator[None]:
    """This thread logs only the server's faults, since it repeats what another worker has done and logged."""
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", None) or record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(entry, default=str)
        texts = {key: str(value) for key, value in entry.items()}
        return " ".join(f"{key}={text if _PLAIN.fullmatch(text) else json.dumps(text)}" for key, text in texts.items())


class Verbosity(logging.Filter):
    """Which levels are written. As in Triton each has a switch of its own, and debug is on if `verbose` is above 0."""

    verbose, info, warning, error = 0, True, True, True

    def change(self, **switches: int | None) -> None:
        """One that is None stays as it is."""
        vars(self).update({name: value for name, value in switches.items() if value is not None})
        logging.getLogger("foxfire").setLevel(logging.DEBUG if self.verbose else logging.INFO)

    def filter(self, record: logging.LogRecord) -> bool:
        if _IS_QUIET.get() and not record.exc_info:
            return False
        switches = {logging.DEBUG: self.verbose > 0, logging.INFO: self.info, logging.WARNING: self.warning}
        return switches.get(record.levelno, self.error)


VERBOSITY = Verbosity()


def configure(level: str, style: str, file: Path | None = None) -> None:
    """Send Foxfire's events, and the warnings of every library, to stderr or a file, as `json` or else as logfmt."""
    handler = logging.StreamHandler(sys.stderr) if file is None else logging.FileHandler(file, encoding="utf-8")
    handler.setFormatter(Formatter(style == "json"))
    handler.addFilter(VERBOSITY)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    least = logging.getLevelNamesMapping()[level.upper()]
    VERBOSITY.change(verbose=int(least <= logging.DEBUG), info=least <= logging.INFO, warning=least <= logging.WARNING)
