"""Cuts off the clients that have stopped sending their request or reading their answer."""

import threading
import time
from collections.abc import Callable
from typing import TypeAlias

CutOff: TypeAlias = Callable[[], object]

_PERIOD_SECONDS = 0.5


class Stalls:
    """One thread looks at all deadlines, so that a request pays for no timer. It runs inside a `with` block.

    `count` is how many clients it has cut off.
    """

    def __init__(self) -> None:
        self.count = 0
        self._deadlines: dict[CutOff, float] = {}
        self._closed = threading.Event()

    def __enter__(self) -> None:
        threading.Thread(target=self._watch, name="foxfire-stalls", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def allow(self, seconds: float, cut_off: CutOff) -> None:
        """Call `cut_off` after so long, unless it is allowed more time or forgotten first."""
        self._deadlines[cut_off] = time.monotonic() + seconds

    def forget(self, cut_off: CutOff) -> None:
        self._deadlines.pop(cut_off, None)

    def _watch(self) -> None:
        while not self._closed.wait(_PERIOD_SECONDS):
            now = time.monotonic()
            for cut_off in [each for each, deadline in self._deadlines.copy().items() if deadline < now]:
                self.forget(cut_off)
                self.count += 1
                cut_off()
