"""Both sides of a product in scaled 16-bit integers, for `precision=fast`. codegen/rounding.py has the method.

Rows are rounded by a step of their own, which products of the same input share. Weights are rounded once, with one
scale for each column, which the product's epilogue applies.
"""

import functools
import math

import numpy as np

from foxfire.backends.cpu.codegen.panels import PackedPanels
from foxfire.backends.cpu.codegen.rounding import CODE_LIMIT, LEAST_PEAK, NORM_LIMIT, RUN, round_rows
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.lowering.emitter import CpuEmitter, chunk_count
from foxfire.backends.cpu.lowering.products import matrix_rows
from foxfire.backends.cpu.lowering.weights import RoundedWeights, as_panels, in_words, unpacked
from foxfire.compiler.ir.constants import constant_view, is_constant, reader, rearranged
from foxfire.compiler.ir.views import View
from foxfire.dtypes import Array
from foxfire.graph.symbolic import product

# The most elements that share a scale. More would round more coarsely, and fewer would be scaled more often.
_MOST_BLOCK = 256
# With less depth in a tap, or fewer columns, rounding and scaling cost what the integers save.
_LEAST_DEPTH = _LEAST_COLUMNS = 32
# They stay in the first cache from finding their scales to being rounded.
_CHUNK_ELEMENTS = 4096


def is_worth_rounding(weights: View) -> bool:
    """Of weights that are [matrix, *taps, depth, column]."""
    if not is_constant(weights):
        return False
    *_, depth, columns = _sizes(weights)
    return depth >= _LEAST_DEPTH and columns >= _LEAST_COLUMNS


def _sizes(constant: View) -> tuple[int, ...]:
    return tuple(dim for dim in constant.shape if isinstance(dim, int))


def _block(depth: int) -> int:
    """The elements in each block but the last."""
    count = math.ceil(depth / _MOST_BLOCK)
    return math.ceil(depth / count / RUN) * RUN


def rounded_rows(emitter: CpuEmitter, x: View, depth: int) -> View:
    """From floats that are [*rows, depth] to words that are [*rows, codes and scales]."""

    def emit() -> View:
        block = _block(depth)
        out = View.fresh("int32", (*x.shape[:-1], math.ceil(depth / 2) + math.ceil(depth / block)))
        rows = matrix_rows(emitter.along(x, -1, "float32"), 0)
        tiling = Tiling(product(x.shape[:-1]), depth, math.ceil(_CHUNK_ELEMENTS / depth), depth)
        with emitter.shared():
            emitter.step(
                round_rows,
                out,
                chunk_count(tiling),
                rows.table_bytes(tiling.block_rows),
                rows=rows,
                tiling=tiling,
                block=block,
                even=depth % RUN == 0,
                out=out.address,
                out_stride=out.shape[-1] * WORD,
            )
        return out

    return emitter.once((rounded_rows, x), emit)


def _codes_and_scales(weights: Array) -> tuple[Array, Array]:
    """Of [matrix, tap, depth, column]. A column that is not finite gets a scale that is not."""
    depth = weights.shape[2]
    with np.errstate(invalid="ignore", under="ignore"):
        peaks = np.maximum(np.abs(weights).max((1, 2), keepdims=True).astype(np.float32), np.float32(LEAST_PEAK))
        shares = weights / peaks
        blocks = np.split(shares, range(_block(depth), depth, _block(depth)), 2)
        squares = np.max([np.square(each).sum(2, keepdims=True) for each in blocks], 0).max(1, keepdims=True)
        steps = np.maximum(np.sqrt(squares) / NORM_LIMIT, 1 / CODE_LIMIT)
        shares /= steps
        return np.rint(shares, out=shares).astype(np.int16), steps * peaks


def _restored(stored: Array, shape: tuple[int, ...], width: int) -> Array:
    """The weights as the product has them."""
    words, scale_count = stored.view(np.float32), shape[0] * shape[-1]
    codes = unpacked(words[:-scale_count].view(np.int16), shape, width, packing=2, nibbles=False)
    return codes * words[-scale_count:].reshape(shape[0], *[1] * (len(shape) - 2), -1)


def rounded_weights(weights: View, width: int, batch_rank: int) -> RoundedWeights:
    """Codes and scales share one constant, so that it alone can give the weights back."""
    shape, read = _sizes(weights), reader(weights)
    count, *taps, depth, columns = shape
    panels, rows = math.ceil(columns / width), math.prod(taps) * math.ceil(depth / 2)

    def make() -> Array:
        codes, scales = _codes_and_scales(read().reshape(count, -1, depth, columns))
        runs = as_panels(in_words(codes, np.zeros((count, columns), np.int16), 2).reshape(count, -1, columns), width)
        words = np.stack([runs[:, :, 0::2], runs[:, :, 1::2]], -1)
        return np.concatenate([words.ravel().view(np.int32), scales.ravel().view(np.int32)])

    undo = functools.partial(_restored, shape=shape, width=width)
    origins = [origin._replace(is_exact=False) for origin in rearranged(weights, undo)]
    code_words = count * panels * rows * width
    stored = constant_view("int32", (code_words + count * columns,), make, origins=origins)
    scales = View(stored.buffer, "float32", (count * columns,), (WORD,), code_words * WORD)
    packed = PackedPanels("int16x2", stored.address, rows, (panels,) * batch_rank)
    return RoundedWeights(packed, scales, columns, _block(depth) // 2)
