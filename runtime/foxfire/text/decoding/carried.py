"""Any decoder, as it was exported, on the host's carried state."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from foxfire.analysis.stepping import DecoderInterface
from foxfire.cache.sources import ModelSource
from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Batching, HostManager, Run
from foxfire.state import Carried

# During a step a cache may exist three times: as it was, as the backend reads it, and extended.
_COPIES = 3


class CarriedCaches:
    """Generations share a step if the model's rows are independent and their caches have the same length.

    A model whose positions are coded differently from `recodes_at` tokens on takes them all in again there. `model`
    gives only the logits of its last position.
    """

    def __init__(
        self,
        host: HostManager,
        model: ModelSource,
        interface: DecoderInterface,
        recodes_at: int | None,
        **options: Any,
    ) -> None:
        pairs = [Carried(state.input, state.output, np.zeros(state.shape, state.dtype)) for state in interface.states]
        self.network = host.add(model, carried=pairs, batching=Batching(), **options)
        self.context_limit = interface.position_limit
        self.interface, self.recodes_at = interface, recodes_at
        self._devices = {device for partition in self.network.lane.partitions for device in partition.executables}
        growing = [state for state in interface.states if state.token_axis is not None]
        self._token_bytes = sum(math.prod(filter(None, each.shape)) * each.dtype.itemsize for each in growing)
        self._promised = 0
        self._lock = threading.Lock()

    @property
    def capacity(self) -> int:
        memory = sum(device.room_for_state for device in self._devices)
        return memory // max(_COPIES * self._token_bytes, 1)

    def open(self, tokens: Sequence[int], room: int) -> "_CarriedCache":
        return _CarriedCache(self, room)

    def promise(self, tokens: int) -> None:
        """The host counts a state that is replaced only as it grows, which is too late to keep others waiting."""
        with self._lock:
            if tokens > 0 and self._promised + tokens > self.capacity:
                raise FoxfireError(Status.NO_DEVICE_MEMORY, f"the device has no room for {tokens} more cached tokens")
            self._promised += tokens

    def close(self) -> None:
        pass


class _CarriedCache:
    def __init__(self, caches: CarriedCaches, room: int) -> None:
        self._caches, self._network, self._room = caches, caches.network, room
        self.length = self._prepared_length = 0
        caches.promise(room)
        try:
            self._sequence = self._network.open_sequence(room=room)
        except BaseException:
            caches.promise(-room)
            raise

    def prepare(self, tokens: Sequence[int], most: int, **options: Any) -> Run:
        caches, interface = self._caches, self._caches.interface
        if len(tokens) > self._room:
            caches.promise(len(tokens) - self._room)
            self._room = len(tokens)
        if self.length and len(tokens) == caches.recodes_at:
            self._network.close_sequence(self._sequence)
            self._sequence, self.length = self._network.open_sequence(room=self._room), 0
        if interface.takes_one_token:
            most = 1
        elif not interface.takes_chunks or caches.recodes_at is not None:
            most = len(tokens)
        new = tokens[self.length : self.length + most]
        self._prepared_length = self.length + len(new)
        feed = interface.feed(new, self.length)
        return self._network.prepare(feed, [interface.logits], sequence=self._sequence, **options)

    def commit(self) -> None:
        self.length = self._prepared_length

    def close(self) -> None:
        self._network.close_sequence(self._sequence)
        self._caches.promise(-self._room)
