"""The backend that runs each node's NumPy kernel in turn. It is the oracle for the others. Private."""

from collections.abc import Mapping

import onnx_ir as ir

from foxfire.backends.protocol import Assessment, Executable, Verdict
from foxfire.compiler.executable import InterpretedFunction
from foxfire.compiler.lower.emulation import emulate, refusal
from foxfire.compiler.run.nodes import NodeCall
from foxfire.compiler.run.runner import Program
from foxfire.dtypes import numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, all_graphs, subgraphs
from foxfire.graph.outline import outline
from foxfire.passes.simplifying.recomposing import recompose
from foxfire.report import Support
from foxfire.values import HOST_MEMORY

__all__ = ["BoundNode", "create", "verdict"]

_NATIVE = Verdict(Support.NATIVE)


def verdict(node: ir.Node, function: Function) -> Verdict:
    """Whether there are kernels for a node and for all that its subgraphs hold."""
    error = refusal(node, function)
    return _NATIVE if error is None else Verdict(Support.UNSUPPORTED, error.message, error.status)


class BoundNode(NodeCall):
    """A node that is ready to run alone, on the values of `reads(node)`, with its subgraphs interpreted."""

    def __init__(self, node: ir.Node, function: Function) -> None:
        outlined = outline(function)
        bodies = {graph: Program(emulate(graph), outlined, None).run for graph in subgraphs(node).values()}
        super().__init__(node, outlined, bodies)


class Interpreter:
    name = "interpreter"
    memory = HOST_MEMORY
    arenas = None

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def assess(self, function: Function) -> Assessment:
        values = (value for graph in all_graphs(function.graph) for value in graph.initializers.values())
        tensors = {id(value.const_value): value.const_value for value in values if value.const_value is not None}
        weight_bytes = sum(tensor.size * numpy_type(tensor.dtype).itemsize for tensor in tensors.values())
        return Assessment({node: verdict(node, function) for node in function.graph}, weight_bytes)

    def compile(self, function: Function) -> Executable:
        return InterpretedFunction(recompose(function), self._threads)


def create(threads: int, options: Mapping[str, str]) -> Interpreter:
    if options:
        raise FoxfireError(Status.UNSUPPORTED_PROPERTY, f"the interpreter has no option {min(options)!r}")
    return Interpreter(threads)
