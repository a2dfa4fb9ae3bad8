"""An event loop whose thread also does quick work, between two of its rounds.

Work inside a callback would hold up the loop for as long as it took. Between rounds the loop is not running, so
another thread can go on with it if the work turns out long.
"""

import asyncio
from collections import deque
from collections.abc import Callable

from foxfire_server.door.polling import Poller
from foxfire_server.door.threads import RequestThreads, Work


class WorkingLoop:
    """It runs from when it is made."""

    def __init__(self, threads: RequestThreads) -> None:
        self.loop = asyncio.new_event_loop()
        self._works: deque[Work] = deque()  # Each is of a request that has been admitted, which bounds them.
        self._poller = Poller(self._poll, threads)
        self._poller.start()

    def submit(self, work: Work) -> None:
        """From within the loop. The work must call `begin_work` first."""
        self._works.append(work)
        self.loop.stop()

    def begin_work(self) -> None:
        """Raises if no thread could take over the loop."""
        self._poller.begin_work(on_relief=lambda: None)

    def end_work(self, then: Callable[[], object]) -> None:
        """From any thread, have the loop call `then`. It needs waking only if another thread runs it."""
        (self.loop.call_soon if self._poller.end_work() else self.loop.call_soon_threadsafe)(then)

    def _poll(self) -> None:
        if self._works:
            self.loop.stop()  # One round after each work, so that answers and probes do not wait for all of them.
        self.loop.run_forever()
        if self._works:
            self._works.popleft()()
