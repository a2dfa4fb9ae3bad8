"""The state that a sequence of runs carries from one to the next.

A backend only ever reads state. What a run gives for it is first *staged*: kept beside the old value or, for a state
that grows, written into the spare room behind it. The scheduler commits that if the run succeeds and drops it
otherwise, so a run that fails, is cancelled or is tried again finds the state as it was.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foxfire.dtypes import Array, describe_tensor
from foxfire.errors import FoxfireError, Status
from foxfire.host.binder import conform, list_names
from foxfire.host.devices.device import DeviceManager
from foxfire.host.running.itinerary import CompiledPartition
from foxfire.host.states import StateSpec
from foxfire.limits import LIMITS, check_tensor_size
from foxfire.values import PlacedValue, Tensor, move, to_host, view_along


@dataclass(frozen=True, eq=False)
class _Holding:
    """Stands for one tensor in its device's account."""

    device: DeviceManager


class _StateTensor(NamedTuple):
    """`value` is the front of `block`, or all of it."""

    value: Tensor
    block: Tensor
    holding: _Holding


class RunSequence:
    """It has one job at a time, which alone calls `stage`. The scheduler's lock guards the rest.

    `pins` gives the one replica that it uses of each partition that reads or writes state. Once it has been closed or
    has expired, `end_cause` says so.
    """

    def __init__(
        self, specs: Sequence[StateSpec], partitions: Sequence[CompiledPartition], idle_seconds: float
    ) -> None:
        self.specs = specs
        self.idle_seconds = idle_seconds
        self.expires_ns = math.inf
        self.end_cause: str | None = None
        self.pins: dict[CompiledPartition, DeviceManager] = {}
        self._homes: dict[str, DeviceManager] = {}
        for spec in specs:
            readers = [each for each in partitions if spec.input in each.inputs]
            users = readers + [each for each in partitions if spec.output in each.outputs]
            for partition in users:
                if partition not in self.pins:
                    self.pins[partition] = min(partition.executables, key=DeviceManager.state_load)
            self._homes[spec.input] = self.pins[users[0]]
        self._committed: dict[str, _StateTensor] = {}
        self._staged: dict[str, _StateTensor] = {}
        self._holdings: set[_Holding] = set()

    def fill(self, initial: Mapping[str, Any], room: int) -> None:
        """Take the first values, with `room` for so many positions along each axis that grows."""
        if unknown := [name for name in initial if name not in self._homes]:
            message = f"the model carries no input {unknown[0]!r:.200}; it carries {list_names(self._homes)}"
            raise FoxfireError(Status.INVALID_NAME, message)
        for spec in self.specs:
            try:
                value = spec.as_kept(initial.get(spec.input, spec.initial))
                self._staged[spec.input] = self._copy_of(spec, value, room, leave_working=True)
            except FoxfireError as error:
                raise error.within(f"carried input {spec.input!r}") from None
        self.commit()

    def values(self) -> dict[str, Tensor]:
        return {name: state.value for name, state in self._committed.items()}

    def read(self) -> dict[str, Array]:
        """A copy on the host of the state as the last successful run left it, by the inputs' names."""
        if not (values := self.values()) and self.end_cause is not None:
            raise FoxfireError(Status.INVALID_STATE, str(self.end_cause))
        return {spec.input: spec.as_in_model(np.array(to_host(values[spec.input]))) for spec in self.specs}

    def stage(self, outputs: Mapping[str, PlacedValue], owned: Container[str]) -> None:
        """Keep what `outputs` give for the state. Those that are `owned` have no other owner, and need no copy."""
        total = sum([getattr(value, "nbytes", 0) for value in (*self.values().values(), *outputs.values())])
        for spec in self.specs:
            if spec.output not in outputs:
                continue
            try:
                value: Any = conform(outputs[spec.output], spec.declared)
                if spec.axis is not None:
                    state = self._extended(spec, spec.axis, value, total)
                elif spec.output in owned:
                    holding = self._hold(spec, value.nbytes, leave_working=False)
                    value = move(value, holding.device.memory)
                    state = _StateTensor(value, value, holding)
                else:
                    state = self._copy_of(spec, value, 0, leave_working=False)
            except FoxfireError as error:
                raise error.within(f"carried input {spec.input!r}") from None
            self._staged[spec.input] = state

    def commit(self) -> None:
        self._committed = self._committed | self._staged
        self.drop_staged()

    def drop_staged(self) -> None:
        self._staged = {}
        for holding in self._holdings.difference([state.holding for state in self._committed.values()]):
            holding.device.drop_state(holding)
            self._holdings.remove(holding)

    def free(self) -> None:
        self._committed = {}
        self.drop_staged()

    def _extended(self, spec: StateSpec, axis: int, new: Tensor, total_bytes: int) -> _StateTensor:
        """The state with `new` behind it. `total_bytes` is about what all of the sequence's states will take."""
        state = self._committed[spec.input]
        shape = state.value.shape
        if _resized(new.shape, axis, shape[axis]) != shape:
            code = spec.declared.code
            message = f"{describe_tensor(code, new.shape)} cannot be appended to {describe_tensor(code, shape)}"
            raise FoxfireError(Status.MISMATCHING_SHAPE, f"{message} along axis {axis}")
        start, stop = shape[axis], shape[axis] + new.shape[axis]
        if stop > state.block.shape[axis]:
            # Growing by half copies each position three times at most. Spare room is not worth a refusal, though.
            has_plenty = state.holding.device.spare_bytes >= 2 * total_bytes
            is_small = 2 * (state.value.nbytes + new.nbytes) <= LIMITS.max_tensor_bytes
            room = stop + stop // 2 if has_plenty and is_small else stop
            state = self._copy_of(spec, state.value, room, leave_working=True)
        memory = state.holding.device.memory
        memory.copy(move(new, memory), view_along(state.block, axis, start, stop))
        return state._replace(value=view_along(state.block, axis, 0, stop))

    def _copy_of(self, spec: StateSpec, value: Tensor, room: int, *, leave_working: bool) -> _StateTensor:
        axis, shape = spec.axis, value.shape
        if axis is not None:
            shape = _resized(shape, axis, max(room, shape[axis]))
        check_tensor_size(shape, value.dtype.itemsize)
        holding = self._hold(spec, math.prod(shape) * value.dtype.itemsize, leave_working=leave_working)
        memory = holding.device.memory
        block = memory.allocate(shape, value.dtype)
        front = block if axis is None else view_along(block, axis, 0, value.shape[axis])
        if value.nbytes:
            memory.copy(move(value, memory), front)
        return _StateTensor(front, block, holding)

    def _hold(self, spec: StateSpec, nbytes: int, *, leave_working: bool) -> _Holding:
        holding = _Holding(self._homes[spec.input])
        self._holdings.add(holding)
        holding.device.hold_state(holding, nbytes, leave_working=leave_working)
        return holding


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
