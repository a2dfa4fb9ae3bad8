"""A loaded decoder, and the line in which generations wait for cache memory or for a prefix."""

from __future__ import annotations

import bisect
import functools
import math
import operator
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from foxfire.cache.sources import ModelSource, as_source
from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing
from foxfire.host.manager import HostManager
from foxfire.host.placing.plan import PlanSource
from foxfire.host.running.job import as_foxfire_error
from foxfire.host.running.run import check_seconds
from foxfire.host.running.threads import Alarm
from foxfire.text.decoding.caches import CHUNK_TOKENS, MAX_RUNNING
from foxfire.text.decoding.generation import Ending, Generation, Listener
from foxfire.text.decoding.loading import load_caches
from foxfire.text.decoding.sampling import Sampler, Sampling
from foxfire.text.decoding.stepper import GenerationOptions, Stepper
from foxfire.tracing import Trace

if TYPE_CHECKING:
    from foxfire.graph.function import Function

_GREEDY = Sampling()
_rank = operator.attrgetter("options.priority", "generation.queued_ns")


def is_decoder(function: Function) -> bool:
    """Whether the model is given what it computed of earlier tokens. `Decoder` may still refuse it, and say why."""
    with importing():
        from foxfire.analysis.decoders import state_pairs
    return bool(state_pairs(function))


