"""Opens the model inside an Engine node."""

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, all_graphs
from foxfire.graph.loader import load
from foxfire.graph.tensors import AbsentTensor
from foxfire.operators.engine import RUNTIME
from foxfire.operators.kit.facts import Shapes
from foxfire.passes import optimize

_ATTRIBUTES = {
    "runtime": ir.AttributeType.STRING,
    "model": ir.AttributeType.TENSOR,
    "output_types": ir.AttributeType.INTS,
}


def output_types(function: Function) -> list[int]:
    """The element type of each output, or 0 where it is not a tensor."""
    return [spec.declared.code if spec.declared.kind == "tensor" else 0 for spec in function.outputs]


def open_engine(node: ir.Node, host: Function, shapes: Shapes) -> Function:
    """The embedded model, once it has passed the loader and fits its node. Errors do not name the node."""
    if host.opset(node) != 1:
        raise FoxfireError(Status.UNSUPPORTED_VERSION, f"Engine has only version 1, got {host.opset(node)}")
    attributes = node.attributes
    if {name: each.type for name, each in attributes.items()} != _ATTRIBUTES:
        expected = ", ".join(f"{name} ({kind.name})" for name, kind in _ATTRIBUTES.items())
        raise FoxfireError(Status.INVALID_MODEL, f"expected the attributes {expected}, got {list(attributes)}")
    if attributes["runtime"].value != RUNTIME:
        message = f"the runtime {attributes['runtime'].value!r:.80} is unknown; the only one is {RUNTIME!r}"
        raise FoxfireError(Status.UNSUPPORTED_ATTRIBUTE, message)
    if attributes["model"].value.dtype != ir.DataType.UINT8:
        raise FoxfireError(Status.INVALID_MODEL, "the attribute 'model' must be a tensor of uint8")
    data = attributes["model"].value.numpy().tobytes()
    try:
        function = load(data)
        for graph in all_graphs(function.graph):
            for value in graph.initializers.values():
                if isinstance(value.const_value, AbsentTensor):
                    raise FoxfireError(Status.INVALID_MODEL, f"weight {value.name!r} is not inside it")
        _check_signature(node, function, shapes)
        return optimize(function)
    except FoxfireError as error:
        raise error.within("its embedded model") from None


def _check_signature(node: ir.Node, function: Function, shapes: Shapes) -> None:
    inputs = [spec for spec in function.inputs if spec.required]
    if (len(inputs), len(function.outputs)) != (len(node.inputs), len(node.outputs)) or None in node.inputs:
        own, given = len(inputs), sum(value is not None for value in node.inputs)
        message = (
            f"it has {own} inputs and {len(function.outputs)} outputs; the node has {given} and {len(node.outputs)}"
        )
        raise FoxfireError(Status.INVALID_MODEL, message)
    for spec, value in zip(inputs, node.inputs, strict=True):
        dtype = value and shapes[value].dtype
        if dtype and (spec.declared.kind, spec.declared.code) != ("tensor", dtype):
            message = f"input {spec.name!r}: expected {spec.type}, got tensor({dtype.name.lower()})"
            raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
    if output_types(function) != list(node.attributes["output_types"].value):
        message = (
            f"its outputs have the types {output_types(function)}, which the attribute 'output_types' does not say"
        )
        raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
