"""Kernels whose steps must come in order: running totals, and updates that may meet the same place twice."""

from typing import Any

from foxfire.backends.cpu.codegen.operations import OPERATIONS, TYPES
from foxfire.backends.cpu.codegen.strips import strips
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.machine.builder import Builder, Val
from foxfire.compiler.ir.faults import Fault


def running_totals(
    k: Builder, chunk: Val, scratch: Val, *,
    source: Val, out: Val, dtype: str, length: Val, exclusive: bool, reverse: bool, tiling: Tiling,
) -> None:  # fmt: skip
    """Both tensors are [row][length][column], and the totals run along `length`."""
    _, first_row, rows, first, count = tiling.locate(k, chunk)
    kind, stride = TYPES[dtype], tiling.width * TYPES[dtype].size
    held = "double" if dtype.startswith("float") else kind.held
    with k.loop(first_row, first_row + rows) as row:
        k.leave_if_cancelled()
        for strip in strips(k, count, even=False):
            total = k.variable(k.constant(0, held, strip.lanes))
            with k.loop(0, length) as step:
                offset = (row * length + (length - 1 - step if reverse else step)) * stride + first * kind.size
                before = total.get()
                total.set(before + kind.from_memory(strip.load(source + offset, kind.stored)).to(held))
                strip.store(out + offset, (before if exclusive else total.get()).to(kind.held).to(kind.stored))


def scatter(
    k: Builder, chunk: Val, scratch: Val, *,
    out: Val, axes: tuple[tuple[Any, Any], ...], indices: Val, updates: Val, count: Val, size: Val, dtype: str,
    combine: str | None,
) -> None:  # fmt: skip
    """Each of `count` updates has `size` elements, and an index for each (stride, size) in `axes`."""
    kind = TYPES[dtype]
    with k.loop(0, count) as number:
        k.leave_if_cancelled()
        place, update = out, updates + number * size * kind.size
        for axis, (stride, limit) in enumerate(axes):
            given = k.load(indices + (number * len(axes) + axis) * 8)
            index = k.select(given < 0, given + limit, given)
            k.fail_if(~index.within(limit), Fault.INDEX, given, limit)
            place += index * stride
        for strip in strips(k, size, even=False):
            value = strip.load(update, kind.stored)
            if combine:
                old, new = kind.from_memory(strip.load(place, kind.stored)), kind.from_memory(value)
                value = OPERATIONS[combine](old, new).to(kind.stored)
            strip.store(place, value)
