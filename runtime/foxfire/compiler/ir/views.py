"""A tensor as a strided view of a buffer. Transposing, slicing and broadcasting move no data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from foxfire.compiler.ir.buffers import Address, Buffer, typical
from foxfire.compiler.ir.formulas import ITEM_SIZES
from foxfire.graph.symbolic import Dim, exact_div, if_zero, product

Shape = tuple[Dim, ...]


def collapse(shape: Sequence[Dim], strides: Sequence[Sequence[Dim]]) -> tuple[list[Dim], list[list[Dim]]]:
    """The fewest dimensions that walk the same elements, in the same order, for each list of strides."""
    dims: list[Dim] = []
    merged: list[list[Dim]] = [[] for _ in strides]
    for axis, dim in enumerate(shape):
        if dim == 1:
            continue
        if dims and all(kept[-1] == each[axis] * dim for kept, each in zip(merged, strides, strict=True)):
            dim *= dims.pop()
            for kept in merged:
                kept.pop()
        dims.append(dim)
        for kept, each in zip(merged, strides, strict=True):
            kept.append(each[axis])
    return dims, merged


@dataclass(frozen=True)
class View:
    """Strides and offset are in bytes. `lookups` are the (stride, size) of axes that a formula indexes."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: Dim = 0
    lookups: tuple[tuple[Dim, Dim], ...] = ()

    @staticmethod
    def over(buffer: Buffer, dtype: str, shape: Sequence[Dim], order: Sequence[int] | None = None) -> "View":
        """A whole buffer, with its axes from outermost to innermost in `order`."""
        strides: list[Dim] = [0] * len(shape)
        stride: Dim = ITEM_SIZES[dtype]
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], stride = stride, stride * shape[axis]
        return View(buffer, dtype, tuple(shape), tuple(strides))

    @staticmethod
    def fresh(dtype: str, shape: Sequence[Dim], order: Sequence[int] | None = None) -> "View":
        return View.over(Buffer(product(shape) * ITEM_SIZES[dtype]), dtype, shape, order)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEM_SIZES[self.dtype]

    @property
    def address(self) -> Address:
        return Address(self.buffer, self.offset)

    def is_contiguous(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.itemsize

    @property
    def is_dense(self) -> bool:
        return collapse(self.shape, [self.strides])[1][0] in ([], [self.itemsize])

    @property
    def is_broadcast(self) -> bool:
        return any(stride == 0 and dim != 1 for dim, stride in zip(self.shape, self.strides, strict=True))

    def order(self) -> list[int]:
        """The axes from outermost to innermost, with those that take no room first."""
        spans = [0 if dim == 1 else abs(typical(stride)) for dim, stride in zip(self.shape, self.strides, strict=True)]
        return sorted(range(self.rank), key=lambda axis: (spans[axis] > 0, -spans[axis]))

    def permute(self, axes: Sequence[int]) -> "View":
        """The listed axes, in that order. An axis left out stays at its first position."""
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def slice(self, axis: int, start: Dim, count: Dim, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * (1 if count == 1 else step)
        return replace(
            self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + start * self.strides[axis]
        )

    def split(self, axis: int, outer: Dim, inner: Dim) -> "View":
        """One axis as two."""
        stride = self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return replace(self, shape=shape, strides=(*self.strides[:axis], stride * inner, *self.strides[axis:]))

    def pad_rank(self, before: int = 0, after: int = 0) -> "View":
        return replace(
            self, shape=(1,) * before + self.shape + (1,) * after, strides=(0,) * before + self.strides + (0,) * after
        )

    def broadcast_to(self, shape: Sequence[Dim]) -> "View":
        own = self.pad_rank(before=len(shape) - self.rank)
        strides = (
            0 if dim == 1 else stride if dim == wanted else if_zero(dim - 1, 0, stride)
            for dim, stride, wanted in zip(own.shape, own.strides, shape, strict=True)
        )
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def reshape(self, shape: Sequence[Dim]) -> "View | None":
        """None if that needs a copy. The sizes must be known, or guarded, to agree."""
        runs, (run_strides,) = collapse(self.shape, [self.strides])
        rest, stride = (runs.pop(), run_strides.pop()) if runs else (1, self.itemsize)
        strides: list[Dim] = []
        for dim in reversed(shape):
            if rest == 1 and runs:
                rest, stride = runs.pop(), run_strides.pop()
            strides.append(stride)
            stride *= dim
            if runs:  # The outermost run takes whatever remains.
                quotient = exact_div(rest, dim)
                if quotient is None:
                    return None
                rest = quotient
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))
