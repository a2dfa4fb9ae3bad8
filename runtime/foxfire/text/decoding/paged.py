"""A packed decoder, whose generations all share each step and one pool of pages."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from foxfire.analysis.stepping import PackedInputs, PagedLayout
from foxfire.cache.sources import ModelSource
from foxfire.errors import FoxfireError
from foxfire.host.devices.device import DeviceContext, DeviceManager
from foxfire.host.manager import Batching, HostManager, Run
from foxfire.host.running.batching import RunInputs
from foxfire.limits import LIMITS, PAGE_TOKENS
from foxfire.text.decoding.caches import CHUNK_TOKENS, MAX_RUNNING
from foxfire.text.decoding.pages import PagePool, pages_for
from foxfire.values import PlacedValue


class JoinedSteps:
    """Joins runs by laying their tokens end to end. A batch has room for one chunk and a token of every generation."""

    settings = Batching(max_batch_size=CHUNK_TOKENS + MAX_RUNNING, in_place=True)

    def __init__(self, inputs: PackedInputs) -> None:
        self._inputs = inputs

    def classify(self, feed: RunInputs) -> tuple[int, Hashable | None]:
        return len(feed[self._inputs.tokens]), ()

    def join(self, name: str, feeds: Sequence[RunInputs], context: DeviceContext) -> PlacedValue:
        parts = [feed[name] for feed in feeds]
        if name == self._inputs.cache:
            return parts[0]
        if name == self._inputs.offsets:
            return np.cumsum([0, *(part[1] for part in parts)])
        if name != self._inputs.pages:
            return np.concatenate(parts)
        table = np.zeros((len(parts), max(part.size for part in parts)), np.int64)
        for row, part in zip(table, parts, strict=True):
            row[: part.size] = part[0]
        return table

    def split(self, name: str, value: Any, feeds: Sequence[RunInputs]) -> Sequence[PlacedValue]:
        return [value[:, index : index + 1] for index in range(len(feeds))]


def _budget(device: DeviceManager) -> int:
    """Caches leave an eighth, since a step of many tokens needs more working memory than the host keeps free."""
    return device.room_for_state - device.room_for_state // 8


class PagedCaches:
    """The devices that read the cache are charged equal shares of it. A shared page counts for each of its users."""

    def __init__(self, host: HostManager, model: ModelSource, packed: PagedLayout, **options: Any) -> None:
        self.network = host.add(model, batching=JoinedSteps(packed.inputs), **options)
        self.context_limit: int | None = packed.context_limit
        self.inputs = packed.inputs
        readers = [each for each in self.network.lane.partitions if packed.inputs.cache in each.inputs]
        self._devices = list(dict.fromkeys(device for each in readers for device in each.executables))
        most_bytes = min(LIMITS.max_tensor_bytes, sum(device.memory_bytes for device in self._devices))
        count = min(most_bytes // (4 * packed.page_floats), 2 * MAX_RUNNING * pages_for(packed.context_limit))
        try:
            self.pool = PagePool(max(count, 1), packed.page_floats)
        except BaseException:
            self.network.release()
            raise
        self._page_share = -(-self.pool.page_bytes // len(self._devices))
        for device in self._devices:
            device.count_idle(self.pool)

    @property
    def capacity(self) -> int:
        return min(min(map(_budget, self._devices)) // self._page_share, self.pool.count) * PAGE_TOKENS

    def open(self, tokens: Sequence[int], room: int) -> "_PagedCache":
        return _PagedCache(self, tokens, room)

    def charge(self, pages: int) -> object:
        """The receipt is for `refund`."""
        receipt, nbytes = object(), pages * self._page_share
        try:
            for device in self._devices:
                if device.state_bytes + nbytes > _budget(device):
                    raise device.no_room(
                        "the cache", nbytes, device.memory_bytes - _budget(device) + device.state_bytes
                    )
                device.hold_state(receipt, nbytes, leave_working=True)
        except FoxfireError:
            self.refund(receipt)
            raise
        return receipt

    def refund(self, receipt: object) -> None:
        for device in self._devices:
            device.drop_state(receipt)

    def close(self) -> None:
        self.pool.release_idle(self.pool.idle_bytes())
        for device in self._devices:
            device.forget_idle(self.pool)


class _PagedCache:
    def __init__(self, caches: PagedCaches, tokens: Sequence[int], room: int) -> None:
        self._caches, self._pool = caches, caches.pool
        # The pages come first, so that the device does not drop those of this very prompt to make room.
        self._pages, self.length = self._pool.lease(tokens[:-1], pages_for(room))
        self._receipts: list[object] = []
        self._prepared: Sequence[int] = ()
        self._table = np.zeros((1, 0), np.int64)
        try:
            self._receipts.append(caches.charge(len(self._pages)))
        except FoxfireError:
            self.close()
            raise

    def prepare(self, tokens: Sequence[int], most: int, **options: Any) -> Run:
        names, start = self._caches.inputs, self.length
        new = self._prepared = tokens[start : start + most]
        if (needed := pages_for(start + len(new))) != self._table.size:
            self._grow_to(needed)
            self._table = np.array([[page.number for page in self._pages[:needed]]], np.int64)
        feed = {
            names.tokens: np.array(new, np.int64),
            names.positions: np.arange(start, start + len(new)),
            names.offsets: np.array([0, len(new)]),
            names.past: np.array([start]),
            names.pages: self._table,
            names.cache: self._pool.array,
        }
        return self._caches.network.prepare(feed, **options)

    def commit(self) -> None:
        self._pool.record(self._pages, self.length, self._prepared)
        self.length += len(self._prepared)

    def close(self) -> None:
        self._pool.give_back(self._pages)
        for receipt in self._receipts:
            self._caches.refund(receipt)

    def _grow_to(self, count: int) -> None:
        if (missing := count - len(self._pages)) > 0:
            self._receipts.append(self._caches.charge(missing))
            self._pool.extend(self._pages, missing)
