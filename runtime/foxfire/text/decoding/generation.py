"""One request for tokens, and what has come of it so far."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

from foxfire.errors import FoxfireError, Status

_log = logging.getLogger("foxfire.text")

FinishReason: TypeAlias = Literal["stop", "length"]
# Why a generation ends.
Ending: TypeAlias = FinishReason | FoxfireError
Listener: TypeAlias = Callable[["Generation"], None]


class Generation:
    """`tokens` grows until it is `done`, and then it has a `finish_reason` or an `error`.

    `generated` also counts an end token, which `tokens` leaves out. `cached_tokens` of the prompt did not have to be
    computed. The `listener` is called on a thread of the host after each token and at the end, and must not block.
    """

    done = False
    finish_reason: FinishReason | None = None
    error: FoxfireError | None = None
    generated = cached_tokens = 0
    started_ns = ended_ns = compute_ns = 0

    def __init__(self, interrupt: Callable[[Ending], None], listener: Listener | None) -> None:
        self.tokens: list[int] = []
        self.queued_ns = time.monotonic_ns()
        self._interrupt: Callable[[Ending], None] | None = interrupt
        self._listener = listener
        self._callbacks: list[Listener] = []
        self._changed = threading.Condition()
        self._ended = threading.Event()  # So that who waits for the end is not woken by each token.

    @property
    def queue_ns(self) -> int:
        """Until its first step."""
        return max((self.started_ns or self.ended_ns) - self.queued_ns, 0)

    def __iter__(self) -> Iterator[int]:
        """Wait for each token. Leaving the loop early cancels the generation."""
        taken = 0
        try:
            while True:
                with self._changed:
                    while taken == len(self.tokens) and not self.done:
                        self._changed.wait()
                    if taken == len(self.tokens):
                        break
                yield self.tokens[taken]
                taken += 1
        finally:
            self.cancel()
        if self.error is not None:
            raise self.error

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it is done, after at most `timeout` seconds."""
        self._ended.wait(timeout)
        return self.done

    def cancel(self, cause: FoxfireError | None = None) -> None:
        """End it with an error, as soon as its step lets go of its cache. It does nothing to a finished one."""
        if interrupt := self._interrupt:
            interrupt(cause or FoxfireError(Status.CANCELLED, "the generation was cancelled"))

    def stop(self) -> None:
        """End it as an end token would."""
        if interrupt := self._interrupt:
            interrupt("stop")

    def add_done_callback(self, callback: Listener) -> None:
        """Call `callback(generation)` once: on the thread that ends it, or now if it is done."""
        with self._changed:
            if not self.done:
                self._callbacks.append(callback)
                return
        self._call(callback)

    # The rest is for the decoder.

    def add_token(self, token: int) -> None:
        with self._changed:
            self.tokens.append(token)
            self._changed.notify_all()
        if self._listener is not None:
            self._call(self._listener)

    def end(self, ending: Ending) -> None:
        with self._changed:
            if isinstance(ending, FoxfireError):
                self.error = ending
            else:
                self.finish_reason = ending
            self.ended_ns, self.done, self._interrupt = time.monotonic_ns(), True, None
            self._changed.notify_all()
        self._ended.set()
        callbacks, self._callbacks, self._listener = [self._listener, *self._callbacks], [], None
        for callback in filter(None, callbacks):
            self._call(callback)

    def _call(self, listener: Listener) -> None:
        try:
            listener(self)
        except Exception:
            _log.exception("a listener of a generation failed")
            self.cancel()
