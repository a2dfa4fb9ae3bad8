"""Calls a node's NumPy kernel, with its subgraphs as functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from foxfire.compiler.run.state import Sizes
from foxfire.context import RunContext
from foxfire.dtypes import Value, ValueType
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import captures, subgraphs
from foxfire.graph.outline import Outline
from foxfire.graph.schemas import value_type
from foxfire.operators.calling import bind
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait
from foxfire.values import PlacedValue

# Takes a subgraph's inputs and then its captures, the run's context, and the values of the symbols so far.
Body = Callable[[Sequence[Value], RunContext, Sizes], list[Any]]
Download = Callable[[PlacedValue], Value]


class _Subgraph(NamedTuple):
    """`captured` finds its captures among the values that its node reads."""

    name: str
    body: Body
    captured: slice
    input_types: tuple[ValueType, ...]
    output_types: tuple[ValueType, ...]
    download: Download | None


class _SubgraphCall:
    """A subgraph as its kernel sees it during one run. The types are as declared."""

    def __init__(self, subgraph: _Subgraph, values: Sequence[Value], context: RunContext, sizes: Sizes) -> None:
        self._subgraph, self._context, self._sizes = subgraph, context, sizes
        self._captured = values[subgraph.captured]
        self.input_types = subgraph.input_types
        self.output_types = subgraph.output_types

    def __call__(self, *inputs: Value) -> list[Value]:
        self._context.raise_if_cancelled()
        if len(inputs) != len(self.input_types):
            message = f"{self._subgraph.name} has {len(self.input_types)} inputs, but is given {len(inputs)}"
            raise FoxfireError(Status.INVALID_MODEL, message)
        arrays = [np.asarray(each) if isinstance(each, np.generic) else each for each in inputs]
        results = self._subgraph.body([*arrays, *self._captured], self._context, self._sizes)
        return list(map(self._subgraph.download, results)) if self._subgraph.download else results


class NodeCall:
    """A node that is ready to run on the values of `reads(node)`. It keeps no reference to the graph.

    Given `download`, its inputs and its bodies' results may be on a device. Captures are left where they are.
    """

    def __init__(
        self, node: ir.Node, function: Outline, bodies: Mapping[ir.Graph, Body], download: Download | None = None
    ) -> None:
        self._kernel, self._download = bind(node, function.opset(node)), download
        self.is_opaque = operator_of(node).has(Trait.OPAQUE)
        self._gaps = [index for index, value in enumerate(node.inputs) if value is None]
        self._given = end = len(node.inputs) - len(self._gaps)
        self._subgraphs = []
        for name, graph in subgraphs(node).items():
            start, end = end, end + len(captures(graph))
            types = _types(graph.inputs), _types(graph.outputs)
            self._subgraphs.append(_Subgraph(name, bodies[graph], slice(start, end), *types, download))
        # The kernel itself, if it can take the values as they are.
        self.plain = None if self._gaps or self._subgraphs or download else self._kernel

    def __call__(self, values: Sequence[Any], context: RunContext, sizes: Sizes | None = None) -> list[Value]:
        inputs = list(map(self._download, values[: self._given]) if self._download else values[: self._given])
        for index in self._gaps:
            inputs.insert(index, None)
        sizes = {} if sizes is None else sizes
        bodies = {each.name: _SubgraphCall(each, values, context, sizes) for each in self._subgraphs}
        return self._kernel(*inputs, **bodies)


def _types(values: Sequence[ir.Value]) -> tuple[ValueType, ...]:
    return tuple(value_type(value.type, value.shape) for value in values)
