"""Lets the threads that convert large requests and answers take turns, with each other and with the probes.

Python runs one thread at a time, and cannot switch within one call of `json` or NumPy. So long work is cut into steps
of a few milliseconds, and only one thread steps at a time: a probe then waits for one step, not for one of each.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Result = TypeVar("_Result")
_TURN = threading.RLock()


def in_turns(steps: Iterable[_Result]) -> Iterator[_Result]:
    """The items of a lazy iterable. Computing each is one step."""
    remaining = iter(steps)
    while True:
        with _TURN:
            try:
                result = next(remaining)
            except StopIteration:
                return
        yield result
        time.sleep(0)  # Or this thread would take the next turn too, before a waiting one has woken.
