"""The bounds on the requests, their bodies and their answers that the server holds at once."""

import threading
from typing import NamedTuple

from foxfire.errors import FoxfireError, Status
from foxfire_server.settings import ServerSettings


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
                raise busy(self.name, self.limit)
            self.used += amount

    def take_more(self, amount: int, held: int) -> None:
        """For a caller that has `held` already. While nobody else has any, it may pass the limit."""
        with self._lock:
            if self.used + amount > self.limit and self.used > held:
                raise busy(self.name, self.limit)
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


class Budgets(NamedTuple):
    requests: Budget
    streams: Budget
    request_bytes: Budget
    answer_bytes: Budget

    @classmethod
    def of(cls, settings: ServerSettings) -> "Budgets":
        request_bytes = max(settings.max_request_bytes, settings.max_message_bytes)
        return cls(
            Budget("max_requests", settings.max_requests),
            Budget("max_streams", settings.max_streams),
            Budget("max_request_bytes", request_bytes),
            Budget("max_answer_bytes", settings.max_answer_bytes or request_bytes),
        )


def busy(limit: str, value: int) -> FoxfireError:
    message = f"the server is busy: the limit {limit} is {value}; try again later"
    return FoxfireError(Status.NO_DEVICE_RESOURCES, message)


def too_large(what: str, limit: str, value: int) -> FoxfireError:
    return FoxfireError(Status.NO_SYSTEM_MEMORY, f"{what} is too large: the limit {limit} is {value}")


def stopping() -> FoxfireError:
    return FoxfireError(Status.BACKEND_UNAVAILABLE, "the server is stopping")
