"""What the door needs to know of the work behind a request."""

from typing import Protocol

from foxfire.errors import FoxfireError
from foxfire.tracing import Trace


class CountedWork(Protocol):
    """What answers a request: a Run, or several that are counted as one."""

    request_id: str

    @property
    def trace(self) -> Trace | None: ...
    @property
    def rows(self) -> int: ...
    @property
    def queued_ns(self) -> int: ...
    @property
    def started_ns(self) -> int: ...
    @property
    def ended_ns(self) -> int: ...
    @property
    def queue_ns(self) -> int: ...
    @property
    def compute_ns(self) -> int: ...
    @property
    def error(self) -> FoxfireError | None: ...
    def cancel(self) -> None: ...
