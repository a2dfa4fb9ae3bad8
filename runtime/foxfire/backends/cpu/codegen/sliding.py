"""Windows in which channels mix little or not at all: depthwise and narrow grouped convolutions, and pools.

A vector holds neighbouring channels, and a block of pixels along the last axis is summed in registers, so each input is
loaded once for all the windows of the block that cover it. Within a group, the vector is rotated to meet each weight.
"""

import math
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.operations import OPERATIONS, TYPES
from foxfire.backends.cpu.codegen.rows import WindowRows
from foxfire.backends.cpu.codegen.strips import Strip, strips
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.machine.builder import Builder, Val
from foxfire.backends.cpu.machine.calls import Routine

_ADDRESSES_AT_ONCE = 8


class Slider(NamedTuple):
    """What is built into the code. `combine` is "multiply" (and add), "add" or "max".

    `even` channels are whole vectors. `pixels` are in a block. `taps`, `step` and `dilation` are the last axis's.
    """

    dtype: str
    combine: str
    group: int
    even: bool
    pixels: int
    taps: int
    step: int
    dilation: int

    def positions(self) -> list[int]:
        """The inputs that a block reads along a line, counted from its first."""
        pairs = ((pixel, tap) for pixel in range(self.pixels) for tap in range(self.taps))
        return sorted({pixel * self.step + tap * self.dilation for pixel, tap in pairs})

    @property
    def table_bytes(self) -> int:
        """For each line, the address of each position."""
        return -(-len(self.positions()) // _ADDRESSES_AT_ONCE) * _ADDRESSES_AT_ONCE * 8

    def routine(self) -> Routine:
        abi = _Arguments(
            "ptr", "i64", "i64", "i64", "i64", "ptr", "ptr", "i64", "i64", "ptr", "ptr", "i64", "i64", "ptr", "i64"
        )
        return Routine(_slide, tuple(abi), (self,))


class _Arguments(NamedTuple):
    """`lines` holds the address of each line that the windows cover, or null. Their first input is at `start`.

    `weights` are [line][tap][rotation][channel], and `out` is [pixel][channel], with room for whole blocks.
    Meanwhile it prefetches the next `results`, and what lies `ahead` of the lines from `fresh` on: the next windows'.
    """

    lines: Any
    line_count: Any
    start: Any
    inputs: Any
    stride: Any
    filler: Any
    weights: Any
    channels: Any
    outputs: Any
    out: Any
    table: Any
    fresh: Any
    ahead: Any
    results: Any
    result_bytes: Any


def _fill_table(k: Builder, given: _Arguments, slider: Slider, start: Val) -> None:
    positions = slider.positions()
    positions += positions[-1:] * (-len(positions) % _ADDRESSES_AT_ONCE)
    with k.loop(0, given.line_count) as line:
        address = k.load(given.lines + line * 8, "ptr")
        is_inside = k.load(given.lines + line * 8).ne(0)
        for first in range(0, len(positions), _ADDRESSES_AT_ONCE):
            at = start + k.constant(positions[first : first + _ADDRESSES_AT_ONCE])
            addresses = k.select(at.within(given.inputs) & is_inside, address + at * given.stride, given.filler)
            k.store(given.table + line * slider.table_bytes + first * 8, addresses)


def _block(k: Builder, given: _Arguments, slider: Slider, strip: Strip, first: Val) -> None:
    kind, group, row_bytes = TYPES[slider.dtype], slider.group, given.channels * WORD
    start = k.constant(-math.inf if slider.combine == "max" else 0, "float", strip.lanes)
    totals = [k.variable(start) for _ in range(slider.pixels)]
    with k.loop(0, given.line_count) as line:
        addresses = given.table + line * slider.table_bytes
        with k.when(line >= given.fresh):
            for entry in range(sum(position < slider.pixels * slider.step for position in slider.positions())):
                k.prefetch(k.load(addresses + entry * 8, "ptr") + (strip.column * kind.size + given.ahead))
        for rotation in range(group):
            picks = [lane - lane % group + (lane + rotation) % group for lane in range(strip.lanes)]
            weights: dict[int, Val] = {}
            for entry, position in enumerate(slider.positions()):
                address = k.load(addresses + entry * 8, "ptr")
                value = kind.from_memory(strip.load(address, kind.stored)).to("float")
                value = value.shuffle(picks) if rotation else value
                for pixel, total in enumerate(totals):
                    tap, rest = divmod(position - pixel * slider.step, slider.dilation)
                    if rest or not 0 <= tap < slider.taps:
                        continue
                    if slider.combine != "multiply":
                        total.set(OPERATIONS[slider.combine](value, total.get()))
                        continue
                    if tap not in weights:
                        row = (line * slider.taps + tap) * group + rotation
                        weights[tap] = strip.load(given.weights + row * row_bytes, "float")
                    total.set(k.fma(value, weights[tap], total.get()))
    for pixel, total in enumerate(totals):
        strip.store(given.out + (first + pixel) * row_bytes, total.get())
        k.prefetch(given.results + ((first + pixel) * given.channels + strip.column) * given.result_bytes)


def _slide(k: Builder, *arguments: Any) -> None:
    given, slider = _Arguments(*arguments[:-1]), arguments[-1]
    with k.loop(0, given.outputs, slider.pixels) as pixel:
        _fill_table(k, given, slider, given.start + pixel * slider.step)
        for strip in strips(k, given.channels, slider.even, slider.group):
            _block(k, given, slider, strip, pixel)


def sliding(
    k: Builder, chunk: Val, scratch: Val, *,
    image: WindowRows, slide: Val, weights: Val | None, channels: Val, tiling: Tiling, segment: Val, finish: Sweep,
    offsets: tuple[Val, Val, Val], fresh: Val, ahead: Val, result_bytes: Val,
) -> None:  # fmt: skip
    """The rows of `tiling` are the output's lines. A `segment` of a line's pixels is summed and then finished."""
    lines, table, sums = (scratch + offset for offset in offsets)
    *outer, last = image.axes
    _, first_line, line_count, first, count = tiling.locate(k, chunk)
    taps = math.prod((axis.taps for axis in outer), start=k.constant(1))
    with k.loop(first_line, first_line + line_count) as line:
        number, *outputs = k.unravel(line, (0, *(axis.outputs for axis in outer)))
        with k.loop(0, taps) as tap:
            address, is_inside = image.address + number * image.image_stride, k.constant(1, "i1")
            for axis, output, each in zip(outer, outputs, k.unravel(tap, [axis.taps for axis in outer]), strict=True):
                offset, fits = axis.reach(output, each)
                address, is_inside = address + offset, is_inside & fits
            k.store(lines + tap * 8, k.select(is_inside, address, Val(k, "ptr", 1, "null")))
        with k.loop(first, first + count, segment) as pixel:
            pixels, start = k.min(segment, first + count - pixel), pixel * last.step - last.padding
            row = line * tiling.width + pixel
            arguments = _Arguments(
                lines=lines,
                line_count=taps,
                start=start,
                inputs=last.inputs,
                stride=last.stride,
                filler=image.filler,
                weights=scratch if weights is None else weights,
                channels=channels,
                outputs=pixels,
                out=sums,
                table=table,
                fresh=fresh,
                ahead=ahead,
                results=finish.locate(k, row + pixels),
                result_bytes=result_bytes,
            )
            k.call(slide, *arguments)
            finish.emit_rows(k, row, pixels, 0, channels, sums, channels * WORD)
