"""The left-hand side of a product. Each form fills a table, [tap][row], with the addresses of rows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from foxfire.backends.cpu.machine.builder import Builder, Val

UNROLLED_TAPS = 36


class MatrixRows(NamedTuple):
    """`strides` are of the batch dimensions; `row_dims` and `row_strides` number the rows of one matrix."""

    address: Any
    strides: tuple[Any, ...]
    row_dims: tuple[Any, ...]
    row_strides: tuple[Any, ...]

    @property
    def taps(self) -> int:
        return 1

    def fill(self, k: Builder, table: Val, batch: Sequence[Val], first: Val, count: Val) -> None:
        matrix = self.address + k.offset(batch, self.strides)
        with k.loop(0, count) as row:
            k.store(table + row * 8, matrix + k.offset(k.unravel(first + row, self.row_dims), self.row_strides))


class WindowAxis(NamedTuple):
    """One spatial axis of a window. `stride` is in bytes, and `step` in input positions for each output.

    With a `tap_stride` the window is transposed: each input position holds a contribution for each tap, that many
    bytes apart, and an output gathers those that land on it.
    """

    taps: Any
    inputs: Any
    outputs: Any
    stride: Any
    step: Any
    dilation: Any
    padding: Any
    tap_stride: Any = None

    def reach(self, output: Val, tap: Val) -> tuple[Val, Val]:
        """The offset that a tap reads, and whether that is inside the input."""
        if self.tap_stride is None:
            position = output * self.step + tap * self.dilation - self.padding
            return position * self.stride, position.within(self.inputs)
        spread = output + self.padding - tap * self.dilation
        position = spread // self.step
        inside = (spread >= 0) & (spread % self.step).eq(0) & (position < self.inputs)
        return position * self.stride + tap * self.tap_stride, inside


class WindowRows(NamedTuple):
    """A row for each output pixel of each image, channels last. Taps outside the input read `filler`."""

    address: Any
    strides: tuple[Any, ...]
    image_stride: Any
    axes: tuple[WindowAxis, ...]
    filler: Any

    @property
    def taps(self) -> int:
        return math.prod(getattr(axis.taps, "value", axis.taps) for axis in self.axes)  # Fixed until code is generated.

    def fill(self, k: Builder, table: Val, batch: Sequence[Val], first: Val, count: Val) -> None:
        unroll = UNROLLED_TAPS if self.taps <= UNROLLED_TAPS else 1

        def reach(pixel: list[Val], level: int, tap: Val, address: Val, inside: Val) -> Iterator[tuple[Val, Val]]:
            if level == len(self.axes):
                yield tap, k.select(inside, address, self.filler)
                return
            axis = self.axes[level]
            for each in k.each(axis.taps, unroll):
                offset, fits = axis.reach(pixel[level], each)
                yield from reach(pixel, level + 1, tap * axis.taps + each, address + offset, inside & fits)

        with k.loop(0, count) as row:
            image, *pixel = k.unravel(first + row, (0, *(axis.outputs for axis in self.axes)))
            start = self.address + k.offset([*batch, image], [*self.strides, self.image_stride])
            for tap, address in reach(pixel, 0, k.constant(0), start, k.constant(1, "i1")):
                k.store(table + (tap * count + row) * 8, address)
