"""The kernel of a pool over sliding windows. A lane walks the window of one result."""

from collections.abc import Sequence

from foxfire.backends.cuda.codegen.blocks import Blocks, in_rows
from foxfire.backends.cuda.codegen.operations import filled, literal, operation
from foxfire.backends.cuda.codegen.writer import Writer
from foxfire.backends.cuda.machine.calls import Call, Integer
from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import product
from foxfire.operators.kit.parameters import Window

# A window of at most this many taps is unrolled, so that all its loads are under way at once.
_MAX_UNROLLED = 9


def pool(image: View, found: Window, combine: str, start: float, term: Term, out: View, order: Sequence[int]) -> Call:
    """Combines each window's elements in float32, and stores `term` of that. `order` is that of `out` in memory."""
    k = Writer("pool")
    # Channels that are side by side share their windows' bounds. Else the last two axes keep short rows together.
    inner = 1 if order[-1] == 1 else out.rank - 2
    blocks = Blocks(k, out.shape, in_rows(out.shape, order[:-inner], order[-inner:]))
    plane = blocks.address(image.permute([0, 1]).pad_rank(after=out.rank - 2))
    corners = []
    for axis, (stride, before, taps, dilation) in enumerate(
        zip(found.strides, found.begins, found.kernel, found.dilations, strict=True), 2
    ):
        # Unused, but a shape whose last tap would overflow an int32 is thus refused.
        k.argument(f"reach{axis}", Integer(out.shape[axis] * stride + taps * dilation))
        corners.append(k.let(f"{blocks.coordinate(axis)} * {stride} - {k.size(before)}"))
    loop = "tl.static_range" if typical(product(found.kernel)) <= _MAX_UNROLLED else "range"

    def window_from(axis: int, address: str, mask: str) -> str:
        """Each axis has its own total, which keeps the rounding error of a large window small."""
        if axis == out.rank:
            return k.let(f"tl.load({address}, mask={mask}, other={literal(start, image.dtype)}).to(tl.float32)")
        total, tap = k.let(filled(start, "float32", blocks.dims)), k.fresh("tap")
        with k.block(f"for {tap} in {loop}({found.kernel[axis - 2]}):"):
            place = k.let(f"{corners[axis - 2]} + {tap} * {found.dilations[axis - 2]}")
            inside = k.let(f"{mask} & ({place} >= 0) & ({place} < {k.size(image.shape[axis])})")
            value = window_from(axis + 1, f"{address} + {place} * {k.stride(image, axis)}", inside)
            k.line(f"{total} = {operation(combine, 'float32', total, value)}")
        return total

    blocks.store(term, out, window_from(2, k.let(plane), k.let(blocks.mask)))
    return blocks.call()