class Decoder:
    """`config` is the model's config.json, for what its graph leaves open. Any thread may use a decoder."""

    def __init__(
        self,
        host: HostManager,
        model: Function | ModelSource,
        *,
        name: str,
        plan: PlanSource = None,
        context_limit: int | None = None,
        config: Mapping[str, Any] | None = None,
        max_queue: int | None = None,
    ) -> None:
        options = {"name": name, "plan": plan, "max_queue": max_queue}
        self._caches, interface = load_caches(host, as_source(model), context_limit, config or {}, **options)
        self.network = self._caches.network
        self.context_limit = min(filter(None, (context_limit, self._caches.context_limit)), default=None)
        self.vocabulary_size = interface.vocabulary_size
        self._lock = threading.RLock()  # A collected iterator cancels its generation from inside any call.
        self._running: set[Stepper] = set()
        self._waiting: list[Stepper] = []
        self._alarm = Alarm(self._lock, self._expire_waiting, lambda: bool(self._waiting))
        self._closed = self._is_starting = False

    @property
    def is_packed(self) -> bool:
        """Whether generations of any lengths share steps, and prompts their prefixes."""
        return self.network.lane.in_place

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def start(
        self,
        prompt: Sequence[int],
        *,
        max_tokens: int | None = None,
        end_ids: Collection[int] = (),
        sampling: Sampling = _GREEDY,
        priority: int = 0,
        timeout: float | None = None,
        trace: Trace | None = None,
        listener: Listener | None = None,
    ) -> Generation:
        """Begin a generation or refuse it, without waiting.

        Without `max_tokens` it may fill the context, or the cache's memory if that is less, and takes memory as it
        grows. Otherwise it has all of its memory from the start.
        """
        tokens = self._checked_prompt(prompt)
        check_seconds("timeout", timeout)
        if not isinstance(priority, Integral):
            raise FoxfireError(Status.INVALID_VALUE, f"priority must be a whole number, got {priority!r}")
        most = self._most_tokens(len(tokens), max_tokens)
        room = len(tokens) - 1 + (min(most, CHUNK_TOKENS) if max_tokens is None else most)
        options = GenerationOptions(most, room, frozenset(end_ids), Sampler(sampling), priority, timeout, trace)
        stepper = Stepper(self, tokens, options, listener)
        if self._enter(stepper):
            try:
                stepper.start_run(continues=False)
            except FoxfireError:
                self._vacate(stepper)
                self.start_waiting()
                raise
        return stepper.generation

    def cancel_all(self, cause: FoxfireError | None = None) -> None:
        for generation in self._generations():
            generation.cancel(cause)

    def release(self) -> None:
        """Refuse new generations, wait for those that were admitted, and give the memory back."""
        self._closed = True
        for generation in self._generations():
            generation.wait()
        self.network.release()
        self._free()

    def release_then(self, done: Callable[[], None]) -> None:
        """As `release`, without waiting: the thread that ends the last generation calls `done`."""
        self._closed = True
        generations = self._generations()

        def go_on(_: Generation | None = None) -> None:
            while generations:
                if not (generation := generations.pop()).done:
                    generation.add_done_callback(go_on)
                    return
            self._free()
            self.network.release_then(done)

        go_on()

    # For the steppers.

    def finish(self, stepper: Stepper, ending: Ending) -> None:
        self._vacate(stepper)
        stepper.generation.end(ending)
        self.start_waiting()

    def set_aside(self, stepper: Stepper, shortage: FoxfireError) -> None:
        """Give a generation's memory to the others. It keeps its tokens, and takes them in again once one has ended."""
        with self._lock:
            if can_wait := len(self._running) > 1 and stepper.interruption is None and self._watch(stepper):
                self._vacate(stepper)
                bisect.insort(self._waiting, stepper, key=_rank)
        if not can_wait:
            self.finish(stepper, stepper.interruption or shortage)

    def withdraw(self, stepper: Stepper) -> bool:
        """Take it from the line, and say whether it was there."""
        with self._lock:
            if was_waiting := stepper in self._waiting:
                self._waiting.remove(stepper)
            return was_waiting

    def start_waiting(self) -> None:
        """One thread at a time does this, or generations that fail at once would start each other ever deeper."""
        with self._lock:
            if self._is_starting:
                return
            self._is_starting = True
        while (start := self._take_first_waiting()) is not None:
            start()

    # Checking a request.

    def _checked_prompt(self, prompt: Sequence[int]) -> list[int]:
        if not len(prompt):
            raise FoxfireError(Status.INVALID_VALUE, "the prompt has no tokens")
        size = self.vocabulary_size or np.iinfo(np.int32).max
        for token in prompt:
            if not (isinstance(token, int | np.integer) and 0 <= token < size):
                raise FoxfireError(Status.INVALID_VALUE, f"a token id must be from 0 to {size - 1}, got {token!r:.80}")
        return list(map(int, prompt))

    def _most_tokens(self, prompt_length: int, max_tokens: int | None) -> int:
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens > 0):
            raise FoxfireError(Status.INVALID_VALUE, f"max_tokens must be a whole number from 1, got {max_tokens!r}")
        total, capacity = prompt_length + (max_tokens or 1), self._caches.capacity
        asked = f"the prompt's {prompt_length} tokens and {max_tokens or 1} more"
        if total > (self.context_limit or math.inf):
            raise FoxfireError(Status.INVALID_VALUE, f"{asked} pass the model's context limit of {self.context_limit}")
        if total - 1 > capacity:  # The last token is never taken in.
            message = f"{asked} do not fit in the device's memory, which can cache {capacity} tokens"
            raise FoxfireError(Status.NO_DEVICE_MEMORY, message)
        return int(max_tokens or min(self.context_limit or math.inf, capacity + 1) - prompt_length)

    # The line.

    def _enter(self, stepper: Stepper) -> bool:
        """Whether it can run now. If not, it waits."""
        lane = self.network.lane
        with self._lock:
            if self._closed or lane.closed:
                raise lane.released_error()
            place = bisect.bisect(self._waiting, _rank(stepper), key=_rank)
            if place == 0 and self._open(stepper):
                return True
            if len(self._waiting) >= lane.max_queue:
                raise lane.full_error(f"max_queue is {lane.max_queue}")
            if not self._watch(stepper):
                raise FoxfireError(Status.NO_DEVICE_RESOURCES, "the system cannot start a thread, try again later")
            self._waiting.insert(place, stepper)
            return False

    def _open(self, stepper: Stepper) -> bool:
        """Give it a cache, unless it should wait. It raises if there is no room, and nobody who will leave any."""
        if len(self._running) >= MAX_RUNNING or (self.is_packed and any(map(stepper.follows, self._running))):
            return False
        try:
            stepper.cache = self._caches.open(stepper.tokens, max(stepper.options.room, len(stepper.tokens)))
        except FoxfireError as error:
            if error.status == Status.NO_DEVICE_MEMORY and self._running:
                return False
            raise
        if not stepper.generation.started_ns:
            stepper.generation.cached_tokens = stepper.cache.length
        self._running.add(stepper)
        return True

    def _vacate(self, stepper: Stepper) -> None:
        with self._lock:
            self._running.discard(stepper)
            cache, stepper.cache = stepper.cache, None
            if cache is not None:
                cache.close()

    def _take_first_waiting(self) -> Callable[[], None] | None:
        """What starts or refuses it, unless it must wait on. None overtakes it, so a large one is not kept out."""
        with self._lock:
            for stepper in self._waiting[:1]:
                try:
                    if self._open(stepper):
                        self.withdraw(stepper)
                        return stepper.go_on
                except Exception as error:
                    self.withdraw(stepper)
                    return functools.partial(stepper.generation.end, as_foxfire_error(error, "generating"))
            self._is_starting = False
            return None

    def _watch(self, stepper: Stepper) -> bool:
        """Whether its timeout will hold while it waits."""
        if stepper.deadline_ns < math.inf and not self._alarm.is_running:
            try:
                self._alarm.start()
            except FoxfireError:
                return False
        self._alarm.set(stepper.deadline_ns)
        return True

    def _expire_waiting(self) -> None:
        with self._lock:
            now = time.monotonic_ns()
            expired = [each for each in self._waiting if each.deadline_ns <= now]
            self._alarm.set(min([each.deadline_ns for each in self._waiting if each not in expired], default=math.inf))
        for stepper in expired:
            stepper.interrupt(stepper.expiry())

    def _generations(self) -> list[Generation]:
        """The waiting ones first, so that cancelling the others does not start them."""
        with self._lock:
            return [stepper.generation for stepper in (*reversed(self._waiting), *self._running)]

    def _free(self) -> None:
        with self._lock:
            self._alarm.close()
            self._caches.close()
