"""How every benchmark times its runners and reports against its targets."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

CONTROL = "control"
_TURN_SECONDS = 0.06
_MIN_ROUNDS, _MAX_ROUNDS = 7, 25


@dataclass(frozen=True)
class Timings:
    """Seconds per call, for each runner and round."""

    rounds: dict[str, list[float]]

    def seconds(self, runner: str) -> float:
        return statistics.median(self.rounds[runner])

    def ratio(self, peer: str, ours: str) -> float:
        """The peer's time over ours. Dividing within a round cancels slow changes in the machine's speed."""
        return statistics.median(a / b for a, b in zip(self.rounds[peer], self.rounds[ours], strict=True))


def interleave(
    runners: Mapping[str, Callable[[], object]],
    *,
    control: str | None = None,
    rounds: int | None = None,
    seconds: float = 3.0,
) -> Timings:
    """Time runners that are already warm, in rounds of one turn each.

    The runner named by `control` gets a second turn as CONTROL: its ratio to itself shows the noise.
    Without `rounds`, there are as many as fit in `seconds`, and at least seven.
    """
    turns = dict(runners) | ({CONTROL: runners[control]} if control else {})
    times: dict[str, list[float]] = {name: [] for name in turns}
    order = list(turns)
    deadline = time.perf_counter() + seconds
    for done in range(rounds or _MAX_ROUNDS):
        if rounds is None and done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name in order:
            wait_until_idle()
            times[name].append(time_turn(turns[name]))
        order.append(order.pop(0))
    return Timings(times)


def time_turn(run: Callable[[], object]) -> float:
    """The median of a short burst. The first call wakes threads and fills caches, and counts only if it is alone."""
    times: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while (start := time.perf_counter()) < end:
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def wait_until_idle(limit: float = 1.0) -> None:
    """Wait until the last runner's threads have stopped spinning, so that they take no core from the next."""
    window = 0.01
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(window)
        if time.process_time() - before < window / 10:
            return


def against(value: float, *, at_least: float | None = None, at_most: float | None = None) -> str:
    """A figure's target and whether it is met, such as '>= 1.4 met'."""
    if at_least is not None:
        return f">= {at_least:g} {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        return f"<= {at_most:g} {'met' if value <= at_most else 'MISSED'}"
    return ""


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table that is also aligned as plain text."""
    cells = [[str(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"
