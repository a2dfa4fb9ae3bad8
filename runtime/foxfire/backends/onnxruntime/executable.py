"""A partition as ONNX Runtime sessions: one for each Engine, and one for each stretch of other nodes."""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from foxfire.analysis.cut import Cuts
from foxfire.analysis.shapes import analyze
from foxfire.backends.onnxruntime.engines import open_engine
from foxfire.backends.onnxruntime.sessions import Runtime
from foxfire.context import RunContext
from foxfire.dtypes import Array, Value
from foxfire.errors import FoxfireError
from foxfire.graph.function import Function, origins, place
from foxfire.graph.writer import to_proto
from foxfire.operators.engine import is_engine
from foxfire.tracing import TraceLevel


@dataclass(frozen=True)
class _SessionCall:
    """`inputs` and `outputs` map the session's own names to those in the partition."""

    session: Any
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    name: str
    where: str
    span_args: dict[str, str]


class SessionChain:
    def __init__(self, runtime: Runtime, function: Function) -> None:
        self._runtime = runtime
        self._calls: list[_SessionCall] = []
        self._constants: dict[str, Array] = {}
        shapes = analyze(function)
        cuts = Cuts(function, shapes)
        for embedded, group in itertools.groupby(function.graph, is_engine):
            nodes = list(group)
            if embedded:
                for node in nodes:
                    self._add_engine(node, open_engine(node, function, shapes))
            else:
                self._add_stretch(nodes, cuts.cut(nodes))
        given = {name for call in self._calls for name in call.outputs.values()}
        if rest := [value for value in function.graph.outputs if value.name not in given]:
            self._add_stretch([], cuts.between([], rest))

    def run(self, inputs: Mapping[str, Value], outputs: Sequence[str], context: RunContext) -> dict[str, Value]:
        values, held = {**self._constants, **inputs}, 0
        for call in self._calls:
            context.between_steps()
            feed = {own: values[name] for own, name in call.inputs.items()}
            start_ns = time.monotonic_ns()
            try:
                results = self._runtime.run(call.session, feed, list(call.outputs), context)
            except FoxfireError as error:
                context.raise_if_cancelled()
                raise error.within(call.where) from None
            finally:
                if context.trace is not None:
                    context.trace.add(call.name, TraceLevel.OPERATOR, start_ns, time.monotonic_ns(), call.span_args)
            values.update(zip(call.outputs.values(), results, strict=True))
            held += sum(getattr(each, "nbytes", 0) for each in results)
            context.claim_memory(held)
        return {name: values[name] for name in outputs}

    def _add_engine(self, node: ir.Node, embedded: Function) -> None:
        values = [value for value in node.inputs if value is not None]
        inputs = dict(zip([spec.name for spec in embedded.inputs if spec.required], _names(values), strict=True))
        outputs = dict(zip([spec.name for spec in embedded.outputs], _names(node.outputs), strict=True))
        self._constants |= {str(each.name): each.const_value.numpy() for each in values if each.const_value is not None}
        session, args = self._open(embedded, place(node)), _span_args(node.op_type, [node])
        self._calls.append(_SessionCall(session, inputs, outputs, origins(node)[0], place(node), args))

    def _add_stretch(self, nodes: Sequence[ir.Node], piece: Function) -> None:
        inputs, outputs = ({spec.name: spec.name for spec in specs} for specs in (piece.inputs, piece.outputs))
        where = f"the partition from {place(nodes[0])}" if nodes else "the model's outputs"
        session, args = self._open(piece, where), _span_args("OnnxRuntime", nodes)
        self._calls.append(_SessionCall(session, inputs, outputs, "onnxruntime", where, args))

    def _open(self, function: Function, where: str) -> Any:
        try:
            return self._runtime.open(to_proto(function), as_written=function.as_written)
        except FoxfireError as error:
            raise error.within(where) from None


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def _span_args(op_type: str, nodes: Sequence[ir.Node]) -> dict[str, str]:
    return {"op_type": op_type, "nodes": ",".join(dict.fromkeys(name for node in nodes for name in origins(node)))}
