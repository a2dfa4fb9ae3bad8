"""A graph as a list of kernel calls over numbered slots."""

import functools
import operator
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from foxfire.context import RunContext
from foxfire.dtypes import Value, ValueType
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, captures, origins, reads, subgraphs
from foxfire.graph.schemas import value_type
from foxfire.kernels.binding import bind
from foxfire.tracing import TraceLevel

# Takes a subgraph's inputs and then its captures.
Body = Callable[[Sequence[Value], RunContext], list[Value]]

_CACHED_SCHEDULES = 16
_NBYTES = operator.attrgetter("nbytes")


class _Subgraph(NamedTuple):
    name: str
    body: Body
    captured: slice
    input_types: tuple[ValueType, ...]
    output_types: tuple[ValueType, ...]


class _SubgraphCall:
    """A subgraph as its kernel sees it during one run. The types are as declared."""

    def __init__(self, subgraph: _Subgraph, values: Sequence[Value], context: RunContext) -> None:
        self._subgraph = subgraph
        self._captured = values[subgraph.captured]
        self._context = context
        self.input_types = subgraph.input_types
        self.output_types = subgraph.output_types

    def __call__(self, *inputs: Value) -> list[Value]:
        self._context.raise_if_cancelled()
        if len(inputs) != len(self.input_types):
            message = f"{self._subgraph.name} has {len(self.input_types)} inputs, but is given {len(inputs)}"
            raise FoxfireError(Status.INVALID_MODEL, message)
        arrays = [np.asarray(each) if isinstance(each, np.generic) else each for each in inputs]
        return self._subgraph.body([*arrays, *self._captured], self._context)


class BoundNode:
    """A node that is ready to run on the values of `reads(node)`. It keeps no reference to the graph."""

    def __init__(
        self, node: ir.Node, function: Function, compile_body: Callable[[ir.Graph], Body] | None = None
    ) -> None:
        self._call = bind(node, function.opset(node))
        self._gaps = [index for index, value in enumerate(node.inputs) if value is None]
        self._given = end = len(node.inputs) - len(self._gaps)
        self._subgraphs = []
        for name, graph in subgraphs(node).items():
            body = compile_body(graph) if compile_body else Program(graph, function).run
            start, end = end, end + len(captures(graph))
            self._subgraphs.append(
                _Subgraph(name, body, slice(start, end), _types(graph.inputs), _types(graph.outputs))
            )

    def __call__(self, values: Sequence[Value], context: RunContext) -> list[Value]:
        if not self._gaps and not self._subgraphs:
            return self._call(*values)
        inputs = list(values[: self._given])
        for index in self._gaps:
            inputs.insert(index, None)
        return self._call(*inputs, **{each.name: _SubgraphCall(each, values, context) for each in self._subgraphs})


def _types(values: Sequence[ir.Value]) -> tuple[ValueType, ...]:
    return tuple(value_type(value.type, value.shape) for value in values)


class _Step(NamedTuple):
    node: BoundNode
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    name: str
    span_args: dict[str, str]


class Program:
    """Immutable, so any number of threads may run it at once."""

    def __init__(self, graph: ir.Graph, function: Function) -> None:
        given = [*graph.inputs, *captures(graph)]
        constants = list(graph.initializers.values())
        computed = [value for node in graph for value in node.outputs]
        slots = {value: slot for slot, value in enumerate([*given, *constants, *computed])}
        steps = [_step(node, function, slots) for node in graph]
        self._rest: list[Value] = [value.const_value.numpy() if value.const_value else None for value in constants]
        self._rest += [None] * len(computed)
        self.outputs = tuple(slots[value] for value in graph.outputs)
        first_computed = len(slots) - len(computed)
        self._schedule = functools.lru_cache(_CACHED_SCHEDULES)(functools.partial(_schedule, steps, first_computed))

    def run(self, values: Sequence[Value], context: RunContext, outputs: tuple[int, ...] | None = None) -> list[Value]:
        """Compute the slots `outputs`, or else all of the graph's outputs."""
        outputs = self.outputs if outputs is None else outputs
        slots = [*values, *self._rest]
        trace = context.trace if context.trace and TraceLevel.OPERATOR in context.trace.level else None
        sizes: dict[int, int] = {}
        held = claimed = 0
        for step, dying in self._schedule(outputs):
            context.raise_if_cancelled()
            start_ns = time.monotonic_ns() if trace else 0
            try:
                results = step.node([slots[slot] for slot in step.reads], context)
            finally:
                if trace:
                    trace.add(step.name, TraceLevel.OPERATOR, start_ns, time.monotonic_ns(), step.span_args)
            for slot, result in zip(step.writes, results, strict=True):
                slots[slot], sizes[slot] = result, value_bytes(result)
                held += sizes[slot]
            del results
            if held > claimed:
                context.claim_memory(claimed := held)
            for slot in dying:
                held -= sizes.pop(slot)
                slots[slot] = None
        return [slots[slot] for slot in outputs]


def _step(node: ir.Node, function: Function, slots: dict[ir.Value, int]) -> _Step:
    return _Step(
        BoundNode(node, function),
        tuple(slots[value] for value in reads(node)),
        tuple(slots[value] for value in node.outputs),
        str(node.name),
        {"op_type": node.op_type, "nodes": ",".join(origins(node))},
    )


def _schedule(steps: list[_Step], first_computed: int, outputs: tuple[int, ...]) -> list[tuple[_Step, set[int]]]:
    """The steps that `outputs` need, each with the slots that no later step reads."""
    live, schedule = set(outputs), []
    for step in reversed(steps):
        if not live.isdisjoint(step.writes):
            dying = {slot for slot in (*step.reads, *step.writes) if slot not in live and slot >= first_computed}
            live.update(step.reads)
            schedule.append((step, dying))
    return schedule[::-1]


def value_bytes(value: Value) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if not isinstance(value, list) or not value:
        return 0
    return sum(map(_NBYTES if isinstance(value[0], np.ndarray) else value_bytes, value))
