"""Appends steps to a lowered graph, and knows how to compute a formula or a reduction on its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from foxfire.backends.cpu.codegen.operations import REDUCTIONS, identity_of
from foxfire.backends.cpu.codegen.sweep import KEPT_ELEMENT_BYTES, Tiling, elementwise, reduce_down
from foxfire.backends.cpu.lowering.constants import constant_view, is_constant, reader
from foxfire.backends.cpu.lowering.terms import Term, apply, constant, load, make_sweep, source
from foxfire.backends.cpu.lowering.views import Shape, View, collapse
from foxfire.backends.cpu.machine.calls import Kernel
from foxfire.backends.cpu.machine.memory import ALIGNMENT
from foxfire.backends.cpu.machine.target import Target
from foxfire.backends.cpu.program.items import Item, Label, Step, typical
from foxfire.graph.symbolic import Dim, ceil_div, if_zero, maximum, product

# A few microseconds of work: well above the cost of claiming a chunk.
_CHUNK_ELEMENTS = 8192
# Columns taken at a time when each lies in another cache line.
_STRIDED_COLUMNS = 64
_SHORT_ROW = 8


class Scratch:
    """Hands out offsets in a thread's scratch memory."""

    def __init__(self) -> None:
        self.size: Dim = 0

    def take(self, size: Dim) -> Dim:
        offset, self.size = self.size, self.size + ceil_div(size, ALIGNMENT) * ALIGNMENT
        return offset


def chunk_count(tiling: Tiling) -> Dim:
    return ceil_div(tiling.rows, tiling.block_rows) * maximum(1, ceil_div(tiling.width, tiling.block_width))


def with_innermost(order: Sequence[int], axis: int) -> list[int]:
    return [*(each for each in order if each != axis), axis]


def main_order(term: Term, shape: Shape) -> list[int]:
    """The order of axes in the first full-sized tensor that a formula reads."""
    views = (part.detail.pad_rank(before=len(shape) - part.detail.rank) for part in term.parts() if part.op == "load")
    for view in views:
        if view.lookups and view.rank > 2 and view.shape[1] != 1 and view.is_contiguous(1):
            return [0, *range(2, view.rank), 1]  # An image keeps its channels last when its pixels are looked up.
        if typical(product(view.shape)) == typical(product(shape)) and not view.is_broadcast:
            return view.order()
    return list(range(len(shape)))


def _merged(term: Term, views: list[View], shape: Shape, parts: Sequence[Sequence[int]]) -> tuple[Term, list[View]]:
    """Rearranges the term's views and `views`: the axes of each part in turn, in as few dimensions as can be."""
    spread = {view: view.broadcast_to(shape) for view in (*term.views(), *views)}
    dims: list[Dim] = []
    strides: dict[View, list[Dim]] = {view: [] for view in spread}
    for axes in parts:
        own, merged = collapse([shape[a] for a in axes], [[view.strides[a] for a in axes] for view in spread.values()])
        dims += own or [1]
        for kept, each in zip(strides.values(), merged, strict=True):
            kept += each or [0]
    changed = {view: replace(view, shape=tuple(dims), strides=tuple(strides[view])) for view in spread}
    return term.rearrange(changed.__getitem__), [changed[view] for view in views]


def _is_one_run(term: Term, shape: Shape, axes: Sequence[int]) -> bool:
    strides = [view.broadcast_to(shape).permute(axes).strides for view in term.views()]
    return len(collapse([shape[axis] for axis in axes], strides)[0]) == 1


