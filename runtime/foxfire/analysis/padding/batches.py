"""A model's shapes when all its inputs are one batch of texts, and the input that masks them."""

from dataclasses import dataclass

import onnx_ir as ir

from foxfire.analysis.padding.conditions import Layout
from foxfire.analysis.shapes import analyze
from foxfire.analysis.sources import element_sources
from foxfire.graph.function import Function
from foxfire.graph.symbolic import Dim, exact_div, symbol
from foxfire.operators.attention.batched import FIRST_MASK
from foxfire.operators.kit.facts import Shape, Shapes
from foxfire.operators.record import PRIVATE

LEADING = Layout(0, 1)
MERGED = Layout(0, 0)
BY_HEAD = Layout(0, 2)


@dataclass(frozen=True)
class TextBatch:
    """`shapes` hold in the runs in which each required input is [rows, length, ...], and all their guards hold."""

    function: Function
    rows: Dim
    length: Dim
    shapes: Shapes

    @staticmethod
    def fits(function: Function) -> bool:
        """Whether the inputs can be that, and one of them could be a mask."""
        declared = [list(spec.shape or ()) for spec in function.inputs if spec.required]
        if min(map(len, declared), default=0) != 2:
            return False
        rows, lengths = _fixed(function, 0), _fixed(function, 1)
        if lengths and {shape[1] for shape in declared} != lengths:  # As beside a cache, or an image.
            return False
        return len(rows) < 2 and len(lengths) < 2 and 0 not in rows and lengths.isdisjoint((0, 1))

    @classmethod
    def of(cls, function: Function) -> "TextBatch":
        """Of a Function that `fits`."""
        rows, length = (min(_fixed(function, axis), default=0) or symbol(f"texts[{axis}]#0") for axis in range(2))
        return cls(function, rows, length, analyze(function, rows, length))

    @property
    def texts(self) -> list[ir.Value]:
        """The required inputs."""
        inputs = zip(self.function.graph.inputs, self.function.inputs, strict=True)
        return [value for value, spec in inputs if spec.required]

    def shape(self, value: ir.Value | None) -> Shape:
        return () if value is None else self.shapes[value].shape or ()

    def has(self, value: ir.Value | None, layout: Layout) -> bool:
        """Whether it has every position of every row on these axes, and its other dimensions are fixed."""
        dims = dict(enumerate(self.shape(value)))
        wanted = {layout.rows: self.rows}
        wanted[layout.positions] = self.rows * self.length if layout.is_merged else self.length
        return all(dims.pop(axis, None) == dim for axis, dim in wanted.items()) and all(
            isinstance(dim, int) and dim > 0 for dim in dims.values()
        )

    def leading_layout(self, value: ir.Value | None) -> Layout | None:
        return next((layout for layout in (LEADING, MERGED) if self.has(value, layout)), None)

    def factors(self, dim: Dim) -> tuple[int, tuple[int, ...]] | None:
        """`dim` as a number, and the axes of the inputs whose sizes multiply it."""
        sizes = {(): 1, (0,): self.rows, (1,): self.length, (0, 1): self.rows * self.length}
        for axes, size in sizes.items():
            if isinstance(number := exact_div(dim, size), int):
                return number, axes
        return None

    def mask(self) -> ir.Value | None:
        """The input from which the attentions' masks are made. A wrong guess would only fail the conditions."""
        sources = element_sources(
            [mask for node in self.function.graph if is_attention(node) for mask in masks_of(node)]
        )
        return next((value for value in self.texts if value in sources and len(self.shape(value)) == 2), None)


def _fixed(function: Function, axis: int) -> set[int]:
    dims = (spec.shape[axis] for spec in function.inputs if spec.required and spec.shape)
    return {dim for dim in dims if isinstance(dim, int) and dim >= 0}


def is_attention(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (PRIVATE, "BatchedAttention")


def masks_of(attention: ir.Node) -> list[ir.Value]:
    return [value for value in attention.inputs[FIRST_MASK:] if value is not None]
