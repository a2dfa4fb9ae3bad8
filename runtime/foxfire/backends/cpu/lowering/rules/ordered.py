"""CumSum and ScatterND."""

from foxfire.backends.cpu.codegen import ordered
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.lowering.emitter import CHUNK_ELEMENTS, chunk_count
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.compiler.ir.terms import load
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import FLOATS, Standalone, require
from foxfire.graph.symbolic import product
from foxfire.operators.kit.parameters import axes_of

_BLOCK_COLUMNS = 256


@lowers("CumSum", "floats, int32 and int64; a constant axis")
def cumulative_sum(site: CpuSite) -> Standalone:
    site.require_types((*FLOATS, "int32", "int64"))
    site.read_instead(1)

    def emit() -> list[View]:
        (axis,), order = axes_of(site.node, site.shapes), site.view().order()
        x, out = site.emitter.dense(site.view(), order), View.fresh(site.dtype(), site.out_shape, order)
        dims, place = x.permute(order).shape, order.index(axis)
        rows, columns = product(dims[:place]), product(dims[place + 1 :])
        tiling = Tiling(rows, columns, 1 + CHUNK_ELEMENTS // (1 + dims[place] * columns), _BLOCK_COLUMNS)
        site.emitter.step(
            ordered.running_totals,
            out,
            chunk_count(tiling),
            0,
            source=x.address,
            out=out.address,
            dtype=x.dtype,
            length=dims[place],
            exclusive=bool(site.attribute("exclusive", 0)),
            reverse=bool(site.attribute("reverse", 0)),
            tiling=tiling,
        )
        return [out]

    return Standalone(emit)


@lowers("ScatterND", "no reduction; max or min of numbers; add or mul of integers")
def scatter_nd(site: CpuSite) -> Standalone:
    reduction, depth = site.attribute("reduction", "none"), site.shape(1)[-1]
    assert isinstance(depth, int)
    # A long chain of floats would drift.
    exact = ["max", "min", *["add", "mul"] * (site.dtype() not in FLOATS)] * (site.dtype() != "bool")
    require(reduction == "none" or reduction in exact, "a reduction that does not round")
    site.require_types(("int64",), 1)

    def emit() -> list[View]:
        emitter, x = site.emitter, site.view()
        indices, updates = (emitter.dense(view, range(view.rank)) for view in map(site.view, (1, 2)))
        out = emitter.compute(load(x), x.shape, range(x.rank))
        emitter.step(
            ordered.scatter,
            out,
            1,
            0,
            out=out.address,
            axes=tuple(zip(out.strides[:depth], out.shape[:depth], strict=True)),
            indices=indices.address,
            updates=updates.address,
            count=product(indices.shape[:-1]),
            size=product(out.shape[depth:]),
            dtype=out.dtype,
            combine=None if reduction == "none" else reduction,
        )
        return [out]

    return Standalone(emit)
