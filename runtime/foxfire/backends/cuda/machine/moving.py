"""The machine's own kernels, which copy and clear memory. As launches, they can be part of a graph."""

from collections.abc import Iterator, Sequence

import numpy as np

from foxfire.backends.cuda.machine.calls import Tile, ceil_div
from foxfire.backends.cuda.machine.driver import Driver, Function
from foxfire.backends.cuda.machine.packing import NOWHERE, Work
from foxfire.backends.cuda.machine.programs import Parameter, Program

_BLOCK = 1024
_COPY = """
@triton.jit
def copy_rows(
    target, source, count, rows, width, target_outer, target_row, source_outer, source_row, BLOCK: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    outer, row, column = at // width // rows, at // width % rows, at % width
    values = tl.load(source + outer * source_outer + row * source_row + column, mask=at < count)
    tl.store(target + outer * target_outer + row * target_row + column, values, mask=at < count)
"""
_CLEAR = """
@triton.jit
def clear(target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, 0, mask=at < count)
"""
_COPY_SIZES = "count", "rows", "width", "target_outer", "target_row", "source_outer", "source_row"


def _program(name: str, source: str, element: str, pointers: Sequence[str], sizes: Sequence[str]) -> Program:
    types = dict.fromkeys(pointers, f"*{element}") | dict.fromkeys(sizes, "i64")
    return Program(name, source, tuple(Parameter(*each, False) for each in types.items()), Tile.of(BLOCK=_BLOCK))


PROGRAMS = (
    _program("clear", _CLEAR, "i32", ["target"], ["count"]),
    _program("copy_rows", _COPY, "u8", ["target", "source"], _COPY_SIZES),
    _program("copy_rows", _COPY, "i32", ["target", "source"], _COPY_SIZES),
)


class Mover:
    """A place is the number of one of a run's addresses, and an offset from it."""

    def __init__(self, driver: Driver, threads: int) -> None:
        loaded = [function for function in driver.load(PROGRAMS, threads) if function is not None]
        self._clear, self._copy_bytes, self._copy_words = loaded

    def clear(self, place: tuple[int, int], size: int) -> Work:
        """`size` is a multiple of 4."""
        return _work(self._clear, [place], [size // 4])

    def copy(self, target: tuple[int, int], source: tuple[int, int], size: int) -> Work:
        return self._copy(target, source, [1, 1, size], [0, 0, 0, 0])

    def copy_views(
        self, target: int, source: int, shape: Sequence[int], strides: Sequence[Sequence[int]]
    ) -> Iterator[Work]:
        """Of bytes, side by side along the last axis. `strides` are the target's and the source's."""
        missing = max(3 - len(shape), 0)
        shape = [1] * missing + [*shape]
        target_strides, source_strides = ([0] * missing + [*each] for each in strides)
        for index in np.ndindex(*shape[:-3]):
            to, of = (sum(map(int.__mul__, index, each)) for each in (target_strides, source_strides))
            steps = [*target_strides[-3:-1], *source_strides[-3:-1]]
            yield self._copy((NOWHERE, target + to), (NOWHERE, source + of), shape[-3:], steps)

    def _copy(self, target: tuple[int, int], source: tuple[int, int], shape: list[int], steps: list[int]) -> Work:
        outer, rows, width = shape
        unit = 1 if any(each % 4 for each in (target[1], source[1], width, *steps)) else 4
        sizes = [outer * rows * width // unit, rows, width // unit, *(step // unit for step in steps)]
        return _work(self._copy_bytes if unit == 1 else self._copy_words, [target, source], sizes)


def _work(function: Function, places: list[tuple[int, int]], sizes: list[int]) -> Work:
    """The first size counts the elements."""
    return Work(function, (ceil_div(sizes[0], _BLOCK), 1, 1), [*places, *((NOWHERE, size) for size in sizes)])
