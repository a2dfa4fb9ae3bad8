"""Convolution by Winograd's minimal filtering (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").

Along one axis, m outputs of an r-tap filter take m + r - 1 products instead of m r: patch and filter are evaluated
at that many points, multiplied there, and interpolated back. A chunk takes a block of tiles through all three
stages, so the transformed values stay in cache.

Every output of a tile is rounded in proportion to the largest of them, and NaN or infinity reaches them all. So a tile
that is not finite, or has a pixel far quieter than its loudest, is computed again directly. That keeps the zeros around
a mask exact, and lets no value reach an output whose window does not cover it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from foxfire.backends.cpu.codegen.product import Factor
from foxfire.backends.cpu.codegen.rows import WindowRows
from foxfire.backends.cpu.codegen.strips import strips
from foxfire.backends.cpu.codegen.sweep import Sweep, Tiling
from foxfire.backends.cpu.codegen.tile import WORD, TileArguments, call_tile
from foxfire.backends.cpu.machine.builder import Builder, Val
from foxfire.backends.cpu.machine.calls import Routine
from foxfire.dtypes import Array

# Interpolation magnifies the rounding of the sums, so these are kept short. In two dimensions 64 costs 5% of the speed.
_DEPTH_BLOCKS = {1: 64, 2: 128}
# A pixel is quiet below this share of the loudest in its tile. Above it, its relative error is under about 1e-4.
_QUIET = 1 / 32


def _combination(coefficients: Sequence[float], values: Sequence[Val]) -> Val:
    terms = sorted(((float(c), v) for c, v in zip(coefficients, values, strict=False) if c), key=lambda t: t[0] != 1)
    total = terms[0][1] * terms[0][0]
    for coefficient, value in terms[1:]:
        total = total + value * coefficient if abs(coefficient) == 1 else value.k.fma(value, coefficient, total)
    return total


class Filtering(NamedTuple):
    """F(outputs, taps) along one axis, at `points` and infinity."""

    outputs: int
    taps: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def points(self) -> list[float]:
        # The usual 1 and 2 would round three times as much in two dimensions.
        return [0, 1, -1] if self.size == 4 else [0, 0.625, -0.625, 1.5, -1.5]

    def filter_matrix(self) -> Array:
        rows = [
            [
                point**power / math.prod(point - other for other in self.points if other != point)
                for power in range(self.taps)
            ]
            for point in self.points
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def evaluate(self, patch: list[Val]) -> list[Val]:
        def vanishing(*apart_from: float) -> list[float]:
            return list(polynomial.polyfromroots([point for point in self.points if point not in apart_from]))

        results = [_combination(vanishing(0), patch)]
        for point in self.points[1::2]:  # A point and its negative share their even and odd parts.
            even, odd = (_combination(vanishing(point, -point), values) for values in (patch[1:], patch))
            results += [_combination((1, sign * point), (even, odd)) for sign in (1, -1)]
        return [*results, _combination(vanishing(), patch)]

    def interpolate(self, products: list[Val]) -> list[Val]:
        pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
        parts = [plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]
        results = [
            _combination([p**power for p in self.points[1::2]], parts[power % 2]) for power in range(self.outputs)
        ]
        results[0] += products[0]
        results[-1] += products[-1]
        return results


Scheme = tuple[Filtering, ...]


def transform_filters(scheme: Scheme, filters: Array) -> Array:
    """From [out, in, *taps] to [point, in, out]."""
    matrix = functools.reduce(np.kron, [axis.filter_matrix() for axis in scheme]).astype(np.float32)
    outputs, inputs = filters.shape[:2]
    by_tap = filters.reshape(outputs, inputs, -1).T.reshape(-1, inputs * outputs)
    # Not `@`: a fork can hang for ever while another thread is inside OpenBLAS, even with its threads set to one.
    return np.einsum("pt,tn->pn", matrix, by_tap).reshape(-1, inputs, outputs)


def _along_each_axis(
    scheme: Scheme, values: list[Val], change: Callable[[Filtering, list[Val]], list[Val]]
) -> list[Val]:
    for axis in scheme:  # Each turn takes the first axis and puts it last.
        lines = len(values) // axis.size
        values = [value for line in range(lines) for value in change(axis, values[line::lines])]
    return values


def _evaluate_patch(
    k: Builder, table: Val, table_stride: Val, channels: Val, out: Val, out_stride: Val, scheme: Scheme, even: bool
) -> None:
    for strip in strips(k, channels, even):
        count = math.prod(axis.size for axis in scheme)
        patch = [strip.load(k.load(table + table_stride * tap, "ptr"), "float") for tap in range(count)]
        for point, value in enumerate(_along_each_axis(scheme, patch, Filtering.evaluate)):
            strip.store(out + out_stride * point, value)


def _interpolate_tile(
    k: Builder, products: Val, out: Val, columns: Val, inside: Val, width: int, scheme: Scheme
) -> None:
    """Returns 1 if the tile must be computed directly. `inside` has a bit for each pixel that is in the image."""
    pixels = math.prod(axis.outputs for axis in scheme)
    levels = [k.variable(k.constant(0, "float", k.lanes)) for _ in range(pixels)]
    with k.loop(0, columns * WORD, k.lanes * WORD) as offset:
        count = math.prod(axis.size for axis in scheme)
        values = [k.load(products + point * width * WORD + offset, "float", k.lanes) for point in range(count)]
        for pixel, value in enumerate(_along_each_axis(scheme, values, Filtering.interpolate)):
            k.store(out + pixel * width * WORD + offset, value)
            levels[pixel].set(levels[pixel].get() + k.intrinsic("fabs", value))
    # As integers, magnitudes keep their order, and NaN is above infinity.
    loudest = functools.reduce(k.max, (each.get().bits_as("i32") & 0x7FFFFFFF for each in levels)).fold(k.max)
    floor = loudest.bits_as("float") * _QUIET
    needs_direct = ~(floor < math.inf)
    for pixel, level in enumerate(levels):
        is_quiet = k.all(level.get() < floor)
        needs_direct |= is_quiet & (inside & (1 << pixel)).ne(0)
    k.leave(needs_direct.to("i32"))


def transform_routines(scheme: Scheme, width: int, even: bool) -> tuple[Routine, Routine]:
    evaluate = Routine(_evaluate_patch, ("ptr", "i64", "i64", "ptr", "i64"), (scheme, even))
    return evaluate, Routine(_interpolate_tile, ("ptr", "ptr", "i64", "i64"), (width, scheme))


def tile_stride(points: int, width: Any) -> Any:
    """The bytes between two tiles' values, [point][width]. The extra line keeps them in different cache sets."""
    return points * width * WORD + 64


