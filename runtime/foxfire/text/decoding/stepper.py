"""Takes one generation from run to run."""

import contextvars
import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Network, Run
from foxfire.host.running.job import as_foxfire_error
from foxfire.limits import PAGE_TOKENS
from foxfire.text.decoding.caches import CHUNK_TOKENS, Cache
from foxfire.text.decoding.generation import Ending, Generation, Listener
from foxfire.text.decoding.sampling import Sampler
from foxfire.tracing import Trace


@dataclass(frozen=True)
class GenerationOptions:
    """Before it starts, a generation is given cache memory for `room` tokens."""

    max_tokens: int
    room: int
    end_ids: Collection[int]
    sampler: Sampler
    priority: int
    timeout: float | None
    trace: Trace | None


class StepperOwner(Protocol):
    """What a stepper needs of its decoder."""

    network: Network

    def finish(self, stepper: "Stepper", ending: Ending) -> None: ...

    def set_aside(self, stepper: "Stepper", shortage: FoxfireError) -> None: ...

    def withdraw(self, stepper: "Stepper") -> bool: ...

    def start_waiting(self) -> None: ...


class Stepper:
    """It has one run at a time, whose callback starts the next. `tokens` are the prompt's and then the new ones."""

    def __init__(
        self, owner: StepperOwner, prompt: list[int], options: GenerationOptions, listener: Listener | None
    ) -> None:
        self.generation = Generation(self.interrupt, listener)
        self.tokens, self.options = prompt, options
        self.deadline_ns = math.inf if options.timeout is None else self.generation.queued_ns + options.timeout * 1e9
        self.cache: Cache | None = None
        self.interruption: Ending | None = None
        self._owner = owner
        self._run: Run | None = None
        self._chunk = CHUNK_TOKENS
        self._context = contextvars.copy_context()  # Its runs join the caller's trace, whichever thread starts them.

    def interrupt(self, ending: Ending) -> None:
        """Any thread may call it."""
        self.interruption = self.interruption or ending
        if self._owner.withdraw(self):
            self._owner.finish(self, self.interruption)
        elif (run := self._run) is not None:
            run.cancel()

    def follows(self, other: "Stepper") -> bool:
        """Whether it would compute the very page that another, no less urgent, is about to."""
        if other.cache is None or other.options.priority > self.options.priority:
            return False
        stop = other.cache.length + PAGE_TOKENS
        return stop < len(self.tokens) and stop <= len(other.tokens) and self.tokens[:stop] == other.tokens[:stop]

    def expiry(self) -> FoxfireError:
        return FoxfireError(Status.DEADLINE_EXCEEDED, f"the timeout of {self.options.timeout:g} s passed")

    def start_run(self, *, continues: bool) -> None:
        """Queue the next run. If that is refused, nothing follows but the exception."""
        assert self.cache is not None
        options = self.options
        timeout = None if options.timeout is None else (self.deadline_ns - time.monotonic_ns()) / 1e9
        run = self._run = self._context.run(
            self.cache.prepare,
            self.tokens,
            self._chunk,
            priority=options.priority,
            timeout=timeout,
            trace=options.trace,
        )
        run.continues = continues
        if self.interruption is not None:  # It came too early to see this run.
            run.cancel()
        self._owner.network.start(run)
        run.add_done_callback(self._after_run)

    def go_on(self) -> None:
        try:
            self.start_run(continues=True)
        except Exception as error:
            self._fail(as_foxfire_error(error, "generating"))

    def _after_run(self, run: Run) -> None:
        generation, self._run = self.generation, None
        generation.started_ns = generation.started_ns or run.started_ns
        generation.compute_ns += run.compute_ns
        if run.error is not None:
            self._fail(run.error)
            return
        try:
            ending = self._take_result(run)
        except Exception as error:
            ending = as_foxfire_error(error, "generating")
        if ending is not None:
            self._owner.finish(self, ending)
            return
        self.go_on()
        if run.rows > 1:  # Others may be waiting for this part of the prompt.
            self._owner.start_waiting()

    def _take_result(self, run: Run) -> Ending | None:
        assert self.cache is not None
        generation, options = self.generation, self.options
        self.cache.commit()
        if self.cache.length < len(self.tokens) or self.interruption is not None:
            return self.interruption
        (logits,) = run.result().values()
        token = options.sampler.choose(logits.reshape(-1))  # type: ignore[union-attr]
        generation.generated += 1
        if token in options.end_ids:
            return "stop"
        self.tokens.append(token)
        generation.add_token(token)
        return self.interruption or ("length" if generation.generated == options.max_tokens else None)

    def _fail(self, error: FoxfireError) -> None:
        """A failed run has left the cache as it was. Short of memory, a smaller chunk may fit, or the same later."""
        assert self.cache is not None
        chunk = min(self._chunk, len(self.tokens) - self.cache.length)
        if self.interruption is not None:
            self._owner.finish(self, self.interruption)
        elif time.monotonic_ns() >= self.deadline_ns:
            self._owner.finish(self, self.expiry())
        elif error.status != Status.NO_DEVICE_MEMORY:
            self._owner.finish(self, error)
        elif chunk > 1:
            self._chunk = chunk // 2
            self.go_on()
        else:
            self._chunk = CHUNK_TOKENS
            self._owner.set_aside(self, error)
