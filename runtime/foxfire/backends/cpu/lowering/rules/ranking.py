"""Operators that choose the best elements or boxes."""

from foxfire.backends.cpu.codegen import ranking
from foxfire.backends.cpu.codegen.ranking import BOX_WORDS, KEY_BYTES, Limits
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.lowering.emitter import CHUNK_ELEMENTS, chunk_count
from foxfire.backends.cpu.lowering.products import matrix_rows
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.compiler.ir.constants import filled
from foxfire.compiler.ir.terms import load
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.emitter import with_innermost
from foxfire.compiler.lower.rules.lookups import look_up
from foxfire.compiler.lower.site import SINGLE, Counted, Standalone, require
from foxfire.graph.function import small_constant
from foxfire.graph.symbolic import maximum, minimum, product
from foxfire.operators.kit.parameters import axes_of


@lowers("TopK", "numbers of up to 32 bits; k follows from shapes")
def top_k(site: CpuSite) -> Standalone:
    site.require_types((*SINGLE, "int8", "uint8", "int16", "uint16", "int32"))
    site.read_instead(1)

    def emit() -> list[View]:
        (axis,), emitter, shape = axes_of(site.node, site.shapes), site.emitter, site.out_shape
        order, x = with_innermost(range(len(shape)), axis), emitter.along(site.view(), axis, site.dtype())
        indices, size = View.fresh("int64", shape, order), x.shape[axis]
        tiling = Tiling(
            product(shape[each] for each in order[:-1]), size, 1 + CHUNK_ELEMENTS // (1 + size), maximum(size, 1)
        )
        emitter.step(
            ranking.top_k,
            indices,
            chunk_count(tiling),
            shape[axis] * KEY_BYTES,
            rows=matrix_rows(x.permute(order), 0),
            dtype=x.dtype,
            largest=bool(site.attribute("largest", 1)),
            count=shape[axis],
            tiling=tiling,
            out=indices.address,
        )
        return [emitter.compute(look_up(x, {axis: load(indices)}), shape, range(len(shape))), indices]

    return Standalone(emit)


@lowers("NonMaxSuppression", "a constant iou_threshold", is_counted=True)
def non_max_suppression(site: CpuSite) -> Counted:
    site.require_types(("float32",), 0, 1, 3, 4)
    site.require_types(("int64",), 2)
    shapes = [site.shapes[site.input(index)].shape for index in range(5) if site.has(index)]
    require(None not in shapes and len(site.shape(0)) == len(site.shape(1)) == 3, "boxes and scores of rank 3")
    require(all(product(shape or ()) == 1 for shape in shapes[2:]), "one number for each limit")
    overlap = small_constant(site.input(3)) if site.has(3) else 0
    require(overlap is not None and 0 <= overlap <= 1, "a constant iou_threshold from 0 to 1")
    require(site.attribute("center_point_box", 0) in (0, 1), "a known form of box")

    def emit() -> tuple[View, View]:
        emitter, (images, classes, size) = site.emitter, site.shape(1)
        boxes, scores = (emitter.dense(view, range(3)) for view in map(site.view, (0, 1)))
        known = site.shapes[site.input(2)].contents if site.has(2) else (0,)
        room = images * classes * (minimum(size, maximum(known[0], 0)) if known else size)
        out, total = View.fresh("int64", (room, 3)), View.fresh("int64", (1,))
        most, overlap = (
            (site.view(index) if site.has(index) else filled(dtype, (), 0)).address
            for index, dtype in ((2, "int64"), (3, "float32"))
        )
        emitter.step(
            ranking.suppress,
            total,
            1,
            size * (KEY_BYTES + BOX_WORDS * WORD),
            boxes=boxes.address,
            scores=scores.address,
            dims=(images, classes, size),
            is_centred=bool(site.attribute("center_point_box", 0)),
            limits=Limits(most, overlap, site.view(4).address if site.has(4) else None),
            out=out.address,
            total=total.address,
        )
        emitter.also_writes(out)
        return out, total

    return Counted(emit)
