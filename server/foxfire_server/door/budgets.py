"""The bound on the requests, and on their bytes, that the server holds at once."""

import threading

from foxfire.errors import FoxfireError, Status


class Budget:
    """An amount that callers take from and give back. Past its limit they get a refusal that is safe to retry."""

    def __init__(self, name: str, limit: int) -> None:
        self.name = name
        self.limit = limit
        self.used = 0
        self._closed = False
        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)

    def take(self, amount: int = 1) -> None:
        with self._lock:
            if self._closed:
                raise stopping()
            if self.used + amount > self.limit:
                message = f"the server is busy: the limit {self.name} is {self.limit}; try again later"
                raise FoxfireError(Status.NO_DEVICE_RESOURCES, message)
            self.used += amount

    def give_back(self, amount: int = 1) -> None:
        with self._lock:
            self.used -= amount
            if self._closed and not self.used:
                self._idle.notify_all()

    def close(self) -> None:
        """Refuse whoever comes from now on."""
        self._closed = True

    def wait_until_returned(self, seconds: float) -> bool:
        """After `close`, whether all was given back in time."""
        with self._lock:
            return self._idle.wait_for(lambda: not self.used, seconds)


def stopping() -> FoxfireError:
    return FoxfireError(Status.BACKEND_UNAVAILABLE, "the server is stopping")
