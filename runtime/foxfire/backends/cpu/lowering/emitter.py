"""Makes steps of kernel calls, and cuts formulas and reductions into sweeps along rows."""

from collections.abc import Callable, Sequence
from typing import Any

from foxfire.backends.cpu.codegen.sweep import (
    KEPT_ELEMENT_BYTES,
    Operand,
    Sweep,
    Tiling,
    elementwise,
    elementwise_in_bands,
    reduce_down,
)
from foxfire.backends.cpu.lowering.byte_tables import with_byte_tables
from foxfire.backends.cpu.machine.calls import ChunkedCall, Fixed, KernelCall
from foxfire.backends.cpu.machine.memory import ALIGNMENT
from foxfire.backends.cpu.machine.target import Target
from foxfire.compiler.ir.buffers import Address, typical
from foxfire.compiler.ir.formulas import REDUCTIONS, identity_of
from foxfire.compiler.ir.terms import Term, constant, formula_of, load, source
from foxfire.compiler.ir.views import Shape, View, collapse
from foxfire.compiler.lower.emitter import Emitter, main_order, merged, reduction_layout, with_innermost
from foxfire.graph.symbolic import Dim, ceil_div, if_zero, maximum, product

# A few microseconds of work: well above the cost of claiming a chunk.
CHUNK_ELEMENTS = 8192
# Columns taken at a time when each lies in another cache line.
_STRIDED_COLUMNS = 64
_SHORT_ROW = 8
# Up to this width, starting a row costs too much beside its work.
_BANDED_ROW = 128
# Rows this far apart would compete for the same few places in the first cache, if they were swept down.
_LONG_ROW_BYTES = 2048


class Scratch:
    """Hands out offsets in a thread's scratch memory."""

    def __init__(self) -> None:
        self.size: Dim = 0

    def take(self, size: Dim) -> Dim:
        offset, self.size = self.size, self.size + ceil_div(size, ALIGNMENT) * ALIGNMENT
        return offset


def chunk_count(tiling: Tiling) -> Dim:
    return ceil_div(tiling.rows, tiling.block_rows) * maximum(1, ceil_div(tiling.width, tiling.block_width))


def make_sweep(term: Term, shape: Sequence[Dim], out: View | None, lanes: int) -> Sweep:
    """A sweep along the last axis of `shape`, to which every view is broadcast."""
    formula, operands = formula_of(term)
    operands += [] if out is None else [("load", out)]
    views = [view.broadcast_to(shape) for _, view in operands]
    dims, strides = collapse(shape[:-1], [view.strides[:-1] for view in views])
    built = []
    for (op, _), view, outer in zip(operands, views, strides, strict=True):
        step = view.strides[-1]
        built.append(
            Operand(
                view.offset if op == "position" else view.address,
                tuple(Fixed(0) if stride == 0 else stride for stride in outer),
                Fixed(step) if step in (0, view.itemsize) else step,
                view.lookups,
            )
        )
    result = None if out is None else built.pop()
    is_short = out is not None and typical(shape[-1]) * out.itemsize < _LONG_ROW_BYTES
    return Sweep(formula, tuple(dims), tuple(built), result, shape[-1] % lanes == 0, is_short)


def _is_one_run(term: Term, shape: Shape, axes: Sequence[int]) -> bool:
    strides = [view.broadcast_to(shape).permute(axes).strides for view in term.views()]
    return len(collapse([shape[axis] for axis in axes], strides)[0]) == 1


class CpuEmitter(Emitter):
    def __init__(self, target: Target, threads: int, may_read_weights: bool, may_round: bool = False) -> None:
        super().__init__(may_read_weights, may_round)
        self.target, self.threads = target, threads

    def supports(self, dtype: str) -> bool:
        return super().supports(dtype) and (dtype != "float16" or self.target.converts_float16)

    def step(self, kernel: Callable[..., None], out: View, chunks: Dim, scratch: Dim, /, **parameters: Any) -> None:
        """`scratch` is the bytes that each thread needs."""
        call = KernelCall(kernel, parameters)
        buffers = [each.buffer for each in call.arguments if isinstance(each, Address)]
        self.add_step(ChunkedCall(call, if_zero(product(out.shape), 0, chunks), scratch), buffers, out)

    def sweep(self, term: Term, shape: Shape, out: View) -> Sweep:
        return make_sweep(with_byte_tables(term, self, self.target), shape, out, self.target.lanes)

    def store(self, term: Term, out: View) -> View:
        term, (flat,) = merged(term, [out], out.shape, [out.order()])
        long_axes = [axis for axis, dim in enumerate(flat.shape) if typical(dim) >= _SHORT_ROW]
        if long_axes and long_axes[-1] != flat.rank - 1:
            order = with_innermost(range(flat.rank), long_axes[-1])
            term, flat = term.rearrange(lambda view: view.permute(order)), flat.permute(order)
        is_strided = any(abs(typical(view.strides[-1])) > 64 for view in (*term.views(), flat))
        self._sweep(term, flat.shape, flat, _STRIDED_COLUMNS if is_strided else CHUNK_ELEMENTS)
        return out

    def store_rows(self, term: Term, shape: Shape, out: View) -> View:
        order = with_innermost(out.order(), out.rank - 1)
        term = term.rearrange(lambda view: view.broadcast_to(shape).permute(order))
        self._sweep(term, tuple(shape[axis] for axis in order), out.permute(order), maximum(shape[-1], 1))
        return out

    def _sweep(self, term: Term, shape: Shape, out: View, block_width: Dim) -> None:
        sweep = self.sweep(term, shape, out)
        width = shape[-1]
        block_rows = 1 + CHUNK_ELEMENTS // (1 + (block_width if typical(width) > typical(block_width) else width))
        tiling = Tiling(product(shape[:-1]), width, block_rows, block_width)
        scratch = width * (len(sweep.formula.kept_rows()) * KEPT_ELEMENT_BYTES)
        kernel = elementwise_in_bands if typical(width) <= _BANDED_ROW and not term.reduces else elementwise
        self.step(kernel, out, chunk_count(tiling), scratch, sweep=sweep, tiling=tiling)

    def reduce(self, op: str, term: Term, shape: Shape, axes: Sequence[int]) -> View:
        order = main_order(term, shape)
        out, moving, kept, reduced = reduction_layout(term, shape, order, axes)
        if not reduced:
            return self.store(term, out)
        if moving[-1] in kept:
            self._reduce_down(op, term, shape, out, kept, reduced)
            return out
        rows, (flat,) = merged(term, [out], shape, [kept, reduced])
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
        block_rows = 1 + CHUNK_ELEMENTS // (1 + width * depth)
        tiling = Tiling(product(result.shape[:-1]), width, block_rows, 256 if self.threads == 1 else 64)
        self.step(
            reduce_down,
            out,
            chunk_count(tiling),
            tiling.block_width * KEPT_ELEMENT_BYTES,
            start=make_sweep(constant(identity_of(op, held), held), result.shape, None, lanes),
            fold=make_sweep(each, [shape[a] for a in order], None, lanes),
            op=REDUCTIONS[op][0],
            finish=make_sweep(source(held).cast(term.dtype), result.shape, result, lanes),
            tiling=tiling,
            depth=depth,
        )
