"""One device: its backend, its memory account and its cores."""

import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from foxfire.backends import create_backend
from foxfire.backends.protocol import Executable
from foxfire.context import RunContext
from foxfire.errors import FoxfireError, Status
from foxfire.host.devices.spec import DeviceSpec, describe_size
from foxfire.tracing import Trace
from foxfire.values import HOST_MEMORY, PlacedValue, Tensor, is_in, move

# A signal that the system gave to another thread wakes no waiter.
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Footprint:
    """Weights and carried state are `lasting`. Working memory is needed only in a run, so partitions take turns."""

    lasting: int = 0
    working: int = 0

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.lasting + other.lasting, max(self.working, other.working))

    @property
    def total(self) -> int:
        return self.lasting + self.working


class IdleKeeper(Protocol):
    """Keeps results in case they are wanted again, until something else needs their room."""

    def idle_bytes(self) -> int: ...

    def release_idle(self, nbytes: int) -> None:
        """Free that much, or all. It is called with the device's lock."""


class DeviceManager:
    def __init__(self, spec: DeviceSpec, *, own_pool: bool = False) -> None:
        self.spec = spec
        self.name = spec.name
        options = dict(spec.options)
        if spec.backend == "cpu" and (own_pool or spec.cores):
            options["pool"] = spec.name
            if spec.cores:
                options["cores"] = "+".join(map(str, sorted(spec.cores)))
        self.backend = create_backend(spec.backend, spec.threads, options)
        self.memory = self.backend.memory
        self.memory_bytes = spec.memory or self.memory.capacity()
        self._reservations: dict[object, Footprint] = {}
        self._states: dict[object, int] = {}
        self._keepers: tuple[IdleKeeper, ...] = ()
        self.forget_runs()

    def forget_runs(self) -> None:
        """Start with no run in progress, as the child of a fork must."""
        self._lock = threading.RLock()  # A collected Session may refund its memory from inside any call.
        self._claims: dict[DeviceContext, int] = {}
        self.busy: set[DeviceContext] = set()  # The scheduler fills the slots.
        self.paused: set[DeviceContext] = set()  # They have left their slots, and keep their claims.
        self.state_bytes = sum(self._states.values())
        self._add_up()

    @property
    def free_slots(self) -> int:
        return self.spec.runs - len(self.busy)

    @property
    def resident(self) -> Footprint:
        """What the models and their sequences keep here, and the least that must stay free for them to run."""
        return self._reserved + Footprint(self.state_bytes)

    @property
    def used_bytes(self) -> int:
        """Weights, carried state, and the working memory of the runs in progress."""
        return self._reserved.lasting + self.state_bytes + sum(self._claims.values())

    @property
    def spare_bytes(self) -> int:
        """What more could be kept here, and leave both the runs in progress and the least run their room."""
        working = max(self._reserved.working, sum(self._claims.values()))
        return self.memory_bytes - self._reserved.lasting - self.state_bytes - working

    @property
    def room_for_state(self) -> int:
        """What all states together could take, beside the models that are loaded."""
        return self.memory_bytes - self._reserved.total

    @property
    def idle_bytes(self) -> int:
        """Working memory and results that are kept for later runs. They count until something needs their room."""
        arenas = self.backend.arenas
        kept = 0 if arenas is None else arenas.idle_bytes()
        for keeper in self._keepers:
            kept += keeper.idle_bytes()
        return kept

    @property
    def network_count(self) -> int:
        return len(self._reservations)

    def reserve(self, owner: object, footprint: Footprint) -> None:
        with self._lock:
            needed = (self.resident + footprint + Footprint(working=sum(self._claims.values()))).total
            if needed > self.memory_bytes:
                raise self.no_room("the model", footprint.total, self.used_bytes)
            self._reservations[owner] = footprint
            self._add_up()
            self._make_room(self.used_bytes)

    def refund(self, owner: object) -> None:
        with self._lock:
            if self._reservations.pop(owner, None) is not None:
                self._add_up()
                if self.backend.arenas is not None:  # They may have grown for this model alone.
                    self.backend.arenas.release_idle()

    def state_load(self) -> tuple[float, int]:
        """Of several replicas, a new sequence goes to the one where this is least."""
        return self.state_bytes / self.memory_bytes, len(self._states)

    def hold_state(self, owner: object, nbytes: int, *, leave_working: bool) -> None:
        """Count a tensor of carried state. One that will only replace another need not `leave_working` memory."""
        with self._lock:
            free = self.spare_bytes if leave_working else self.memory_bytes - self.used_bytes
            if nbytes > free:
                for context in self.busy | self.paused:
                    if context.thread == threading.get_ident():
                        context.is_crowded_out = nbytes <= free + self._paused_bytes(context)
                raise self.no_room("the state", nbytes, self.memory_bytes - max(free, 0))
            self._states[owner] = nbytes
            self.state_bytes += nbytes
            self._make_room(self.used_bytes)

    def drop_state(self, owner: object) -> None:
        with self._lock:
            if owner in self._states:
                self.state_bytes -= self._states[owner]
                del self._states[owner]

    def count_idle(self, keeper: IdleKeeper) -> None:
        """Until `forget_idle`."""
        with self._lock:
            self._keepers += (keeper,)

    def forget_idle(self, keeper: IdleKeeper) -> None:
        with self._lock:
            self._keepers = tuple(each for each in self._keepers if each is not keeper)

    def claim(self, context: "DeviceContext", nbytes: int) -> None:
        """Set the working memory of one run."""
        with self._lock:
            others = self.used_bytes - self._claims.get(context, 0)
            if others + nbytes > self.memory_bytes:
                context.is_crowded_out = others + nbytes - self._paused_bytes(context) <= self.memory_bytes
                raise self.no_room("the run", nbytes, others)
            self._claims[context] = nbytes
            self._make_room(others + nbytes)

    def unclaim(self, context: "DeviceContext") -> None:
        """It may be called again."""
        self._claims.pop(context, None)
        if context.took_spare:  # Its arena was larger than its claim, and others may have taken that room since.
            self._make_room(self.used_bytes)

    def run(
        self,
        executable: Executable,
        inputs: Mapping[str, PlacedValue],
        outputs: Sequence[str],
        context: "DeviceContext",
    ) -> dict[str, PlacedValue]:
        """Compute on the calling thread, which keeps to the device's cores meanwhile."""
        before = os.sched_getaffinity(0) if self.spec.cores and hasattr(os, "sched_setaffinity") else None
        try:
            if before and self.spec.cores:
                os.sched_setaffinity(0, self.spec.cores)
            context.raise_if_cancelled()
            return executable.run(inputs, outputs, context)
        finally:
            self.unclaim(context)
            if before:
                os.sched_setaffinity(0, before)

    def _paused_bytes(self, asker: "DeviceContext") -> int:
        """What the runs that take turns with this one hold."""
        others = (self.paused | self.busy if asker in self.paused else self.paused.copy()) - {asker}
        return sum([self._claims.get(context, 0) for context in others])

    def _make_room(self, used_bytes: int) -> None:
        if used_bytes + self.idle_bytes <= self.memory_bytes:
            return
        if self.backend.arenas is not None:
            self.backend.arenas.release_idle()
        for keeper in self._keepers:
            if (excess := used_bytes + self.idle_bytes - self.memory_bytes) > 0:
                keeper.release_idle(excess)

    def _add_up(self) -> None:
        while True:
            counted = dict(self._reservations)
            self._reserved = sum(counted.values(), Footprint())
            if counted == self._reservations:  # A refund by the garbage collector may interrupt the sum.
                return

    def no_room(self, what: str, needed: int, taken: int) -> FoxfireError:
        free, size = describe_size(self.memory_bytes - taken), describe_size(self.memory_bytes)
        message = f"{what} needs {describe_size(needed)}, and device {self.name!r} has {free} of its {size} free"
        return FoxfireError(Status.NO_DEVICE_MEMORY, message)


