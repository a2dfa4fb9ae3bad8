"""A model made ready for retyping, and the edits that all retypings make."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, all_graphs, constant, origins, publish
from foxfire.graph.loader import load
from foxfire.graph.names import Names
from foxfire.graph.tensors import constant_tensor
from foxfire.graph.writer import to_proto
from foxfire.passes import optimize
from foxfire.passes.driver import remove_dead_code
from foxfire.quantization.edits.codings import Coding


def check_choices(**options: tuple[object, Collection[object]]) -> None:
    for name, (given, allowed) in options.items():
        if given not in allowed:
            choices = ", ".join(str(each) for each in allowed if each)
            raise FoxfireError(Status.INVALID_PROPERTY, f"{name} must be one of {choices}, got {given!r}")


class Editor:
    """Holds the optimized model in at least `opset`. `exclude` names nodes and operators of the original."""

    def __init__(self, original: Function, opset: int, exclude: Collection[str]) -> None:
        exclude = {exclude} if isinstance(exclude, str) else set(exclude)
        for name in sorted(exclude - {each for node in original.graph for each in (node.name, node.op_type)}):
            raise FoxfireError(
                Status.INVALID_NAME, f"the model's main graph has no node or operator {name!r} to exclude"
            )
        names = {node.name for node in original.graph if {node.name, node.op_type} & exclude}
        optimized = optimize(original)
        self._excluded = {
            v.name for node in optimized.graph if not names.isdisjoint(origins(node)) for v in node.outputs
        }
        self.function = _upgraded(optimized, opset)
        self.graph, self.shapes = self.function.graph, analyze(self.function)
        self.names = Names()
        for graph in all_graphs(self.graph):
            named = (*graph.inputs, *graph.initializers.values(), *graph, *(v for node in graph for v in node.outputs))
            self.names.reserve(each.name for each in named)

    def nodes(self) -> list[ir.Node]:
        """Those that may be changed."""
        return [node for node in self.graph if self._excluded.isdisjoint(value.name for value in node.outputs)]

    def is_float32(self, value: ir.Value | None) -> bool:
        if value is None:
            return False
        declared = value.type.dtype if isinstance(value.type, ir.TensorType) else None
        return (self.shapes[value].dtype or declared) == ir.DataType.FLOAT

    def constant(self, name: str, array: Array) -> ir.Value:
        value = constant(constant_tensor(np.asarray(array)), self.names.fresh(name))
        self.graph.initializers.add(value)
        return value

    def parameters(self, name: str, coding: Coding) -> tuple[ir.Value, ir.Value]:
        return self.constant(f"{name}/scale", coding.scale), self.constant(f"{name}/zero_point", coding.zero_point)

    def add(
        self, beside: ir.Node, name: str, op_type: str, *inputs: ir.Value | None, after: bool = False, **attributes: Any
    ) -> ir.Value:
        """The result of a new node, which goes just before another, or `after` it. `op_type` may have a domain."""
        name = self.names.fresh(name)
        domain, _, op_type = op_type.rpartition(".")
        if domain:
            self.function.model.opset_imports.setdefault(domain, 1)
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=[ir.Value(name=name)], name=name)
        (self.graph.insert_after if after else self.graph.insert_before)(beside, node)
        return node.outputs[0]

    def append(self, old: ir.Value, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        """Pass a node's result through one more operator, whose result takes over its name and its readers."""
        node, uses = old.producer(), old.uses()
        assert node is not None
        new = self.add(node, f"{old.name}/{op_type}", op_type, old, *inputs, after=True, **attributes)
        self._hand_over(old, new, uses)
        return new

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Give a node's result's name and readers to another value."""
        self._hand_over(old, new, old.uses())

    def _hand_over(self, old: ir.Value, new: ir.Value, uses: Iterable[tuple[ir.Node, int]]) -> None:
        old.name, new.name = new.name, old.name
        new.type, new.shape, old.type = old.type, old.shape, None
        self.shapes.infos[new] = self.shapes[old]
        for reader, index in uses:
            reader.replace_input_with(index, new)
        for index, value in enumerate(self.graph.outputs):
            if value is old:
                self.graph.outputs[index] = new

    def finish(self) -> onnx.ModelProto:
        remove_dead_code(self.graph)
        proto = to_proto(publish(self.function.model, self.function.defaults))
        needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
        proto.ir_version = max(proto.ir_version, needed)
        return proto


def _upgraded(function: Function, opset: int) -> Function:
    current = function.model.opset_imports.setdefault("", opset)
    if current >= opset:
        return function
    try:
        return load(onnx.version_converter.convert_version(to_proto(function), opset))
    except (
        RuntimeError,
        ValueError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        message = f"this precision needs opset {opset}, and ONNX cannot convert the model from {current}"
        raise FoxfireError(Status.UNSUPPORTED_VERSION, f"{message}: {' '.join(str(error).split())}") from None
