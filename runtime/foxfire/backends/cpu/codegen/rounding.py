"""Rounds the rows of a product to 16-bit integers, for `precision=fast`.

A row is cut into blocks, and each is stored as its codes followed by their scale. The scale keeps the codes within an
int16 and their Euclidean norm within NORM_LIMIT. The weights keep to the same limits, so by the Cauchy-Schwarz
inequality no block's sum of products leaves an int32. A scale depends on its own block alone.
"""

import math
from collections.abc import Iterator

from foxfire.backends.cpu.codegen.rows import MatrixRows
from foxfire.backends.cpu.codegen.strips import Strip, in_widths, strips
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.machine.builder import Builder, Val

CODE_LIMIT = 32767
# The root of 2^31 is 46,341. The difference is room for the rounding of the codes.
NORM_LIMIT = 46300
# A block is scaled as if its largest magnitude were at least this, so that its scale is a normal float32.
LEAST_PEAK = 2.0**-110
# Between this and its inverse, the squares that matter neither overflow nor vanish.
_SQUARABLE = 2.0**50
# Elements taken at a time: several vectors, so that no sum waits for itself. Blocks are multiples of it.
RUN = 32
# Adding it leaves the nearest integer in a float32's low bits.
_ROUNDER = 1.5 * 2**23


def _along(k: Builder, count: Val, even: bool) -> Iterator[Strip]:
    """Use in a `for`. An `even` count is a multiple of RUN."""
    whole = count if even else count - count % RUN
    yield from in_widths(k, 0, whole, [RUN])
    if not even:
        for strip in strips(k, count - whole, even):
            yield strip._replace(column=whole + strip.column)


def _scale_of(k: Builder, block: Val, count: Val, even: bool) -> Val:
    """NaN if the block is not finite, which makes every sum that reads it NaN."""
    peaks, squares = k.variable(k.constant(0, "i32", RUN)), k.variable(k.constant(0, "float", RUN))
    for strip in _along(k, count, even):
        values = strip.load(block, "float")
        if strip.lanes < RUN:
            values = k.select(k.constant(list(range(RUN))) < strip.lanes, _repeated(values, RUN), 0.0)
        # As integers, magnitudes keep their order, and NaN is above infinity.
        peaks.set(k.max(peaks.get(), values.bits_as("i32") & 0x7FFFFFFF))
        squares.set(k.fma(values, values, squares.get()))
    peak = k.max(LEAST_PEAK, peaks.get().fold(k.max).bits_as("float"))
    is_squarable = (peak < _SQUARABLE) & (peak > 1 / _SQUARABLE)
    root = k.intrinsic("sqrt", k.select(is_squarable, squares.get().fold(Val.__add__), count.to("float")))
    by_norm = root * (1 / NORM_LIMIT) * k.select(is_squarable, k.constant(1, "float"), peak)
    return k.select(peak < math.inf, k.max(by_norm, peak * (1 / CODE_LIMIT)), math.nan)


def _repeated(values: Val, lanes: int) -> Val:
    return values.splat(lanes) if values.lanes == 1 else values.shuffle([at % values.lanes for at in range(lanes)])


def round_rows(
    k: Builder, chunk: Val, scratch: Val, *,
    rows: MatrixRows, tiling: Tiling, block: Val, even: bool, out: Val, out_stride: Val,
) -> None:  # fmt: skip
    """`block` counts elements, and is even. The scales of a chunk come first, so that none waits for another."""
    _, first, row_count, _, depth = tiling.locate(k, chunk)
    rows.fill(k, scratch, (), first, row_count)
    for finds_scales in (True, False):
        with k.loop(0, row_count) as row:
            source, place = k.load(scratch + row * 8, "ptr"), k.variable(out + (first + row) * out_stride)
            with k.loop(0, depth, block) as start:
                count, values, codes = k.min(block, depth - start), source + start * WORD, place.get()
                scale = codes + (count + 1) // 2 * WORD
                place.set(scale + WORD)
                if finds_scales:
                    if not even:
                        k.store(scale + -WORD, k.constant(0, "i32"))  # An odd depth leaves half a word.
                    k.store(scale, _scale_of(k, values, count, even))
                else:
                    inverse = 1.0 / k.load(scale, "float")
                    for strip in _along(k, count, even):
                        rounded = k.fma(strip.load(values, "float"), inverse, _ROUNDER)
                        strip.store(codes, rounded.bits_as("i32").to("i16"))
