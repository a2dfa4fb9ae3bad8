"""What a backend knows of the run that it computes: its trace, its cancellation, its turn and its share of memory."""

import ctypes
from collections.abc import Callable

from foxfire.errors import FoxfireError, Status
from foxfire.limits import LIMITS
from foxfire.tracing import Trace


class RunContext:
    """The state of one run that outlives a partition. Any thread may cancel it."""

    # Whether the step under way is one that another run may start beside, once this one is asked to give way.
    can_overlap = False

    def __init__(self, trace: Trace | None = None) -> None:
        self.trace = trace
        self.cancel_flag = ctypes.c_int32(0)  # Generated code reads this between chunks.
        self.pause_flag = ctypes.c_int32(0)  # Set while it is asked to `give_way`.
        self.on_cancel: Callable[[], None] | None = None  # For a runtime that must be told instead.
        self._cause: FoxfireError | None = None

    def cancel(self, cause: FoxfireError) -> None:
        self._cause = self._cause or cause
        self.cancel_flag.value = 1
        if self.on_cancel is not None:
            self.on_cancel()

    def raise_if_cancelled(self) -> None:
        if self._cause is not None:
            raise self._cause

    def give_way(self) -> None:
        """Wait until the run may go on, or is cancelled. Call it between steps, with no lock that another run needs."""
        self.pause_flag.value = 0

    def between_steps(self) -> None:
        if self.pause_flag.value:
            self.give_way()
        if self._cause is not None:
            raise self._cause

    def claim_memory(self, nbytes: int) -> None:
        """Called before a backend holds `nbytes` of working memory in all; raises if the run may not."""
        if nbytes > LIMITS.max_run_bytes:
            message = f"the run needs {nbytes} bytes; the limit max_run_bytes is {LIMITS.max_run_bytes}"
            raise FoxfireError(Status.NO_DEVICE_MEMORY, message)

    def has_room_for(self, nbytes: int) -> bool:
        """Whether the run could hold `nbytes` in all. Memory that it does not need, it takes only if so."""
        return True
