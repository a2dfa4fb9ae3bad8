"""A node's parameters as its rule worked them out: the same for every opset, with defaults filled in.

Each function may be called only for a node for which `shapes.has_rule` is true.
"""

from typing import NamedTuple

import onnx_ir as ir

from foxfire.graph.symbolic import Dim
from foxfire.operators.kit.facts import Shape, Shapes


class Window(NamedTuple):
    """An entry for each spatial axis, with `auto_pad` resolved.

    `ends` leaves out what `ceil_mode` adds. ConvTranspose's pads are cut from its output, and `ends` may be negative.
    """

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    begins: Shape
    ends: Shape


def window(node: ir.Node, shapes: Shapes) -> Window:
    """Of a convolution or pool of any kind, global pools included."""
    return shapes.parameters[node]["window"]


def axes_of(node: ir.Node, shapes: Shapes) -> tuple[int, ...]:
    """The axes, never negative, that a node works along.

    They are sorted for reductions, ArgMax, normalisations, Softmax (several before opset 13), Squeeze and Unsqueeze
    (axes of the output). Transpose gives its permutation. Concat, Split, Flatten, Gather, GatherElements,
    ScatterElements, TopK, CumSum and OneHot give their one axis. QuantizeLinear and DequantizeLinear give the axis of
    their scale, or none. Resize gives those that it resamples.
    """
    return shapes.parameters[node]["axes"]


def operand_shapes(node: ir.Node, shapes: Shapes) -> tuple[Shape, ...]:
    """The inputs' shapes of a broadcasting elementwise node, padded with ones to the rank of its output."""
    return shapes.parameters[node]["operands"]


def slice_steps(node: ir.Node, shapes: Shapes) -> tuple[tuple[Dim, int], ...]:
    """Slice's (start, step) for every axis of its input. A start is in range unless the output is empty.

    Range gives its one pair.
    """
    return shapes.parameters[node]["steps"]


def pad_amounts(node: ir.Node, shapes: Shapes) -> tuple[tuple[Dim, Dim], ...]:
    """Pad's (before, after) for every axis of its input. A negative amount crops."""
    return shapes.parameters[node]["pads"]


def split_sizes(node: ir.Node, shapes: Shapes) -> Shape:
    return shapes.parameters[node]["sizes"]
