"""Windows in which channels do not mix: pools, depthwise convolution, and the last step of a transposed one."""

from foxfire.backends.cpu.codegen.operations import OPERATIONS
from foxfire.backends.cpu.codegen.rows import UNROLLED_TAPS, WindowRows
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling, columns
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.machine.builder import Builder, Val


def channelwise(
    k: Builder, chunk: Val, scratch: Val, *,
    rows: WindowRows, combine: str, weights: Val | None, tiling: Tiling, finish: Sweep, table: Val,
) -> None:  # fmt: skip
    """Combine a window's taps by "add" or "max". `weights`, [tap][channel], multiply them before they are added."""
    _, first, count, _, channels = tiling.locate(k, chunk)
    table = scratch + table
    rows.fill(k, table, (), first, count)
    with k.loop(0, count) as pixel:
        for channel, lanes in columns(k, 0, channels, finish.even):
            total = k.variable(k.constant(0.0 if combine == "add" else float("-inf"), "float", lanes))
            for tap in k.each(rows.taps, UNROLLED_TAPS):
                value = k.load(k.load(table + (tap * count + pixel) * 8, "ptr") + channel * WORD, "float", lanes)
                if weights is None:
                    total.set(OPERATIONS[combine](value, total.get()))
                else:
                    weight = k.load(weights + (tap * channels + channel) * WORD, "float", lanes)
                    total.set(k.fma(value, weight, total.get()))
            k.store(scratch + channel * WORD, total.get())
        finish.emit(k, first + pixel, 0, channels, scratch)
