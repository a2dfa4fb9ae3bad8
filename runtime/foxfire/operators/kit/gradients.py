"""What the derivative of an operator is written with."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.building import Builder
from foxfire.graph.symbolic import Dim
from foxfire.operators.kit.facts import Shapes

op = Builder(19)


class GradientSite:
    """A node, and the gradient of each of its outputs. `x`, `y` and `dy` are the first input, output and gradient."""

    def __init__(self, node: ir.Node, opset: int, shapes: Shapes, gradients: Sequence[ir.Value]) -> None:
        self.node = node
        self.opset = opset
        self.gradients = gradients
        self.inputs: Sequence[Any] = node.inputs
        self.x = cast(ir.Value, self.inputs[0])
        self.y = node.outputs[0]
        self.dy = gradients[0]
        self._shapes = shapes
        if attribute(node, "broadcast") and attribute(node, "axis") is not None:
            raise FoxfireError(
                Status.UNSUPPORTED_VERSION, f"{node.op_type} with an axis, before opset 7, has no gradient"
            )

    def rank(self, value: ir.Value) -> int:
        if (shape := self._shapes[value].shape) is None:
            message = f"the gradient of {self.node.op_type} needs the rank of {value.name!r}, which is not known"
            raise FoxfireError(Status.UNSUPPORTED_SHAPE, message)
        return len(shape)

    def again(self, x: ir.Value, **changes: Any) -> ir.Node:
        """The same operator, on another first input."""
        attributes = {**self.node.attributes, **changes}
        builder = Builder(self.opset, self.node.domain)
        return builder.node(self.node.op_type, x, *self.inputs[1:], outputs=len(self.node.outputs), **attributes)

    def unbroadcast(self, gradient: ir.Value, x: ir.Value, own_axes: int = 0) -> ir.Value:
        """Sum a gradient of y's shape over the axes along which `x` was repeated. The last `own_axes` are x's own."""
        small, large = self._shapes[x].shape, self._shapes[self.y].shape
        if small is not None and large is not None:
            padded: tuple[Dim, ...] = (1,) * (len(large) - len(small)) + small
            differing = [axis for axis in range(len(large) - own_axes) if padded[axis] != large[axis]]
            if all(isinstance(padded[axis], int) for axis in differing):
                axes = [axis for axis in differing if padded[axis] == 1]
                return shaped_like(op.ReduceSum(gradient, axes) if axes else gradient, x)
        return sum_to_shape(gradient, x)


def sum_to_shape(gradient: ir.Value, x: ir.Value) -> ir.Value:
    """As `unbroadcast`, for when only the run can tell which of x's dimensions are 1."""
    added = op.Sub(op.Shape(op.Shape(gradient)), op.Shape(op.Shape(x)))
    dims = op.Concat(op.Expand([1], added), op.Shape(x), axis=0)
    axes = op.Reshape(op.NonZero(op.Equal(dims, 1)), [-1])
    return shaped_like(op.ReduceSum(gradient, axes, noop_with_empty_axes=1), x)


def shaped_like(value: ir.Value, like: ir.Value) -> ir.Value:
    return op.Reshape(value, op.Shape(like), allowzero=1)


def dimension(value: ir.Value, axis: int) -> ir.Value:
    """One dimension, as a tensor of shape [1]."""
    return op.Gather(op.Shape(value), [axis])


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


# Gives the gradients of a node's first inputs. None, or no entry, stands for zero.
Derivative: TypeAlias = Callable[[GradientSite], Sequence[ir.Value | None]]
# Gives a node's first output in terms of other operators, whose derivatives then do the work.
Definition: TypeAlias = Callable[[ir.Node, int], ir.Value]


def reshape_gradient(site: GradientSite) -> list[ir.Value]:
    return [shaped_like(site.dy, site.x)]


def add_at(like: ir.Value, positions: ir.Value, amounts: ir.Value) -> ir.Value:
    """Zeros in the shape of `like`, with each of `amounts` added at its flat position."""
    zeros = op.Expand(op.CastLike(0.0, amounts), op.Unsqueeze(op.Size(like), [0]))
    flat = op.ScatterElements(zeros, op.Reshape(positions, [-1]), op.Reshape(amounts, [-1]), reduction="add")
    return shaped_like(flat, like)


def selection_gradient(site: GradientSite) -> list[ir.Value]:
    """The same operator, applied to the positions of x's elements, tells where each element of y came from."""
    positions = shaped_like(op.Range(0, op.Size(site.x), 1), site.x)
    return [add_at(site.x, site.again(positions).outputs[0], site.dy)]