class Emitter:
    """`owner` and `label` are given to each new step.

    With `may_read_weights`, a rule may choose by their values among kernels that take no more memory.
    """

    def __init__(self, items: list[Item], target: Target, threads: int, may_read_weights: bool) -> None:
        self.items, self.target, self.threads, self.may_read_weights = items, target, threads, may_read_weights
        self.owner: int | None = None
        self.label = Label(())
        self._conversions: dict[tuple[View, str, tuple[int, ...]], View] = {}

    def step(self, kernel: Callable[..., None], out: View, chunks: Dim, scratch: Dim, /, **parameters: Any) -> None:
        chunks = if_zero(product(out.shape), 0, chunks)
        self.items.append(Step(self.owner, self.label, Kernel(kernel, parameters), chunks, scratch, (out.buffer,)))

    def also_writes(self, view: View) -> None:
        """Give the last step a second result."""
        step = self.items[-1]
        assert isinstance(step, Step)
        step.writes += (view.buffer,)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For steps whose results any node may use."""
        owner, self.owner = self.owner, None
        yield
        self.owner = owner

    def store(self, term: Term, out: View) -> View:
        """Compute a formula that does not reduce."""
        term, (flat,) = _merged(term, [out], out.shape, [out.order()])
        long_axes = [axis for axis, dim in enumerate(flat.shape) if typical(dim) >= _SHORT_ROW]
        if long_axes and long_axes[-1] != flat.rank - 1:
            order = with_innermost(range(flat.rank), long_axes[-1])
            term, flat = term.rearrange(lambda view: view.permute(order)), flat.permute(order)
        is_strided = any(abs(typical(view.strides[-1])) > 64 for view in (*term.views(), flat))
        self._sweep(term, flat.shape, flat, _STRIDED_COLUMNS if is_strided else _CHUNK_ELEMENTS)
        return out

    def store_rows(self, term: Term, shape: Shape, out: View) -> View:
        """Compute a formula that reduces along the last axis of `shape`."""
        order = with_innermost(out.order(), out.rank - 1)
        term = term.rearrange(lambda view: view.broadcast_to(shape).permute(order))
        self._sweep(term, tuple(shape[axis] for axis in order), out.permute(order), maximum(shape[-1], 1))
        return out

    def _sweep(self, term: Term, shape: Shape, out: View, block_width: Dim) -> None:
        sweep = make_sweep(term, shape, out, self.target.lanes)
        width = shape[-1]
        block_rows = 1 + _CHUNK_ELEMENTS // (1 + (block_width if typical(width) > typical(block_width) else width))
        tiling = Tiling(product(shape[:-1]), width, block_rows, block_width)
        scratch = width * (len(sweep.formula.kept_rows()) * KEPT_ELEMENT_BYTES)
        self.step(elementwise, out, chunk_count(tiling), scratch, sweep=sweep, tiling=tiling)

    def compute(self, term: Term, shape: Shape, order: Sequence[int] | None = None) -> View:
        return self.store(term, View.fresh(term.dtype, shape, main_order(term, shape) if order is None else order))

    def copy(self, view: View, order: Sequence[int], dtype: str | None = None) -> View:
        key = view, dtype or view.dtype, tuple(order)
        if key in self._conversions:
            return self._conversions[key]
        if is_constant(view) and not view.is_broadcast:
            self._conversions[key] = constant_view(key[1], view.shape, reader(view.permute(order)), order)
        else:
            with self.shared():
                self._conversions[key] = self.compute(load(view).cast(key[1]), view.shape, order)
        return self._conversions[key]

    def along(self, view: View, axis: int, dtype: str) -> View:
        """The same numbers as `dtype`, with those along `axis` side by side."""
        axis %= view.rank
        if view.dtype == dtype and view.is_contiguous(axis):
            return view
        return self.copy(view, with_innermost(view.order(), axis), dtype)

    def reshape(self, view: View, shape: Shape) -> View:
        return view.reshape(shape) or View.over(self.copy(view, range(view.rank)).buffer, view.dtype, shape)

    def reduce(self, op: str, term: Term, shape: Shape, axes: Sequence[int]) -> View:
        """One of REDUCTIONS over any axes, which are kept with size 1."""
        order = main_order(term, shape)
        out = View.fresh(term.dtype, [1 if axis in axes else dim for axis, dim in enumerate(shape)], order)
        moving = [axis for axis in order if shape[axis] != 1]
        kept, reduced = ([axis for axis in moving if (axis in axes) is wanted] for wanted in (False, True))
        if not reduced:
            return self.store(term, out)
        if moving[-1] in kept:
            self._reduce_down(op, term, shape, out, kept, reduced)
            return out
        rows, (flat,) = _merged(term, [out], shape, [kept, reduced])
        if len(reduced) == 1 or _is_one_run(term, shape, reduced):
            self.store_rows(Term(op, term.dtype, (rows,)), flat.shape, flat.slice(flat.rank - 1, 0, 1))
            return out
        partial = self.reduce(op, term, shape, reduced[-1:])
        return self.reduce(op, load(partial), partial.shape, reduced[:-1])

    def _reduce_down(self, op: str, term: Term, shape: Shape, out: View, kept: list[int], reduced: list[int]) -> None:
        # Added one after another, many float32 numbers would lose too much.
        held = "float64" if op == "row_sum" and term.dtype.startswith("float") else term.dtype
        order, lanes = [*kept[:-1], *reduced, kept[-1]], self.target.lanes
        each = term.rearrange(lambda view: view.broadcast_to(shape).permute(order)).cast(held)
        result, depth = out.permute(kept), product(shape[axis] for axis in reduced)
        width = result.shape[-1]
        block_rows = 1 + _CHUNK_ELEMENTS // (1 + width * depth)
        tiling = Tiling(product(result.shape[:-1]), width, block_rows, 256)
        self.step(
            reduce_down,
            out,
            chunk_count(tiling),
            tiling.block_width * KEPT_ELEMENT_BYTES,
            start=make_sweep(constant(identity_of(op, held), held), result.shape, None, lanes),
            fold=make_sweep(apply(REDUCTIONS[op][0], each, source(held)), [shape[a] for a in order], None, lanes),
            finish=make_sweep(source(held).cast(term.dtype), result.shape, result, lanes),
            tiling=tiling,
            depth=depth,
        )
