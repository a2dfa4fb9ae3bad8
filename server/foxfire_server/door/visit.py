"""One request, from its admission until its answer has been sent."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.budgets import Budget, Budgets
from foxfire_server.door.counted import CountedWork
from foxfire_server.door.elsewhere import CountedElsewhereError
from foxfire_server.door.logs import log
from foxfire_server.door.statistics import Statistics, failure_reason

# An answer up to this size is bounded by its request's place alone, so large ones cannot crowd it out.
SMALL_ANSWER_BYTES = 64 << 10
_MAX_LOGGED_NAME = 256
_MAX_LOGGED_MESSAGE = 1000


class ErrorCounter(Protocol):
    def count_error(self, status: Status) -> None: ...


class Visit:
    """What a request holds of the budgets, how it is counted, and what the log says if it fails.

    The port makes it, ends it and reports its outcome. A protocol sets `model`, `version` and `id` as it learns them.
    `headers` are an HTTP request's headers or a gRPC call's metadata, and `timeout` the seconds left to its deadline.
    """

    model = version = id = ""
    timeout: float | None = None
    left = False
    _statistics: Statistics | None = None
    _run: CountedWork | None = None
    _rows = _started_ns = _request_bytes = _answer_bytes = 0

    def __init__(self, call: str, headers: Mapping[str, str], budgets: Budgets, errors: ErrorCounter) -> None:
        self.call, self.headers = call, headers
        self._budgets, self._errors = budgets, errors
        self._places: list[Budget] = []
        self._on_leave: list[Callable[[], object]] = []
        self._holders = [True]  # Whoever pops the True is the last. A pop is atomic, where a decrement is not.

    # Budgets

    def take_place(self, budget: Budget) -> None:
        budget.take()
        self._places.append(budget)

    def hold_request(self, more_bytes: int) -> None:
        self._budgets.request_bytes.take(more_bytes)
        self._request_bytes += more_bytes

    def hold_answer(self, total_bytes: int) -> None:
        """Count the answer as this large, if it was smaller. One that is alone may be larger than the budget."""
        if total_bytes > SMALL_ANSWER_BYTES and total_bytes > self._answer_bytes:
            self._budgets.answer_bytes.take_more(total_bytes - self._answer_bytes, held=self._answer_bytes)
            self._answer_bytes = total_bytes

    def retain(self) -> None:
        """Keep the budgets taken until one more `release`."""
        self._holders.append(False)

    def release(self) -> None:
        if not self._holders.pop():
            return
        if self._request_bytes:
            self._budgets.request_bytes.give_back(self._request_bytes)
        if self._answer_bytes:
            self._budgets.answer_bytes.give_back(self._answer_bytes)
        for budget in self._places:
            budget.give_back()

    # A client that leaves

    def on_leave(self, cancel: Callable[[], object]) -> None:
        """Have `cancel` called, on any thread, if the client leaves. Raises if it has left already."""
        self._on_leave.append(cancel)
        self.check_present()

    def check_present(self) -> None:
        if self.left:
            raise FoxfireError(Status.CANCELLED, "the client has left")

    def leave(self) -> None:
        self.left = True
        if (run := self._run) is not None:
            run.cancel()
        while self._on_leave:
            self._on_leave.pop()()

    # Counting

    def count_in(self, statistics: Statistics, version: str = "") -> None:
        """This is an inference by that version of its model. Its time counts from now."""
        self._statistics, self.version, self._started_ns = statistics, version, time.monotonic_ns()

    def follow(self, run: CountedWork, rows: int | None = None) -> None:
        """The run that answers the request: its times are counted, and it is cancelled if the client leaves."""
        self._run, self._rows = run, run.rows if rows is None else rows
        run.request_id = self._request_id()[:_MAX_LOGGED_NAME]
        self.check_present()

    def sequel(self) -> "Visit":
        """A visit for work that goes on after this one has been answered. It holds nothing, and nobody leaves it."""
        sequel = Visit(self.call, {}, self._budgets, self._errors)
        sequel.model, sequel.version, sequel.id = self.model, self.version, self._request_id()
        sequel._statistics, sequel._started_ns = self._statistics, self._started_ns
        return sequel

    def succeed(self) -> None:
        """Count it if it has followed a run. Call it before the answer goes, so that the client finds it counted."""
        statistics, run = self._settle()
        if statistics is not None and run is not None:
            statistics.add_success(run, self._rows, self._started_ns, time.monotonic_ns())

    def fail(self, error: Exception) -> FoxfireError:
        """Count and log the failure, and give what the client is told."""
        if isinstance(error, CountedElsewhereError):
            return error
        names = {"call": self.call, "model": self.model, "version": self.version, "request_id": self._request_id()}
        names = {key: text[:_MAX_LOGGED_NAME] for key, text in names.items() if text}
        if isinstance(error, MemoryError):
            error = FoxfireError(Status.NO_SYSTEM_MEMORY, "the server has too little memory for this request")
        if not isinstance(error, FoxfireError):
            log("server fault", logging.ERROR, exc_info=error, **names)
            error = FoxfireError(Status.INTERNAL_ERROR, f"{type(error).__name__} in the server; its log has the cause")
        statistics, run = self._settle()
        if statistics is not None:
            statistics.add_failure(failure_reason(error.status, run), time.monotonic_ns() - self._started_ns)
        self._errors.count_error(error.status)
        level = logging.ERROR if error.status is Status.INTERNAL_ERROR else logging.DEBUG
        details = names | {"status": error.status.name, "error": error.message[:_MAX_LOGGED_MESSAGE]}
        log("request failed", level, exc_info=None, **details)
        return error

    def _settle(self) -> tuple[Statistics | None, CountedWork | None]:
        """A request is counted once, and its run's arrays are not kept while its answer waits."""
        counted, self._statistics, self._run = (self._statistics, self._run), None, None
        return counted

    def _request_id(self) -> str:
        return self.id or self.headers.get("x-request-id", "")
