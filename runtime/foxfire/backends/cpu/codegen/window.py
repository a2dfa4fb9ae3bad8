"""Windows in which channels do not mix: pools, depthwise convolution, and the last step of a transposed one."""

from foxfire.backends.cpu.codegen.operations import OPERATIONS
from foxfire.backends.cpu.codegen.rows import WindowRows
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling, columns
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.machine.builder import Builder, Val

_UNROLLED_TAPS = 25


def channelwise(
    k: Builder, chunk: Val, scratch: Val, *,
    rows: WindowRows, combine: str, weights: Val | None, tiling: Tiling, finish: Sweep, table: Val,
) -> None:  # fmt: skip
    """Combine a window's taps by "add" or "max". `weights`, [tap][channel], multiply them before they are added."""
    _, first, count, _, channels = tiling.locate(k, chunk)
    table = scratch + table
    rows.fill(k, table, (), first, count)
    with k.loop(0, count) as pixel:

        def address(tap: Val | int, pixel: Val = pixel) -> Val:
            return k.load(table + (count * tap + pixel) * 8, "ptr")

        hoisted = [address(tap) for tap in range(rows.taps)] if rows.taps <= _UNROLLED_TAPS else None
        for channel, lanes in columns(k, 0, channels, finish.even):
            total = k.variable(k.constant(0.0 if combine == "add" else float("-inf"), "float", lanes))
            for index, tap in enumerate(k.each(rows.taps, _UNROLLED_TAPS)):
                value = k.load((hoisted[index] if hoisted else address(tap)) + channel * WORD, "float", lanes)
                if weights is None:
                    total.set(OPERATIONS[combine](value, total.get()))
                else:
                    weight = k.load(weights + (tap * channels + channel) * WORD, "float", lanes)
                    total.set(k.fma(value, weight, total.get()))
            k.store(scratch + channel * WORD, total.get())
        finish.emit(k, first + pixel, 0, channels, scratch)
