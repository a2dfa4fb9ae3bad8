"""Gives every dimension of a graph as an expression in its inputs' dimensions.

Where `has_rule(node)` and the guards of the node and of those it depends on hold, the operator is legal for its
inputs' shapes, and its outputs are exactly as described. Values are not guarded: an index can still be out of range.
Any other node may refuse when it runs; if it does not, what is said of its outputs is true.
"""

from foxfire.graph.shapes.analysis import analyze
from foxfire.graph.shapes.facts import Guard, Info, Shapes
from foxfire.graph.shapes.parameters import (
    Window,
    axes_of,
    operand_shapes,
    pad_amounts,
    slice_steps,
    split_sizes,
    window,
)

__all__ = [
    "Guard",
    "Info",
    "Shapes",
    "Window",
    "analyze",
    "axes_of",
    "operand_shapes",
    "pad_amounts",
    "slice_steps",
    "split_sizes",
    "window",
]
