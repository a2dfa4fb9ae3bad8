"""An event fires once, with a Result, and wakes all that wait for it."""

import threading
from collections import deque
from collections.abc import Callable

from foxfire.descriptors import Result
from foxfire.errors import FoxfireError, Status
from foxfire.onnxifi.handles import Resource

Listener = Callable[[], object]
_firing = threading.local()


class Event(Resource):
    """One that its owner signals. Those of runs are RunEvents."""

    def __init__(self, parent: Resource | None = None) -> None:
        super().__init__(parent)
        self.result: Result | None = None
        self.collected = False  # Whether a remote client has been sent the result.
        self._lock = threading.Lock()
        self._listeners: dict[Listener, None] = {}

    def fire(self, result: Result) -> bool:
        """Whether this was the first time."""
        with self._lock:
            if self.result is not None:
                return False
            self.result = result
            listeners, self._listeners = self._listeners, {}
        _notify(list(listeners))
        return True

    def subscribe(self, listener: Listener) -> None:
        """Call `listener` when the event fires, or now if it has."""
        with self._lock:
            if self.result is None:
                self._listeners[listener] = None
                return
        listener()

    def unsubscribe(self, listener: Listener) -> None:
        with self._lock:
            self._listeners.pop(listener, None)

    def wait(self, timeout: float | None = None, wake: threading.Event | None = None) -> Result | None:
        """The result, or None if the time is up or someone else set `wake` first."""
        if self.result is None:
            wake = wake or threading.Event()
            self.subscribe(wake.set)
            try:
                wake.wait(timeout)
            finally:
                self.unsubscribe(wake.set)
        return self.result

    def signal(self) -> None:
        if not self.fire(Result()):
            raise FoxfireError(Status.INVALID_STATE, "the event has fired already")

    def cancel(self, cause: FoxfireError) -> None:
        self.fire(Result(cause.status, cause.message))

    def release(self) -> None:
        """Nobody can signal it from now on, so the runs behind it must not wait."""
        self.cancel(FoxfireError(Status.CANCELLED, "the event was released before it was signalled"))

    def abandon(self, cause: FoxfireError) -> None:
        self.cancel(cause)
        self.release()


def _notify(listeners: list[Listener]) -> None:
    """A failure passes down a chain of fences of any length, so nested firings queue up instead of recursing."""
    if (backlog := getattr(_firing, "backlog", None)) is not None:
        backlog.extend(listeners)
        return
    _firing.backlog = backlog = deque(listeners)
    try:
        while backlog:
            backlog.popleft()()
    finally:
        _firing.backlog = None
