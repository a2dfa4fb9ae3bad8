"""Windows that are summed a pixel at a time: long depthwise ones, wide pools, and those of a transposed convolution."""

from collections.abc import Iterator, Sequence

from foxfire.backends.cpu.codegen.operations import OPERATIONS
from foxfire.backends.cpu.codegen.rows import WindowAxis, WindowRows
from foxfire.backends.cpu.codegen.strips import columns
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.machine.builder import Builder, Val

_UNROLLED_TAPS = 25


def channelwise(
    k: Builder, chunk: Val, scratch: Val, *,
    rows: WindowRows, weights: Val | None, tiling: Tiling, finish: Sweep, table: Val,
) -> None:  # fmt: skip
    """Add a window's taps, each times its `weights`, [tap][channel], if there are any."""
    _, first, count, _, channels = tiling.locate(k, chunk)
    table = scratch + table
    rows.fill(k, table, (), first, count)
    with k.loop(0, count) as pixel:

        def address(tap: Val | int, pixel: Val = pixel) -> Val:
            return k.load(table + (count * tap + pixel) * 8, "ptr")

        hoisted = [address(tap) for tap in range(rows.taps)] if rows.taps <= _UNROLLED_TAPS else None
        for channel, lanes in columns(k, 0, channels, finish.even):
            total = k.variable(k.constant(0, "float", lanes))
            for index, tap in enumerate(k.each(rows.taps, _UNROLLED_TAPS)):
                value = k.load((hoisted[index] if hoisted else address(tap)) + channel * WORD, "float", lanes)
                if weights is None:
                    total.set(value + total.get())
                else:
                    weight = k.load(weights + (tap * channels + channel) * WORD, "float", lanes)
                    total.set(k.fma(value, weight, total.get()))
            k.store(scratch + channel * WORD, total.get())
        finish.emit(k, first + pixel, 0, channels, scratch)


def _taps_inside(k: Builder, origin: Val, axes: Sequence[WindowAxis], outputs: Sequence[Val]) -> Iterator[Val]:
    """Use in a `for`: the address of each element of a window that is inside the image."""
    if not axes:
        yield origin
        return
    axis, start = axes[0], outputs[0] * axes[0].step - axes[0].padding
    skipped = (k.max(-start, 0) + axis.dilation - 1) // axis.dilation
    stop = k.min(start + axis.dilation * axis.taps, axis.inputs)
    with k.loop(start + skipped * axis.dilation, stop, axis.dilation) as position:
        yield from _taps_inside(k, origin + position * axis.stride, axes[1:], outputs[1:])


def wide_pool(
    k: Builder, chunk: Val, scratch: Val, *,
    image: Val, image_stride: Val, axes: tuple[WindowAxis, ...], combine: str, start: float, tiling: Tiling,
    finish: Sweep,
) -> None:  # fmt: skip
    """Combine only the taps that meet the image, so that the work follows the input however large the window is."""
    _, first, count, _, channels = tiling.locate(k, chunk)
    held = "double" if combine == "add" else "float"  # A long sum of floats would drift.
    with k.loop(first, first + count) as pixel:
        number, *outputs = k.unravel(pixel, (0, *(axis.outputs for axis in axes)))
        for channel, lanes in columns(k, 0, channels, finish.even):
            k.leave_if_cancelled()
            total = k.variable(k.constant(start, held, lanes))
            for address in _taps_inside(k, image + number * image_stride + channel * WORD, axes, outputs):
                total.set(OPERATIONS[combine](k.load(address, "float", lanes).to(held), total.get()))
            k.store(scratch + channel * WORD, total.get().to("float"))
        finish.emit(k, pixel, 0, channels, scratch)
