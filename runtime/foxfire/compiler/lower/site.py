"""The view of one node that a lowering works with, and the recipes that it returns.

A lowering looks only at types, shapes and attributes, and either raises `DeclinedError` or returns a recipe. The
recipe's function runs later, when fusion has been decided, and only it may ask for views and terms.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import onnx_ir as ir

from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import Shape, View
from foxfire.compiler.lower.emitter import Emitter
from foxfire.compiler.lower.values import Values
from foxfire.graph.symbolic import Dim
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.site import Site
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Role

FLOATS = ("float16", "float32", "float64")
SINGLE = ("float16", "float32")


class DeclinedError(Exception):
    """Why a node is emulated."""


class Finish(Protocol):
    def __call__(self, result: Term, order: Sequence[int] | None = None) -> tuple[Term, View]:
        """From the anchor's result, the formula of all that is fused after it, and the place for that."""


@dataclass(frozen=True)
class Fusible:
    """A formula. Those of the inputs `inlines` may become part of it. It reduces the last axis of `row`, if given."""

    build: Callable[[], Term]
    inlines: Container[int] = (0,)
    row: Shape | None = None


@dataclass(frozen=True)
class Anchor:
    """A kernel that applies a formula to its result before storing it.

    `is_plain_product` admits it to attention, which the backend must then have a lowering for.
    """

    emit: Callable[[Finish], None]
    is_plain_product: bool = False


@dataclass(frozen=True)
class Standalone:
    """Gives a view for each output."""

    emit: Callable[[], Sequence[View]]


@dataclass(frozen=True)
class Counted:
    """For a result whose first dimension depends on data: gives a dense view with room for it, and that dimension."""

    emit: Callable[[], tuple[View, View]]


# Emits a subgraph's steps among those of the graph around it: from views of its inputs, those of its outputs.
InlinedBody = Callable[[Sequence[View]], list[View]]
Recipe = Fusible | Anchor | Standalone | Counted


def require(condition: object, what: str) -> None:
    if not condition:
        raise DeclinedError(f"the native kernel needs {what}")


class LoweringSite(Site):
    """`reads` are the values whose data the node's step will use, each with its position among the inputs."""

    # Given by the driver. It declines unless every node of the subgraph is native.
    inline: Callable[[ir.Graph], InlinedBody]

    def __init__(self, node: ir.Node, opset: int, shapes: Shapes, values: Values, emitter: Emitter) -> None:
        super().__init__(node, operator_of(node).inputs)
        self.opset, self.shapes, self.values, self.emitter = opset, shapes, values, emitter
        self.reads: list[tuple[ir.Value, int | None]] = []
        self._pinned: dict[Dim, int] = {}

    def pin(self, dim: Dim) -> None:
        """From now on show a free dimension as the number that the node's guards demand of it, if they do."""
        for guard in self.shapes.guards(self.node):
            if guard.kind == "zero" and isinstance(number := dim - guard.dim, int) and not isinstance(dim, int):
                self._pinned[dim] = number

    def view_of(self, value: ir.Value) -> View:
        view = self.values.view(value)
        return replace(view, shape=self._with_pins(view.shape))

    def _with_pins(self, shape: Shape) -> Shape:
        return tuple(self._pinned.get(dim, dim) for dim in shape) if self._pinned else shape

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def input(self, index: int) -> ir.Value:
        value = self.node.inputs[index]
        assert value is not None
        return value

    def input_for(self, role: Role) -> ir.Value | None:
        """The first input with this role, if the node has one."""
        return next(map(self.input, self.given(role)), None)

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def dtype(self, index: int = 0) -> str:
        return self.values.dtype(self.input(index))

    def shape(self, index: int = 0) -> Shape:
        return self._with_pins(self.values.shape(self.input(index)))

    @property
    def out_dtype(self) -> str:
        return self.values.dtype(self.node.outputs[0])

    @property
    def out_shape(self) -> Shape:
        return self.values.shape(self.node.outputs[0])

    def term(self, index: int = 0) -> Term:
        return self.values.term(self.input(index))

    def view(self, index: int = 0) -> View:
        return self.view_of(self.input(index))

    def require_types(self, types: Container[str], *indices: int) -> None:
        """Of these inputs, or else of the first."""
        for index in filter(self.has, indices or (0,)):
            if self.dtype(index) not in types:
                raise DeclinedError(f"there is no native kernel for {self.dtype(index)}")

    def require_native_types(self) -> None:
        for value in (*(value for value, _ in self.reads), self.node.outputs[0]):
            dtype = self.values.dtype(value)
            if not self.emitter.supports(dtype):
                raise DeclinedError(f"there is no native kernel for {dtype.replace('object', 'string')}")
            require(self.shapes[value].shape is not None, "inputs of known rank")

    def read_instead(self, index: int, *values: ir.Value | None) -> None:
        """The step will use these, and not the input at `index`."""
        self.reads = [each for each in self.reads if each[1] != index] + [(v, None) for v in values if v is not None]
