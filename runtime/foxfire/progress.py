"""Tells the logger `foxfire.progress` how a long compile is going. A quick one says nothing.

Besides its message, a record has an `event` and `fields`, for the server's log. The last has the event `END`.
"""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

# Before the first record, and between two.
QUIET_SECONDS = 2.0
END = "compiling ended"
LOGGER = logging.getLogger("foxfire.progress")

_Item = TypeVar("_Item")


@dataclass
class _Compile:
    model: str
    started: float
    last_told: float | None = None

    def tell(self, event: str, text: str, **fields: object) -> None:
        self.last_told = time.monotonic()
        seconds = round(self.last_told - self.started, 1)
        extra = {"event": event, "fields": {"model": self.model, **fields, "seconds": seconds}}
        LOGGER.info("compiling %r: %s (%.0f s)", self.model, text, seconds, extra=extra)


_current: ContextVar[_Compile | None] = ContextVar("compile", default=None)


@contextmanager
def compiling(model: str) -> Iterator[None]:
    """Around all the work on one model. Outside it, `reach` and `counted` say nothing."""
    current = _Compile(model, time.monotonic())
    token, outcome = _current.set(current), "failed"
    try:
        yield
        outcome = "done"
    finally:
        _current.reset(token)
        if current.last_told is not None:
            current.tell(END, outcome, outcome=outcome)


def reach(stage: str, done: int = 0, total: int = 0) -> None:
    """Say that the work has come this far, if it is time to speak."""
    current = _current.get()
    if current is None or time.monotonic() - (current.last_told or current.started) < QUIET_SECONDS:
        return
    if total:
        current.tell("compiling", f"{stage}, {done} of {total}", stage=stage, done=done, total=total)
    else:
        current.tell("compiling", stage, stage=stage)


def counted(stage: str, items: Collection[_Item]) -> Iterator[_Item]:
    for done, item in enumerate(items):
        reach(stage, done, len(items))
        yield item