def winograd(
    k: Builder, chunk: Val, scratch: Val, *,
    patches: WindowRows, outputs: tuple[int, ...], images: Val, image_dims: tuple[Val, ...], channels: Val,
    filters: Val, direct: Factor, width: Val, routines: tuple[Val, ...], tiling: Tiling, finish: Sweep,
    offsets: tuple[Val, ...],
) -> None:  # fmt: skip
    """The rows of `tiling` are tiles of `outputs` pixels. Output channels are taken `width` at a time, and
    `filters` are [group][that block][point][panel][channel][column]. `direct` has the weights as they are."""
    evaluate, interpolate, *tiles = routines
    table, evaluated_table, direct_table, evaluated, products, pixels = (scratch + offset for offset in offsets)
    group, first, count, first_column, column_count = tiling.locate(k, chunk)
    points, panel_bytes = patches.taps, k.min(width, k.target.panel_width) * WORD
    filters += group * ((tiling.width + width - 1) // width) * width * channels * (points * WORD)
    point_stride, product_stride = count * channels * WORD + 64, tile_stride(points, width)
    patches.fill(k, table, [group], first, count)
    with k.loop(0, count) as row:
        k.call(evaluate, table + row * 8, count * 8, channels, evaluated + row * channels * WORD, point_stride)
        k.store(evaluated_table + row * 8, evaluated + row * channels * WORD)

    end, block = first_column + column_count, _DEPTH_BLOCKS[len(outputs)]
    with k.loop(first_column, end, width) as column:
        k.leave_if_cancelled()
        columns = k.min(width, end - column)
        with k.loop(0, points) as point, k.loop(0, columns * WORD, panel_bytes) as part:
            panel = filters + (column * points * WORD + point * (width * WORD) + part) * channels
            with k.loop(0, channels, block) as channel:
                arguments = TileArguments(
                    table=evaluated_table,
                    rows=count,
                    taps=1,
                    start=point * point_stride + channel * WORD,
                    depth=k.min(block, channels - channel),
                    panel=panel + channel * panel_bytes,
                    out=products + point * (width * WORD) + part,
                    out_stride=product_stride,
                    resume=channel,
                    ahead=panel + (channel + 128) * panel_bytes,
                    ahead_bytes=panel_bytes,
                )
                call_tile(k, tiles, columns - part // WORD, arguments)
        with k.loop(0, count) as row:
            image, *corner = k.unravel(first + row, (0, *(axis.outputs for axis in patches.axes)))
            inside = _inside(k, corner, outputs, image_dims)
            with k.when(k.call(interpolate, products + row * product_stride, pixels, columns, inside).ne(0)):
                sizes = [axis.taps for axis in patches.axes]
                taps = _fill_direct_table(k, direct_table, table + row * 8, count * 8, outputs, sizes)
                rows = (direct_table, k.constant(math.prod(outputs)), taps)
                direct.multiply(k, scratch, rows, [group], (column, columns), (pixels, width * WORD))
            for flat, place, run in _lines_of(k, group * images + image, corner, outputs, image_dims):
                finish.emit_rows(k, flat, run, column, columns, pixels + place * (width * WORD), width * WORD)


def _inside(k: Builder, corner: Sequence[Val], outputs: Sequence[int], dims: Sequence[Val]) -> Val:
    """A bit for each pixel of a tile, set if the pixel is inside the image."""
    bits, line = k.constant(1), 1
    for at, size, dim in reversed(list(zip(corner, outputs, dims, strict=True))):
        lines = k.min(size, dim - at * size)
        repeated = bits * sum(1 << index * line for index in range(size))
        bits, line = repeated & ((k.constant(1) << lines * line) - 1), line * size
    return bits


def _fill_direct_table(
    k: Builder, table: Val, patch: Val, patch_stride: Val, outputs: Sequence[int], sizes: Sequence[int]
) -> int:
    """From the addresses of a patch's pixels, the table [tap][output] of a direct product. Gives its number of taps."""
    kernel = [size - count + 1 for size, count in zip(sizes, outputs, strict=True)]
    taps, pixels = math.prod(kernel), math.prod(outputs)
    steps = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    with k.loop(0, taps) as tap, k.loop(0, pixels) as pixel:
        place = k.offset(k.unravel(tap, kernel), steps) + k.offset(k.unravel(pixel, outputs), steps)
        k.store(table + (tap * pixels + pixel) * 8, k.load(patch + place * patch_stride, "ptr"))
    return taps


def _lines_of(
    k: Builder, flat: Val, corner: Sequence[Val], outputs: Sequence[int], dims: Sequence[Val], place: Val | int = 0
) -> Iterator[tuple[Val, Val, Val]]:
    """Use in a `for`: each line of a tile's pixels inside the image. Gives its first pixel, numbered in the batch and
    in the tile, and its length."""
    start = corner[0] * outputs[0]
    first, count = flat * dims[0] + start, k.min(outputs[0], dims[0] - start)
    if len(dims) == 1:
        yield first, k.value(place) * outputs[0], count
        return
    with k.loop(0, count) as step:
        yield from _lines_of(k, first + step, corner[1:], outputs[1:], dims[1:], step + place * outputs[0])
