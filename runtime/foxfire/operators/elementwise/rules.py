"""What elementwise operators share: all of their record but the kernel, the gradient and their work on sizes."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim
from foxfire.operators.kit.arrays import check_broadcast, in_float32
from foxfire.operators.kit.axes import AxesSite, Flow, aligned, every_axis
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.gradients import Derivative, GradientSite
from foxfire.operators.kit.parameters import operand_shapes
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, is_small, static
from foxfire.operators.record import Kernel, operator
from foxfire.operators.traits import Trait

# Exporters compute shapes with ordinary operators. Given the site and an element of each input, this gives the
# result's element, or raises UnknownError.
OnSizes: TypeAlias = Callable[..., Dim]
# The gradient of x, given x, y and the gradient of y.
UnaryDerivative: TypeAlias = Callable[[ir.Value, ir.Value, ir.Value], ir.Value | None]


def unary_operator(
    op_type: str,
    *,
    kernels: Mapping[int, Kernel],
    traits: Trait = Trait.NONE,
    on_sizes: OnSizes | None = None,
    gradient: UnaryDerivative | None = None,
) -> None:
    operator(
        op_type,
        kernels=kernels,
        traits=Trait.ELEMENTWISE | traits,
        shape=functools.partial(_unary_shape, on_sizes),
        batch_axes=every_axis,
        gradient=None if gradient is None else lambda site: [gradient(site.x, site.y, site.dy)],
    )


def broadcasting_operator(
    op_type: str,
    *,
    kernels: Mapping[int, Kernel],
    traits: Trait = Trait.NONE,
    on_sizes: OnSizes | None = None,
    gradient: Derivative | None = None,
) -> None:
    operator(
        op_type,
        kernels=kernels,
        traits=Trait.ELEMENTWISE | traits,
        shape=functools.partial(_broadcasting_shape, on_sizes),
        batch_axes=broadcasting_axes,
        gradient=gradient,
    )


def unary_kernel(function: np.ufunc) -> Callable[[Array], Array]:
    return in_float32(lambda x: function(x))


def binary_kernel(function: np.ufunc, itemsize: int | None = None) -> Callable[[Array, Array], Array]:
    def apply(a: Array, b: Array) -> Array:
        check_broadcast(a, b, itemsize=itemsize)
        return function(a, b)

    return apply


def _unary_shape(on_sizes: OnSizes | None, site: ShapeSite) -> None:
    shape = site.shape(0)
    site.parameters["operands"] = (shape,)
    site.output(shape, _contents(site, on_sizes, (shape,), shape))


def _broadcasting_shape(on_sizes: OnSizes | None, site: ShapeSite) -> None:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    if site.opset < 7 and site.attribute("broadcast") and "axis" in site.node.attributes and shapes[1]:
        (axis,) = site.axes([site.attribute("axis")], len(shapes[0]))
        shapes[1] += (1,) * (len(shapes[0]) - axis - len(shapes[1]))
    shape = functools.reduce(site.broadcast, shapes)
    operands = site.parameters["operands"] = of_equal_rank(shapes)
    site.output(shape, _contents(site, on_sizes, operands, shape))


def of_equal_rank(shapes: list[Shape]) -> tuple[Shape, ...]:
    rank = max(map(len, shapes))
    return tuple((1,) * (rank - len(shape)) + shape for shape in shapes)


def _contents(site: ShapeSite, on_sizes: OnSizes | None, operands: tuple[Shape, ...], shape: Shape) -> Shape | None:
    """The contents of the result, if those of every operand are known."""
    if on_sizes is None or site.is_dynamic(*range(len(operands))) or not is_small(shape):
        return None
    columns = [site.contents(index) for index in range(len(operands))]
    if any(each != shape for each in operands):
        arrays = (
            np.array(column, object).reshape(static(each)) for column, each in zip(columns, operands, strict=True)
        )
        columns = [tuple(np.broadcast_to(array, static(shape)).ravel().tolist()) for array in arrays]
    known = len(site.guards)
    try:
        return tuple(on_sizes(site, *elements) for elements in zip(*columns, strict=True))
    except (UnknownError, ZeroDivisionError):
        del site.guards[known:]
        return None


def broadcasting_axes(site: AxesSite) -> Flow:
    operands = zip(site.dims, operand_shapes(site.node, site.shapes), strict=True)
    if any(padded[site.rank - len(dims) :] != dims for dims, padded in operands):  # Old opsets align on an axis.
        return site.shared(range(site.flag("axis", 1)))
    return Flow([aligned(range(site.rank), rank) for rank in site.ranks], [range(site.rank)])


def each_input(site: GradientSite, *gradients: ir.Value) -> list[ir.Value]:
    return [site.unbroadcast(gradient, x) for gradient, x in zip(gradients, site.inputs, strict=True)]
