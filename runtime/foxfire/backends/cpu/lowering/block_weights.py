"""Packs weights that are quantized in blocks, in the layout that codegen/blocks.py describes."""

import functools
from typing import NamedTuple

import numpy as np

from foxfire.backends.cpu.codegen.blocks import BlockPanels, RowFormat, WeightFormat, panel_routine
from foxfire.backends.cpu.codegen.operations import TYPES
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.lowering.weights import Matrices
from foxfire.compiler.ir.buffers import Origin
from foxfire.compiler.ir.constants import constant_view, reader, rearranged
from foxfire.compiler.ir.views import View
from foxfire.dtypes import Array
from foxfire.operators.kit.shapes import static


class BlockWeights(NamedTuple):
    """A matrix of `depth` whose elements are (code - zero) * scale, with a zero and a scale for each `block`.

    `codes` are unsigned, and fill the bytes of [column, block, byte] from the low bits up. `scales` and `zeros` are
    [column, block]. Zero points are bytes or float32, and without them each is the middle code.
    """

    codes: View
    scales: View
    zeros: View | None
    bits: int
    depth: int
    block: int


def _padded(array: Array, axis: int, size: int) -> Array:
    spare = [(0, size - dim if each == axis else 0) for each, dim in enumerate(array.shape)]
    return array if array.shape[axis] == size else np.pad(array, spare)


def _matrix_of(runs: Array, *, shape: tuple[int, ...], block: int, bits: int, sign: int) -> Array:
    """The codes that `from_dequantized` began with."""
    _, depth, columns = shape
    runs = runs.view(np.uint8).reshape(columns, -(-depth // block), -1)
    codes = runs if bits == 8 else np.stack([runs & 15, runs >> 4], -1).reshape(*runs.shape[:2], -1)
    return (codes[..., :block].reshape(columns, -1)[:, :depth].T ^ sign).view(np.int8 if sign else np.uint8)


def from_dequantized(matrix: Matrices) -> BlockWeights:
    """Of one matrix behind a DequantizeLinear. Where it has no blocks, each column is one."""
    assert matrix.scales and matrix.zeros
    _, depth, columns = shape = static(matrix.codes.shape)
    bits, block = 4 if matrix.form == "uint4" else 8, min(matrix.block or depth, depth)
    blocks, size = -(-depth // block), -(-block * bits // 8)
    sign = 128 if matrix.form == "int8" else 0  # Flipping the sign bit adds 128.
    read_codes, read_zeros = reader(matrix.codes), reader(matrix.zeros)

    def runs() -> Array:
        by_column = _padded(read_codes()[0].T.view(np.uint8) ^ sign, 1, blocks * block)
        codes = _padded(by_column.reshape(columns, blocks, block), 2, size * 8 // bits)
        return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4

    undo = functools.partial(_matrix_of, shape=shape, block=block, bits=bits, sign=sign)
    codes = constant_view("uint8", (columns, blocks, size), runs, origins=rearranged(matrix.codes, undo))
    zeros = constant_view("uint8", (columns, blocks), lambda: read_zeros()[0].T.view(np.uint8) ^ sign)
    return BlockWeights(codes, matrix.scales.permute((2, 1)), zeros, bits, depth, block)


def _interleaved(parts: list[Array], width: int) -> Array:
    """From arrays that are [column, block, item], bytes that are [panel, block], then each part's [item, width]."""
    columns, blocks, _ = parts[0].shape
    panels, sizes = -(-columns // width), [width * part.shape[2] * part.itemsize for part in parts]
    packed = np.empty((panels, blocks, sum(sizes)), np.uint8)
    for part, place in zip(parts, np.split(packed, np.cumsum(sizes[:-1]), -1), strict=True):
        by_panel = _padded(part, 0, panels * width).reshape(panels, width, blocks, -1).transpose(0, 2, 3, 1)
        place.view(part.dtype).reshape(by_panel.shape)[...] = by_panel
    return packed


def _part_of(packed: Array, *, shape: tuple[int, int, int], width: int, start: int, item: int) -> Array:
    """One part back from `_interleaved`, as [column, block, byte]. Each column has `start` bytes before it."""
    columns, blocks, size = shape
    by_block, items = packed.view(np.uint8).reshape(-(-columns // width), blocks, -1), -(-size // item)
    part = by_block[..., start * width : (start + items * item) * width].reshape(-1, blocks, items, width, item)
    whole = part.transpose(0, 3, 1, 2, 4).reshape(-1, blocks, items * item)
    return np.ascontiguousarray(whole[:columns, :, :size]).view(packed.dtype)


def pack_blocks(weights: BlockWeights, form: RowFormat, width: int) -> BlockPanels:
    """Each block is filled up to whole groups."""
    codes, scales, zeros = weights[:3]
    columns, blocks, given_bytes = static(codes.shape)
    code_bytes = -(-weights.block // form.group) * form.group * form.bits // 8
    read_codes, read_header = reader(codes), [reader(each) for each in (scales, zeros) if each]
    header = WeightFormat(TYPES[scales.dtype].stored, TYPES[zeros.dtype].stored if zeros else None)

    def make() -> Array:
        words = np.ascontiguousarray(_padded(read_codes(), 2, code_bytes)).view(np.uint32)
        return _interleaved([*(read()[..., None] for read in read_header), words], width)

    def origins_of(part: View, size: int, start: int, item: int) -> list[Origin]:
        undo = functools.partial(_part_of, shape=(columns, blocks, size), width=width, start=start, item=item)
        return rearranged(part, undo)

    origins = origins_of(scales, scales.itemsize, 0, scales.itemsize)
    origins += origins_of(codes, given_bytes, header.header_bytes, WORD)
    panel_bytes = blocks * width * (header.header_bytes + code_bytes)
    packed = constant_view("uint8", (-(-columns // width), panel_bytes), make, origins=origins)
    return BlockPanels(packed.address, panel_bytes, panel_routine(form, header))
