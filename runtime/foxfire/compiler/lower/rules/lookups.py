"""Operators that read a tensor at computed indices: the gathers and Pad."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from foxfire.compiler.ir.buffers import Derived
from foxfire.compiler.ir.terms import Term, constant, load
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.movement import cropped, padded
from foxfire.compiler.lower.site import Fusible, LoweringSite, Recipe, Standalone, require
from foxfire.compiler.lower.table import lowers
from foxfire.dtypes import Array
from foxfire.graph.symbolic import is_nonnegative
from foxfire.operators.kit.parameters import axes_of, pad_amounts

INDICES = ("int32", "int64")


def look_up(data: View, indices: Mapping[int, Term], inserted: int | None = None) -> Term:
    """`data` at an index along each of some adjacent axes, which give way to `inserted` axes of size 1.

    Without `inserted` they may be any axes, and each keeps its place.
    """
    lookups = tuple((data.strides[axis], data.shape[axis]) for axis in indices)
    picks = [0 if axis in indices else axis + 1 for axis in range(data.rank)]
    if inserted is not None:
        picks[min(indices) : max(indices) + 1] = [0] * inserted
    return load(replace(data.pad_rank(before=1).permute(picks), lookups=lookups), *indices.values())


@lowers("Gather")
def gather(site: LoweringSite) -> Recipe:
    site.require_types(INDICES, 1)
    (axis,), rank = axes_of(site.node, site.shapes), len(site.shape())
    size, known = site.shape()[axis], site.shapes[site.input(1)].contents
    if known and site.shape(1) == ():
        index = known[0] if is_nonnegative(known[0]) else known[0] + size
        if (
            is_nonnegative(index)
            and is_nonnegative(size - 1 - index)
            and (index == known[0] or is_nonnegative(-1 - known[0]))
        ):
            return Standalone(
                lambda: [site.view().slice(axis, index, 1).permute([a for a in range(rank) if a != axis])]
            )

    def build() -> Term:
        indices = site.view(1)
        return look_up(site.view(), {axis: load(indices.pad_rank(after=rank - 1 - axis))}, indices.rank)

    return Fusible(build, inlines=())


@lowers("GatherElements")
def gather_elements(site: LoweringSite) -> Fusible:
    def build() -> Term:
        (axis,), data = axes_of(site.node, site.shapes), site.view()
        for other in (each for each in range(data.rank) if each != axis):
            data = data.slice(other, 0, site.out_shape[other])
        return look_up(data, {axis: site.term(1)})

    site.require_types(INDICES, 1)
    return Fusible(build, inlines=(1,))


@lowers("GatherND")
def gather_nd(site: LoweringSite) -> Fusible:
    batch, rank, depth = site.attribute("batch_dims", 0), len(site.shape(1)) - 1, site.shape(1)[-1]
    assert isinstance(depth, int)

    def build() -> Term:
        data, indices = site.view(), site.view(1)
        columns = (indices.slice(rank, column, 1).permute(range(rank)) for column in range(depth))
        terms = (load(column.pad_rank(after=data.rank - batch - depth)) for column in columns)
        return look_up(data, dict(enumerate(terms, batch)), rank - batch)

    site.require_types(INDICES, 1)
    require(depth, "at least one index")
    return Fusible(build, inlines=())


def _padded_positions(mode: str, size: int, before: int, after: int) -> Array:
    return np.pad(np.arange(size, dtype=np.int64), (before, after), mode)  # type: ignore[call-overload]


@lowers("Pad")
def pad(site: LoweringSite) -> Recipe:
    mode = site.attribute("mode", "constant")
    require(mode in ("constant", "reflect", "edge", "wrap"), "a known mode")
    site.read_instead(1)
    site.read_instead(3)

    def emit() -> list[View]:
        x, amounts = cropped(site.view(), pad_amounts(site.node, site.shapes))
        given = site.term(2).rearrange(lambda view: view.permute(())) if site.has(2) else None
        value = given or constant(site.attribute("value", 0), x.dtype)
        is_plain = x.is_broadcast or any(
            dim == 1 and each != (0, 0) for dim, each in zip(x.shape, amounts, strict=True)
        )
        out = View.fresh(x.dtype, site.out_shape, None if is_plain else x.order())
        if mode == "constant":
            return [padded(site.emitter, load(x), out, amounts, value)]
        indices = {}
        for axis, (count, (before, after)) in enumerate(zip(site.out_shape, amounts, strict=True)):
            if (before, after) != (0, 0):
                table = Derived(count * 8, functools.partial(_padded_positions, mode), (x.shape[axis], before, after))
                indices[axis] = load(View.over(table, "int64", [count]).pad_rank(after=x.rank - 1 - axis))
        return [site.emitter.store(look_up(x, indices), out)]

    return Standalone(emit)
