"""A fused node as its rule sees it, and the pieces that several rules build."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError
from foxfire.graph.building import Builder
from foxfire.graph.symbolic import Dim
from foxfire.operators.calling import prepare
from foxfire.operators.record import MICROSOFT
from foxfire.passes.driver import Replacement, Rewriter, Rule, is_used, with_inputs

RULES: list[Rule] = []
# These go first, so that the others meet only float32.
WIDENINGS: list[Rule] = []
# Those of the rules that are first tried with shapes that are not wary.
TRUSTING: list[Rule] = []
op = Builder(23)
Build = Callable[["Fused"], Replacement]


class KeptError(Exception):
    """The basic operators would not be certain to give the same answer."""


def require(condition: object) -> None:
    if not condition:
        raise KeptError


def fixed(dim: Dim) -> int:
    if not isinstance(dim, int) or dim < 1:
        raise KeptError
    return dim


class Fused:
    def __init__(self, node: ir.Node, rewriter: Rewriter) -> None:
        self.node, self.shapes = node, rewriter.shapes

    def inputs(self, count: int) -> list[Any]:
        """None for each that is left out."""
        require(not any(self.node.inputs[count:]))
        return [*self.node.inputs, *[None] * count][:count]

    def shape(self, value: ir.Value) -> tuple[Dim, ...]:
        return self.shapes[value].shape or ()

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def attributes_but(self, *names: str) -> dict[str, Any]:
        return {name: each for name, each in self.node.attributes.items() if name not in names}

    def needs(self, *outputs: int) -> bool:
        return any(is_used(value) for index, value in enumerate(self.node.outputs) if index in outputs)


def _in_float32(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """A float16 node between casts, which is how its kernel computes it."""

    def is_half(value: ir.Value | None) -> bool:
        return value is not None and rewriter.shapes[value].dtype == ir.DataType.FLOAT16

    if not is_half(node.inputs[0]):
        return None
    wide = with_inputs(node, [op.Cast(each, to=ir.DataType.FLOAT) if is_half(each) else each for each in node.inputs])
    results = zip(node.outputs, wide.outputs, strict=True)
    return [op.Cast(new, to=ir.DataType.FLOAT16) if is_half(old) else new for old, new in results]


def decomposition(
    op_types: str,
    domain: str = MICROSOFT,
    *,
    needs_rule: bool = True,
    takes_float16: bool = False,
    trusts_shapes: bool = False,
) -> Callable[[Build], Build]:
    """Without `needs_rule`, the node's shapes may be unknown, and with `trusts_shapes` they may rest on assumptions.

    What replaces it must then check them.
    """
    if takes_float16:
        WIDENINGS.append(Rule(_in_float32, tuple(op_types.split()), domain))

    def register(build: Build) -> Build:
        def apply(node: ir.Node, rewriter: Rewriter) -> Replacement:
            shapes = rewriter.shapes
            dtypes = {shapes[value].dtype for value in (*node.inputs, *node.outputs) if value is not None}
            if needs_rule and not shapes.has_rule(node):
                return None
            if any(t is None or (t.is_floating_point() and t != t.FLOAT) for t in dtypes):
                return None
            if any(isinstance(guard.dim, int) and not guard.holds(guard.dim) for guard in shapes.guards(node)):
                return None
            try:
                prepare(node, rewriter.opset(node), {})  # A node that its kernel refuses must go on being refused.
                return build(Fused(node, rewriter))
            except (KeptError, FoxfireError):
                return None

        RULES.append(Rule(apply, tuple(op_types.split()), domain))
        if trusts_shapes:
            TRUSTING.append(RULES[-1])
        return build

    return register


def real(number: float) -> Array:
    return np.array(number, np.float32)


def plus(x: ir.Value, addend: ir.Value | None) -> ir.Value:
    return x if addend is None else op.Add(x, addend)


def times(x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else op.Mul(x, real(factor))


def permuted(x: ir.Value, order: Sequence[int]) -> ir.Value:
    return x if list(order) == sorted(order) else op.Transpose(x, perm=list(order))


def length_of(x: ir.Value, axis: int) -> ir.Value:
    return op.Gather(op.Shape(x), axis)


def positions(length: ir.Value) -> ir.Value:
    return op.Range(0, length, 1)


def rows_at(fused: Fused, table: ir.Value, indices: ir.Value) -> ir.Value:
    """Gather, for operators to which a negative index is an error rather than a count from the end."""
    indices = op.Cast(indices, to=ir.DataType.INT64)
    beyond = op.Sub(indices, fixed(fused.shape(table)[0]))
    return op.Gather(table, op.Where(op.Less(indices, 0), beyond, indices))
