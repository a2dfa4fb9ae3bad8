"""Concat and Split."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Expr, ceil_div, lower_bound, product
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import index_on, ints, mismatch, normalize_axis
from foxfire.operators.kit.axes import AxesSite, Flow, other_axes
from foxfire.operators.kit.gradients import GradientSite, attribute, dimension, op
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, assume_if_possible, is_small, replaced, static
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait


def concat(*inputs: Array, axis: int = 1) -> Array:
    check_tensor_size([sum(x.size for x in inputs)], inputs[0].itemsize)
    axis = normalize_axis(axis, inputs[0].ndim)
    other_dims = {x.shape[:axis] + x.shape[axis + 1 :] for x in inputs}
    if len(other_dims) > 1 and len({x.ndim for x in inputs}) == 1:
        # An input that is empty along the axis adds nothing, whatever its other dimensions are.
        return np.concatenate([x for x in inputs if x.shape[axis]] or inputs[:1], axis)
    return np.concatenate(inputs, axis)


def _concat_axes(site: AxesSite) -> Flow:
    return site.shared(site.all_but(site.axes), len(site.ranks))


def concat_shape(site: ShapeSite) -> None:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    axis = site.axis(len(shapes[0]), 1)
    rest = shapes[0][:axis] + shapes[0][axis + 1 :]
    all_have_elements = all(lower_bound(product(shape)) > 0 for shape in shapes)  # An empty input need not fit.
    for shape in shapes[1:]:
        if len(shape) != len(shapes[0]):
            site.refuse(f"the inputs' ranks differ: {len(shapes[0])} and {len(shape)}")
        own, what = shape[:axis] + shape[axis + 1 :], "the inputs' other dimensions"
        if all_have_elements:
            rest = site.equal_shapes(rest, own, what)
            continue
        for a, b in zip(rest, own, strict=True):
            assume_if_possible(site, a - b, what + " differ: {} and {}", a, b)
        rest = tuple(a if a == b else site.note_equal(a, b) for a, b in zip(rest, own, strict=True))
    joined = (*rest[:axis], sum(shape[axis] for shape in shapes), *rest[axis:])
    if site.guards or site.is_dynamic(*range(len(shapes))) or not is_small(joined):
        return site.output(joined)
    site.output(joined, np.concatenate([site.array(index) for index in range(len(shapes))], axis))


def _concat_gradient(site: GradientSite) -> list[ir.Value]:
    axis = attribute(site.node, "axis", 1)
    sizes = op.Concat(*(dimension(x, axis) for x in site.inputs), axis=0)
    return list(op.node("Split", site.dy, sizes, axis=axis, outputs=len(site.inputs)).outputs)


operator(
    "Concat",
    kernels={1: concat},
    traits=Trait.MOVEMENT | Trait.INFALLIBLE | Trait.QUANTIZABLE,
    shape=concat_shape,
    batch_axes=_concat_axes,
    gradient=_concat_gradient,
)


def split_by(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    if min(sizes, default=0) < 0 or sum(sizes) != x.shape[axis]:
        raise mismatch(f"cannot split a dimension of size {x.shape[axis]} into {list(sizes)}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[index_on(axis, slice(start, end))] for start, end in edges]


def split(
    x: Array,
    sizes: Array | Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    if sizes is None or not np.size(sizes):
        chunk = -(-x.shape[axis] // output_count)
        sizes = [chunk] * (output_count - 1) + [x.shape[axis] - chunk * (output_count - 1)]
    if np.size(sizes) != output_count or num_outputs not in (None, output_count):
        raise mismatch(f"cannot give {num_outputs or np.size(sizes)} parts to {output_count} outputs")
    return tuple(split_by(x, ints(sizes), axis))


def split_evenly(
    x: Array, sizes: Array | Sequence[int] | None = None, *, axis: int = 0, output_count: int
) -> tuple[Array, ...]:
    """Before opset 18 the last part may not be smaller than the others."""
    if sizes is None or not np.size(sizes):
        sizes = [x.shape[normalize_axis(axis, x.ndim)] // output_count] * output_count
    return split(x, sizes, axis=axis, output_count=output_count)


def _early_split(
    x: Array, sizes: Array | None = None, *, split: Sequence[int] | None = None, axis: int = 0, output_count: int
) -> tuple[Array, ...]:
    return split_evenly(x, split if sizes is None else sizes, axis=axis, output_count=output_count)


def _split_shape(site: ShapeSite) -> None:
    shape, count = site.shape(0), len(site.node.outputs)
    axis = site.axis(len(shape), 0)
    if site.is_dynamic(1):
        for _ in range(count):
            site.output(replaced(shape, axis, None))
        return
    sizes, total = site.listed("split", 1), shape[axis]
    if not sizes and "num_outputs" in site.node.attributes:
        site.equal(site.attribute("num_outputs"), count, "num_outputs and the number of outputs")
        chunk = ceil_div(total, count)
        sizes = (chunk,) * (count - 1) + (total - chunk * (count - 1),)
        site.assume_nonnegative(sizes[-1], f"cannot split {{}} into {count} parts", total)
        if isinstance(sizes[-1], int) and sizes[-1] < 0:
            raise UnknownError
    elif not sizes:
        sizes = (site.divide(total, count, "the axis to split"),) * count
    else:
        site.equal(sum(map(site.size, sizes)), total, "the sum of the parts and the axis")
    if len(sizes) != count:
        site.refuse(f"there are {len(sizes)} parts for {count} outputs")
    site.parameters["sizes"] = sizes
    array = None if site.guards or any(isinstance(size, Expr) for size in sizes) else site.array(0)
    parts = None if array is None else np.split(array, np.cumsum(static(sizes))[:-1], axis)
    for index, size in enumerate(sizes):
        site.output(replaced(shape, axis, size), None if parts is None else parts[index])


def _split_gradient(site: GradientSite) -> list[ir.Value]:
    return [op.Concat(*site.gradients, axis=attribute(site.node, "axis", 0))]


operator(
    "Split",
    kernels={1: _early_split, 13: split_evenly, 18: split},
    inputs=(Role.DATA, Role.SETTING),
    traits=Trait.MOVEMENT | Trait.INFALLIBLE,
    shape=_split_shape,
    batch_axes=other_axes,
    gradient=_split_gradient,
)