class DeviceContext(RunContext):
    """One partition's share of a run, whose working memory counts against its device."""

    thread: int | None = None  # That which computes it, once one has taken it up.
    took_spare = False
    is_crowded_out = False  # Whether it was refused memory only because of the runs that it takes turns with.
    on_pause: Callable[[], None] | None = None  # Set with `pause_flag`. It returns when the run may go on.
    is_waiting = False  # Whether its thread is inside `on_pause`.
    last_turn_ns = 0  # When it was last paused after a whole turn.
    _wake_ups: "queue.SimpleQueue[None] | None" = None
    _claimed = 0  # By the backend.
    _input_bytes = 0  # Of the inputs that had to be put in the device's memory.

    def __init__(self, device: DeviceManager, trace: Trace | None) -> None:
        RunContext.__init__(self, trace)
        self.device = device
        self.begun_ns = self.since_ns = time.monotonic_ns()  # It has held its slot since the second.

    @property
    def was_paused(self) -> bool:
        return self._wake_ups is not None

    def pause(self) -> None:
        """Leave the slot, with `pause_flag` set. The scheduler's lock guards this and `resume`."""
        self._wake_ups = self._wake_ups or queue.SimpleQueue()
        self.device.paused.add(self)
        self.device.busy.discard(self)

    def resume(self, now: int) -> None:
        self.since_ns = now
        self.device.busy.add(self)
        self.device.paused.discard(self)
        if self.is_waiting:
            self._wake()
        else:  # It has been inside one step all along.
            self.pause_flag.value = 0

    def give_way(self) -> None:
        if (wait_for_turn := self.on_pause) is not None:
            wait_for_turn()

    def sleep(self) -> None:
        """Until it may have been resumed or cancelled."""
        assert self._wake_ups is not None
        with contextlib.suppress(queue.Empty):
            self._wake_ups.get(timeout=_POLL_SECONDS)

    def cancel(self, cause: FoxfireError) -> None:
        RunContext.cancel(self, cause)
        self._wake()

    def claim_memory(self, nbytes: int) -> None:
        if nbytes > self._claimed:
            RunContext.claim_memory(self, nbytes)
            try:
                self.device.claim(self, self._input_bytes + nbytes)
            except FoxfireError:
                if not self.is_crowded_out or not self.pause_flag.value:
                    raise
                self.between_steps()  # The run that has taken its slot may be over by its next turn.
                self.is_crowded_out = False
                self.device.claim(self, self._input_bytes + nbytes)
            self._claimed = nbytes

    def has_room_for(self, nbytes: int) -> bool:
        device, self.took_spare = self.device, True
        return device.used_bytes + device.idle_bytes - self._claimed + nbytes <= device.memory_bytes

    def bring(self, value: PlacedValue) -> PlacedValue:
        """An input as the device takes it."""
        memory = self.device.memory
        if is_in(value, memory):
            return value
        if memory is not HOST_MEMORY:
            self._claim_input(getattr(value, "nbytes", 0))
        return move(value, memory)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """Room on the device for an input."""
        self._claim_input(math.prod(shape) * dtype.itemsize)
        return self.device.memory.allocate(shape, dtype)

    def _wake(self) -> None:
        if self._wake_ups is not None:
            self._wake_ups.put(None)

    def _claim_input(self, nbytes: int) -> None:
        self._input_bytes += nbytes
        self.device.claim(self, self._input_bytes)
