"""Packs constant right-hand sides into panels. Nothing is read until the model is compiled."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from foxfire.backends.cpu.codegen.panels import PackedPanels
from foxfire.compiler.ir.buffers import Address, Origin
from foxfire.compiler.ir.constants import constant_view, reader, rearranged
from foxfire.compiler.ir.views import Shape, View
from foxfire.dtypes import Array


class Matrices(NamedTuple):
    """`codes` are [matrix, *taps, depth, column], and `zeros` and `scales` [matrix, block of depth, column].

    `form` is one of those of PackedPanels. Without one, the codes are floats that need not be constant.
    """

    codes: View
    form: str | None = None
    zeros: View | None = None
    scales: View | None = None
    block: int = 0

    @property
    def packing(self) -> int:
        """The steps of depth in a word."""
        return int(self.form[-1]) if self.form and "x" in self.form else 1


class RoundedWeights(NamedTuple):
    """`scales` are [matrix * column], and `block` counts the words of depth that share a row's scale."""

    panels: PackedPanels
    scales: View
    columns: int
    block: int


def as_panels(matrices: Array, width: int) -> Array:
    """From [..., depth, column] to [..., panel, depth, width]."""
    if spare := -matrices.shape[-1] % width:
        matrices = np.pad(matrices, [(0, 0)] * (matrices.ndim - 1) + [(0, spare)])
    return matrices.reshape(*matrices.shape[:-1], -1, width).swapaxes(-2, -3)


def in_words(codes: Array, zeros: Array, packing: int) -> Array:
    """[matrix, word, packing, column]. Each tap is filled up with the zero point, which adds nothing."""
    rest = (*codes.shape[:-2], -codes.shape[-2] % packing, codes.shape[-1])
    codes = np.concatenate([codes, np.broadcast_to(zeros.reshape(len(zeros), *[1] * (codes.ndim - 2), -1), rest)], -2)
    return codes.reshape(len(codes), -1, packing, codes.shape[-1])


def unpacked(stored: Array, shape: tuple[int, ...], width: int, packing: int, nibbles: bool) -> Array:
    """The codes, of this shape, that `pack` stored."""
    count, *taps, depth, columns = shape
    if nibbles:
        pairs = stored.reshape(-1, width // 2)
        stored = np.concatenate([pairs & 15, pairs >> 4], -1)
    panels = -(-columns // width)
    words = stored.reshape(count, panels, -1, width, packing).transpose(0, 2, 4, 1, 3)
    return words.reshape(count, *taps, -1, panels * width)[..., :depth, :columns]


def pack(matrices: Matrices, width: int, batch_strides: Shape) -> PackedPanels:
    """Of matrices that have no blocks. `batch_strides` count matrices."""
    form, read_codes = matrices.form or matrices.codes.dtype, reader(matrices.codes)
    count, *taps, depth, columns = (dim for dim in matrices.codes.shape if isinstance(dim, int))
    panels, packing = -(-columns // width), matrices.packing
    rows = math.prod(taps) * -(-depth // packing)

    def stored(
        dtype: str, row_count: int, row_size: int, make: Callable[[], Array], origins: Sequence[Origin] = ()
    ) -> Address:
        return constant_view(dtype, (count, panels, row_count, row_size), make, origins=origins).address

    def parameter(view: View | None) -> Address | None:
        if view is None:
            return None
        read, repeats = reader(view), packing
        return stored(view.dtype, view.shape[1], width * repeats, lambda: as_panels(read(), width).repeat(repeats, -1))  # type: ignore[arg-type]

    def plain() -> Array:
        return as_panels(read_codes().reshape(count, rows, columns), width)

    def nibbles() -> Array:
        low, high = np.split(plain(), 2, -1)
        return low | high << 4

    read_zeros = reader(matrices.zeros) if matrices.zeros else lambda: np.zeros((count, 1, columns), np.int8)

    def words() -> Array:
        runs = as_panels(in_words(read_codes(), read_zeros(), packing).reshape(count, -1, columns), width)
        return runs.reshape(count, panels, rows, packing, width).swapaxes(-1, -2)

    if packing > 1:
        row_size, make = packing * width, words
    else:
        row_size, make = (width // 2, nibbles) if form == "uint4" else (width, plain)
    shape = (count, *taps, depth, columns)
    undo = functools.partial(unpacked, shape=shape, width=width, packing=packing, nibbles=form == "uint4")
    codes = stored(matrices.codes.dtype, rows, row_size, make, rearranged(matrices.codes, undo))
    strides = tuple(stride * panels for stride in batch_strides)
    return PackedPanels(form, codes, rows, strides, parameter(matrices.zeros), parameter(matrices.scales))
