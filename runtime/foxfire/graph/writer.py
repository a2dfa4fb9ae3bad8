"""Writes a Function as an ordinary ONNX model."""

import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

from foxfire.drafts import FileName, check_targets, drafts, identity, is_stream
from foxfire.errors import FoxfireError, Status
from foxfire.graph.files import model_files
from foxfire.graph.function import Function, all_graphs, place
from foxfire.graph.protobuf.stored import stored_tensors
from foxfire.graph.schemas import MapType, find_schema

# Protobuf cannot hold 2 GiB, and the graph needs some of that.
_MAX_INLINE_BYTES = (2 << 30) - (64 << 20)
_MIN_EXTERNAL_BYTES = 1024  # Other tools need shapes and the like in the model itself.
_ALIGNMENT = 64  # Other runtimes map the data file, and compute on it in place.
_FIRST_IR_VERSION_WITH_CONSTANTS = 4


def to_proto(function: Function) -> onnx.ModelProto:
    """A model that holds copies of all the weights."""
    model = function.model
    proto = onnx.ModelProto(
        ir_version=max(model.ir_version, _FIRST_IR_VERSION_WITH_CONSTANTS),
        producer_name=model.producer_name or "foxfire",
        opset_import=_opset_ids(_opsets(function)),
    )
    _write_graph(function.graph, proto.graph)
    for name, default in function.defaults.items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(default), name))
    proto.functions.extend(map(_write_function, model.functions.values()))
    helper.set_model_props(proto, dict(model.metadata_props))
    return proto


def save(function: Function, path: FileName, *, keep: Collection[FileName] = ()) -> None:
    """Write a binary model, whole or not at all, and over no file in `keep`.

    Weights that are too large for one file go to another beside it, named `path`.data if that name is to be had.
    """
    check_targets([path], keep)
    tensors = (value.const_value for graph in all_graphs(function.graph) for value in graph.initializers.values())
    external = sum(each.nbytes for each in tensors if each and not each.dtype.is_string()) > _MAX_INLINE_BYTES
    if external and is_stream(path):
        message = f"cannot write {os.fspath(path)!r}: the weights need a file beside the model, so it must be a file"
        raise FoxfireError(Status.INVALID_NAME, message)
    proto = to_proto(function)
    paths = [path, _data_file(Path(path), keep)] if external else [path]
    with drafts(paths) as files:
        if external:
            _move_weights(proto, files[1], Path(paths[1]).name)
        files[0].write(proto.SerializeToString())


def _data_file(model: Path, keep: Collection[FileName]) -> Path:
    """A file that is there already may hold another model's weights, unless the model being replaced reads it."""
    try:
        replaced = set(model_files(model))
    except FoxfireError:
        replaced = set()
    kept = set(map(identity, keep))

    def is_free(file: Path) -> bool:
        is_own = file in replaced and not file.is_symlink()
        return (is_own or not os.path.lexists(file)) and identity(file) not in kept

    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(1)))
    return next(filter(is_free, (model.with_name(model.name + suffix) for suffix in suffixes)))


def _move_weights(proto: onnx.ModelProto, file: BinaryIO, location: str) -> None:
    for _, tensor, is_weight in stored_tensors(proto):
        data = tensor.raw_data
        if is_weight and len(data) >= _MIN_EXTERNAL_BYTES:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            set_external_data(tensor, location, file.tell(), len(data))
            tensor.ClearField("raw_data")
            file.write(data)


def value_info(name: str, declared: ir.TypeProtocol | None, shape: ir.Shape | None = None) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto(name=name)
    if declared is not None:
        info.type.CopyFrom(_write_type(declared, shape))
    return info


def write_attribute(attribute: ir.Attr) -> onnx.AttributeProto:
    proto = onnx.AttributeProto(name=attribute.name, type=int(attribute.type))  # type: ignore[arg-type]
    value = attribute.value
    match attribute.type:
        case _ if attribute.ref_attr_name:
            proto.ref_attr_name = attribute.ref_attr_name
        case ir.AttributeType.GRAPH:
            _write_graph(value, proto.g)
        case ir.AttributeType.TENSOR:
            proto.t.CopyFrom(numpy_helper.from_array(value.numpy()))
        case ir.AttributeType.TENSORS:
            proto.tensors.extend(numpy_helper.from_array(each.numpy()) for each in value)
        case ir.AttributeType.TYPE_PROTO:
            proto.tp.CopyFrom(_write_type(value.type, value.shape) if value.type else onnx.TypeProto())
        case _:
            return helper.make_attribute(attribute.name, value, attr_type=proto.type)
    return proto


