"""Separates a model from its large weights, and joins them again."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from foxfire.dtypes import Array, describe, describe_tensor, type_code
from foxfire.errors import FoxfireError, Status
from foxfire.graph.copying import Copier, model_like
from foxfire.graph.function import Function, all_graphs, make_constant, publish
from foxfire.graph.loader import Source, fits, open_model
from foxfire.graph.names import Names
from foxfire.graph.tensors import ABSENT_PREFIX, AbsentTensor, constant_tensor, is_large, text


def without_weights(source: Source) -> bytes:
    """The model with only the types and shapes of its large weights, which is all that a check needs."""
    return _split(source, weights=False)[0]


def split_weights(source: Source) -> tuple[bytes, dict[str, ir.TensorProtocol]]:
    """The model without its large weights, and those by the keys that `with_weights` takes. `.numpy()` reads one."""
    return _split(source, weights=True)


def absent_weights(function: Function) -> dict[str, AbsentTensor]:
    """The weights that must be supplied before the model can be compiled, by key."""
    tensors = (value.const_value for value in _constants(function.model))
    return {tensor.key: tensor for tensor in tensors if isinstance(tensor, AbsentTensor)}


def with_weights(function: Function, weights: Mapping[str, Array]) -> Function:
    """Supply absent weights, and turn inputs into weights. The arrays are not copied."""
    model = model_like(function, Copier().graph(function.graph), copy_functions=True)
    inputs = {value.name: value for value in model.graph.inputs}
    absent = absent_weights(function)
    if unknown := weights.keys() - inputs.keys() - absent.keys():
        raise FoxfireError(Status.UNIDENTIFIED_NAME, f"the model has no input or absent weight {min(unknown)!r}")
    for value in _constants(model):
        if isinstance(tensor := value.const_value, AbsentTensor) and tensor.key in weights:
            value.const_value = _checked(tensor.key, weights[tensor.key], value)
    given = {name: inputs[name] for name in weights if name not in absent}
    model.graph.inputs.clear()
    model.graph.inputs.extend(value for name, value in inputs.items() if name not in given)
    for name, value in given.items():
        make_constant(value, _checked(name, weights[name], value), model.graph)
    return publish(model, function.defaults)


def _checked(name: str, array: Array, value: ir.Value) -> ir.Tensor:
    code = int(value.type.dtype) if isinstance(value.type, ir.TensorType) else 0
    if type_code(array.dtype) == code and fits(array.shape, value.shape):
        return constant_tensor(array)
    status = Status.MISMATCHING_SHAPE if type_code(array.dtype) == code else Status.MISMATCHING_DATATYPE
    expected = describe_tensor(code, None if value.shape is None else list(value.shape))
    raise FoxfireError(status, f"weight {name!r}: expected {expected}, got {describe(array)}")


def _constants(model: ir.Model) -> Iterator[ir.Value]:
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in all_graphs(top):
            yield from graph.initializers.values()


def _split(source: Source, *, weights: bool) -> tuple[bytes, dict[str, ir.TensorProtocol]]:
    proto, reader = open_model(source, weights=weights)
    if proto is source:
        proto = onnx.ModelProto()
        proto.CopyFrom(source)
    found: dict[str, ir.TensorProtocol] = {}
    keys = Names()
    in_functions = (each for function in proto.functions for each in _in_nodes(function.node))
    for name, stored, is_weight in (*_in_graph(proto.graph), *in_functions):
        leaves = is_weight and is_large(stored.dims) and stored.data_type != onnx.TensorProto.STRING
        if not leaves and not stored.external_data:
            continue
        tensor = reader.read(stored, name, weight=leaves)
        if not leaves:
            stored.CopyFrom(numpy_helper.from_array(tensor.numpy(), stored.name))
            continue
        found[key := keys.fresh(text(name))] = tensor
        stub = onnx.TensorProto(name=stored.name, data_type=stored.data_type, dims=stored.dims)
        stub.data_location = onnx.TensorProto.EXTERNAL
        stub.external_data.add(key="location", value=ABSENT_PREFIX + key)
        stored.CopyFrom(stub)
    return proto.SerializeToString(), found


# A stored tensor's name, its proto, and whether it is a weight rather than an operator's attribute.
_Stored = tuple[str, onnx.TensorProto, bool]


def _in_graph(graph: onnx.GraphProto) -> Iterator[_Stored]:
    yield from ((tensor.name, tensor, True) for tensor in graph.initializer)
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values.name, part, False) for part in (sparse.values, sparse.indices))
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[_Stored]:
    for node in nodes:
        is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx") and len(node.output) == 1
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield node.output[0] if is_constant else attribute.name, attribute.t, is_constant
            if attribute.HasField("g"):
                yield from _in_graph(attribute.g)
