"""Chooses a step's tile by timing each on the card, once for all sizes that are alike, and remembers the choice."""

import hashlib
from collections.abc import Mapping

from foxfire.backends.cuda.machine.lanes import Lane
from foxfire.backends.cuda.machine.memory import CudaMemory
from foxfire.backends.cuda.machine.packing import NOWHERE, Graphs, Packed, Work
from foxfire.backends.cuda.machine.steps import Choice, SizedStep
from foxfire.compiler.run import cache
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.forking import fork_safe_lock

_MAX_REMEMBERED = 1 << 16
# A brief kernel is repeated, in one graph, until the time of launching it no longer counts.
_TRIAL_NS = 200_000
_MAX_REPEATS = 16
_TRIALS = 3

_Key = tuple[str, tuple[int, ...], tuple[int, ...]]


def _key(step: SizedStep) -> _Key:
    """Sizes are alike if they round up to the same power of two."""
    return step.loaded.digest, tuple(step.tiles), tuple([(each - 1).bit_length() for each in step.integers.values()])


class Tuner:
    """Unless it `is_timing`, every step gets the first tile that suits it."""

    def __init__(self, memory: CudaMemory, is_timing: bool) -> None:
        self._memory, self._driver, self._is_timing = memory, memory.driver, is_timing
        self._remembered: dict[_Key, int] = {}
        self._lock = fork_safe_lock()  # Two timings at once would disturb each other.

    def known_tile(self, step: SizedStep) -> int | None:
        if len(step.tiles) == 1 or not self._is_timing:
            return step.tiles[0]
        if (tile := self._remembered.get(key := _key(step))) is not None:
            return tile
        stored = cache.read(self._file_name(key))
        return self._remember(key, stored[0]) if stored and stored[0] in step.tiles else None

    def _remember(self, key: _Key, tile: int) -> int:
        if len(self._remembered) >= _MAX_REMEMBERED:
            self._remembered.clear()
        self._remembered[key] = tile
        return tile

    def _file_name(self, key: _Key) -> str:
        return hashlib.sha256(repr(("tile", self._driver.name, key)).encode()).hexdigest()

    def best_tile(self, step: SizedStep, choices: Mapping[int, Choice], addresses: Array, lane: Lane) -> int:
        """Called in a run, when the step is next, so that it is timed on real inputs. It leaves them as they were."""
        with self._lock:
            if (tile := self.known_tile(step)) is not None:
                return tile
            if not all(choice.works for choice in choices.values()):
                return step.tiles[0]
            try:
                times = self._times(step, choices, addresses, lane)
            except FoxfireError as error:
                if error.status is not Status.NO_DEVICE_MEMORY:
                    raise
                return step.tiles[0]
            tile = min(times, key=times.__getitem__)
            cache.write(self._file_name(_key(step)), bytes([tile]))
            return self._remember(_key(step), tile)

    def _times(self, step: SizedStep, choices: Mapping[int, Choice], addresses: Array, lane: Lane) -> dict[int, float]:
        mover = self._memory.mover()
        saved = [((number, 0), self._memory.pool.take(size), size) for number, size in step.overwritten if size]
        restoring = [mover.copy(place, (NOWHERE, copy.address), size) for place, copy, size in saved]
        self._run([mover.copy((NOWHERE, copy.address), place, size) for place, copy, size in saved], addresses, lane)
        try:
            return {tile: self._time([*restoring, *choice.works], addresses, lane) for tile, choice in choices.items()}
        finally:
            self._run(restoring, addresses, lane)

    def _run(self, works: list[Work], addresses: Array, lane: Lane) -> None:
        packed = Packed(works, addresses)
        for launch in packed.launches:
            self._driver.launch(launch, lane.stream)
        self._driver.finish(lane.stream)

    def _time(self, works: list[Work], addresses: Array, lane: Lane) -> float:
        once = self._least_time(works, addresses, lane, 2)  # The first launch also loads the code.
        repeats = min(_TRIAL_NS // max(once, 1), _MAX_REPEATS)
        return self._least_time(works * repeats, addresses, lane, _TRIALS) / repeats if repeats else once

    def _least_time(self, works: list[Work], addresses: Array, lane: Lane, trials: int) -> int:
        driver, (start, end), times = self._driver, lane.events(2), []
        graphs = Graphs(driver, works, addresses, len(works))
        for _ in range(trials):
            driver.record(start, lane.stream)
            graphs.replay(0, lane.stream)
            driver.record(end, lane.stream)
            driver.wait(end)
            times.append(driver.elapsed_ns(start, end))
        return min(times)
