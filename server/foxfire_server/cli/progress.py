"""Shows on stderr how a long compile is going."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from foxfire import progress

_ERASE_LINE = "\r\x1b[K"


class _Display(logging.Handler):
    """On a terminal, one line that is rewritten and at last erased. Elsewhere, a line for each record."""

    def emit(self, record: logging.LogRecord) -> None:
        if not sys.stderr.isatty():
            click.echo(record.getMessage(), err=True)
            return
        has_ended = getattr(record, "event", "") == progress.END
        # A line that wrapped could not be erased.
        text = "" if has_ended else record.getMessage()[: shutil.get_terminal_size().columns - 1]
        click.echo(_ERASE_LINE + text, err=True, nl=False)


@contextmanager
def showing_progress() -> Iterator[None]:
    logger, display = progress.LOGGER, _Display()
    level, propagates = logger.level, logger.propagate
    logger.addHandler(display)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(display)
        logger.setLevel(level)
        logger.propagate = propagates
