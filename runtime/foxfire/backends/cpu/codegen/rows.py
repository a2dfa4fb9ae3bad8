"""The left-hand side of a product. Each form fills a table, [tap][row], with the addresses of rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from foxfire.backends.cpu.machine.builder import Builder, Val

_FILL_LANES = 8


class MatrixRows(NamedTuple):
    """`strides` are of the batch dimensions; `row_dims` and `row_strides` number the rows of one matrix."""

    address: Any
    strides: tuple[Any, ...]
    row_dims: tuple[Any, ...]
    row_strides: tuple[Any, ...]

    @property
    def taps(self) -> int:
        return 1

    def table_bytes(self, count: Any) -> Any:
        return count * 8

    def locate(self, k: Builder, matrix: Val, row: Val) -> Val:
        return matrix + k.offset(k.unravel(row, self.row_dims), self.row_strides)

    def fill(self, k: Builder, table: Val, batch: Sequence[Val], first: Val, count: Val) -> None:
        matrix = self.address + k.offset(batch, self.strides)
        with k.loop(0, count) as row:
            k.store(table + row * 8, self.locate(k, matrix, first + row))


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

    def table_bytes(self, count: Any) -> Any:
        return (self.taps * count + _FILL_LANES) * 8

    def fill(self, k: Builder, table: Val, batch: Sequence[Val], first: Val, count: Val) -> None:
        """A run of pixels along the last axis is done in whole vectors, and the next run overwrites the excess."""
        *outer, last = self.axes
        dims, origin = [axis.outputs for axis in self.axes], self.address + k.offset(batch, self.strides)
        corner, ramp = k.unravel(first, (0, *dims)), k.constant(list(range(_FILL_LANES)))
        with k.loop(0, self.taps) as tap:
            *outer_taps, last_tap = k.unravel(tap, [axis.taps for axis in self.axes])
            image, *pixel = (k.variable(each) for each in corner)
            done = k.variable(0)
            with k.repeat(lambda: done.get() < count):
                line, is_inside = origin + image.get() * self.image_stride, k.constant(1, "i1")
                for axis, output, each in zip(outer, pixel, outer_taps, strict=False):
                    offset, fits = axis.reach(output.get(), each)
                    line, is_inside = line + offset, is_inside & fits
                run = k.min(count - done.get(), last.outputs - pixel[-1].get())
                with k.loop(0, run, _FILL_LANES) as step:
                    offsets, fit = last.reach(pixel[-1].get() + step + ramp, last_tap)
                    addresses = k.select(fit & is_inside, line + offsets, self.filler)
                    k.store(table + (tap * count + done.get() + step) * 8, addresses)
                done.set(done.get() + run)
                pixel[-1].set(0)
                carry = k.constant(1)
                for output, size in zip(pixel[-2::-1], dims[-2::-1], strict=True):
                    wraps = (output.get() + carry).eq(size)
                    output.set(k.select(wraps, 0, output.get() + carry))
                    carry = wraps.to("i64")
                image.set(image.get() + carry)