def _write_type(declared: ir.TypeProtocol, shape: ir.Shape | None) -> onnx.TypeProto:
    if isinstance(declared, MapType):
        return helper.make_map_type_proto(int(declared.key), _write_type(declared.elem_type, None))
    if isinstance(declared, ir.SequenceType):
        return helper.make_sequence_type_proto(_write_type(declared.elem_type, shape))
    if isinstance(declared, ir.OptionalType):
        return helper.make_optional_type_proto(_write_type(declared.elem_type, shape))
    dims = None if shape is None else [dim if isinstance(dim, int) else dim.value for dim in shape]
    return helper.make_tensor_type_proto(int(declared.dtype or 0), dims)


def write_node(node: ir.Node) -> onnx.NodeProto:
    proto = onnx.NodeProto(
        input=["" if value is None else str(value.name) for value in node.inputs],
        output=[str(value.name) for value in node.outputs],
        name=node.name,
        op_type=node.op_type,
        domain=node.domain or None,
        overload=node.overload or None,
    )
    for attribute in node.attributes.values():
        proto.attribute.add().CopyFrom(write_attribute(attribute))
    return proto


def _constants(graph: ir.Graph) -> Iterable[onnx.TensorProto]:
    values = graph.initializers.values()
    return (numpy_helper.from_array(value.const_value.numpy(), value.name) for value in values if value.const_value)


def _write_graph(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    proto.name = graph.name or "graph"
    for values, infos in ((graph.inputs, proto.input), (graph.outputs, proto.output)):
        infos.extend(value_info(str(value.name), value.type, value.shape) for value in values)
    # `append` serialises its argument, which fails from 2 GiB.
    for tensor in _constants(graph):
        proto.initializer.add().CopyFrom(tensor)
    for node in graph:
        proto.node.add().CopyFrom(write_node(node))


def _write_function(function: ir.Function) -> onnx.FunctionProto:
    constants = [helper.make_node("Constant", [], [each.name], value=each) for each in _constants(function.graph)]
    attributes = function.attributes.values()
    return helper.make_function(
        function.domain,
        function.name,
        [str(value.name) for value in function.inputs],
        [str(value.name) for value in function.outputs],
        [*constants, *map(write_node, function)],
        _opset_ids(function.opset_imports),
        [each.name for each in attributes if each.value is None],
        [write_attribute(each) for each in attributes if each.value is not None],
        overload=function.overload or None,
    )


def _opset_ids(opsets: Mapping[str, int]) -> list[onnx.OperatorSetIdProto]:
    return [helper.make_opsetid(*each) for each in opsets.items()]


def _opsets(function: Function) -> dict[str, int]:
    """For each domain, one opset in which every node keeps its meaning. Rewrites may have mixed several."""
    opsets = dict(function.model.opset_imports)
    nodes = (node for graph in all_graphs(function.graph) for node in graph)
    kinds = {(node.domain, node.op_type, function.opset(node)): node for node in nodes}

    def misfits(domain: str, opset: int) -> list[ir.Node]:
        own = ((kind, node) for kind, node in kinds.items() if kind[0] == domain)
        return [node for kind, node in own if _since(*kind) != _since(domain, node.op_type, opset)]

    for domain in sorted({kind[0] for kind in kinds}):
        used = sorted({opset for each, _, opset in kinds if each == domain})
        candidates = [opsets.get(domain, used[0]), *used]
        opsets[domain] = next((opset for opset in candidates if not misfits(domain, opset)), candidates[0])
        for node in misfits(domain, opsets[domain]):
            message = f"{place(node)} is of opset {function.opset(node)}, and the model is of opset {opsets[domain]}"
            raise FoxfireError(Status.UNSUPPORTED_VERSION, message)
    return opsets


def _since(domain: str, op_type: str, opset: int) -> int | None:
    schema = find_schema(domain, op_type, opset)
    return schema.source.since_version if schema else None
