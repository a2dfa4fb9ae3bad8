"""The optional backend that hands its partitions to ONNX Runtime. Private."""

from collections.abc import Mapping

import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.backends.onnxruntime.executable import SessionChain
from foxfire.backends.onnxruntime.sessions import Runtime
from foxfire.backends.onnxruntime.support import Prober
from foxfire.backends.protocol import Assessment, Executable
from foxfire.dtypes import numpy_type
from foxfire.graph.function import Function, all_graphs
from foxfire.values import HOST_MEMORY


class OnnxRuntime:
    name = "onnxruntime"
    memory = HOST_MEMORY
    arenas = None

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._prober = Prober(runtime)

    def assess(self, function: Function) -> Assessment:
        shapes = analyze(function)
        verdicts = {node: self._prober.verdict(node, function, shapes) for node in function.graph}
        tensors = []
        for graph in all_graphs(function.graph):
            tensors += [value.const_value for value in graph.initializers.values() if value.const_value is not None]
            attributes = (each for node in graph for each in node.attributes.values())
            tensors += [each.as_tensor() for each in attributes if each.type is ir.AttributeType.TENSOR]
        return Assessment(verdicts, sum(tensor.size * numpy_type(tensor.dtype).itemsize for tensor in tensors))

    def compile(self, function: Function) -> Executable:
        return SessionChain(self._runtime, function)


def create(threads: int, options: Mapping[str, str]) -> OnnxRuntime:
    return OnnxRuntime(Runtime(options.get("provider", "CPU"), threads))
