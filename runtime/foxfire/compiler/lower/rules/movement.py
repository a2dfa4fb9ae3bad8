"""Operators that rearrange a tensor. Most only change its view."""

from collections.abc import Callable, Sequence

from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.terms import Term, constant, load
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.emitter import Emitter
from foxfire.compiler.lower.site import LoweringSite, Standalone, require
from foxfire.compiler.lower.table import lowers
from foxfire.graph.symbolic import Dim, maximum, product
from foxfire.operators.kit.parameters import axes_of, slice_steps, split_sizes


def _viewing(site: LoweringSite, change: Callable[[View], View]) -> Standalone:
    site.reads = site.reads[:1]
    return Standalone(lambda: [change(site.view())])


@lowers("Identity")
def identity(site: LoweringSite) -> Standalone:
    return _viewing(site, lambda view: view)


@lowers("Dropout", "inference")
def dropout(site: LoweringSite) -> Standalone:
    is_training = (
        site.shapes[site.input(2)].contents != (0,) if site.has(2) else not site.attribute("is_test", site.opset > 6)
    )
    require(
        not is_training and not any(each.uses() or each.is_graph_output() for each in site.node.outputs[1:]),
        "inference mode",
    )
    return identity(site)


@lowers("Reshape Flatten")
def reshape(site: LoweringSite) -> Standalone:
    return _viewing(site, lambda view: site.emitter.reshape(view, site.out_shape))


@lowers("Squeeze")
def squeeze(site: LoweringSite) -> Standalone:
    axes = axes_of(site.node, site.shapes)
    return _viewing(site, lambda view: view.permute([axis for axis in range(view.rank) if axis not in axes]))


@lowers("Unsqueeze")
def unsqueeze(site: LoweringSite) -> Standalone:
    axes, own = axes_of(site.node, site.shapes), iter(range(1, len(site.out_shape) + 1))
    picks = [0 if axis in axes else next(own) for axis in range(len(site.out_shape))]
    return _viewing(site, lambda view: view.pad_rank(before=1).permute(picks))


@lowers("Transpose")
def transpose(site: LoweringSite) -> Standalone:
    return _viewing(site, lambda view: view.permute(axes_of(site.node, site.shapes)))


@lowers("Expand")
def expand(site: LoweringSite) -> Standalone:
    return _viewing(site, lambda view: view.broadcast_to(site.out_shape))


@lowers("Slice")
def slice_of(site: LoweringSite) -> Standalone:
    def change(view: View) -> View:
        for axis, (start, step) in enumerate(slice_steps(site.node, site.shapes)):
            view = view.slice(axis, start, site.out_shape[axis], step)
        return view

    require(all(abs(step) < 1 << 31 for _, step in slice_steps(site.node, site.shapes)), "steps below 2^31")
    return _viewing(site, change)


def _parts(whole: View, axis: int, sizes: Sequence[Dim]) -> list[View]:
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(whole.slice(axis, start, size))
        start += size
    return parts


@lowers("Split")
def split(site: LoweringSite) -> Standalone:
    site.reads = site.reads[:1]
    return Standalone(
        lambda: _parts(site.view(), axes_of(site.node, site.shapes)[0], split_sizes(site.node, site.shapes))
    )


@lowers("Concat")
def concat(site: LoweringSite) -> Standalone:
    def emit() -> list[View]:
        (axis,), views = axes_of(site.node, site.shapes), [site.view(index) for index in range(len(site.node.inputs))]
        largest = max(views, key=lambda view: (not view.is_broadcast, typical(product(view.shape))))
        is_output = site.node.outputs[0].is_graph_output()
        order = None if is_output or largest.is_broadcast else _keeping_place(largest, axis)
        whole = site.values.views.get(site.node.outputs[0]) or View.fresh(site.out_dtype, site.out_shape, order)
        for view, part in zip(views, _parts(whole, axis, [view.shape[axis] for view in views]), strict=True):
            if view != part:  # Its step may have written it in place.
                site.emitter.store(load(View(view.buffer, view.dtype, part.shape, view.strides, view.offset)), part)
        return [whole]

    return Standalone(emit)


def _keeping_place(view: View, axis: int) -> list[int] | None:
    """A layout says nothing of an axis of size 1."""
    return None if view.shape[axis] == 1 else view.order()


@lowers("Tile")
def tile(site: LoweringSite) -> Standalone:
    def change(view: View) -> View:
        repeats = site.shapes[site.input(1)].contents or ()
        for axis in reversed(range(view.rank)):
            view = view.split(axis, 1, view.shape[axis])
        spread = [dim for pair in zip(repeats, site.shape(), strict=True) for dim in pair]
        return site.emitter.reshape(view.broadcast_to(spread), site.out_shape)

    return _viewing(site, change)


@lowers("DepthToSpace")
def depth_to_space(site: LoweringSite) -> Standalone:
    def change(view: View) -> View:
        out = View.fresh(view.dtype, site.out_shape, view.order())
        if mode == "DCR":
            view = view.split(1, block * block, channels).split(1, block, block).permute((0, 3, 4, 1, 5, 2))
        else:
            view = view.split(1, channels, block * block).split(2, block, block).permute((0, 1, 4, 2, 5, 3))
        site.emitter.store(load(view), out.split(3, width, block).split(2, height, block))
        return out

    block, mode, channels = site.attribute("blocksize"), site.attribute("mode", "DCR"), site.out_shape[1]
    height, width = site.shape()[2:]
    require(mode in ("DCR", "CRD"), "a known mode")
    return _viewing(site, change)


def padded(emitter: Emitter, x: Term, out: View, amounts: Sequence[tuple[Dim, Dim]], value: Term | None = None) -> View:
    """Writes `x` into the middle of `out`, and `value` or zero around it."""
    rest = out
    for axis, (before, after) in enumerate(amounts):
        size = out.shape[axis] - before - after
        for start, count in ((0, before), (before + size, after)):
            if count != 0:
                emitter.store(value or constant(0, out.dtype), rest.slice(axis, start, count))
        rest = rest.slice(axis, before, size)
    emitter.store(x, rest)
    return out


def cropped(view: View, amounts: Sequence[tuple[Dim, Dim]]) -> tuple[View, list[tuple[Dim, Dim]]]:
    """Takes off what negative amounts ask for, and gives the amounts left to add."""
    for axis, (before, after) in enumerate(amounts):
        start = maximum(-before, 0)
        view = view.slice(axis, start, view.shape[axis] - start - maximum(-after, 0))
    return view, [(maximum(before, 0), maximum(after, 0)) for before, after in amounts]
