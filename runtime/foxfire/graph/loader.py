"""Loads a model from a path, bytes or a ModelProto into a validated Function."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, make_constant, publish, values_of
from foxfire.graph.protobuf import formats
from foxfire.graph.protobuf.storage import InMemory, ModelFiles
from foxfire.graph.reading import glow
from foxfire.graph.reading.reader import GraphReader, read_opsets
from foxfire.graph.schemas import spell, tensor_type
from foxfire.graph.tensors import AbsentTensor, TensorReader, text
from foxfire.limits import SMALL_TENSOR_ELEMENTS

Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | ModelFiles

_MOST_DEFAULTS_AMONG_WEIGHTS = 16


def load(source: Source, *, weights: bool = True, extra_outputs: Sequence[str] = ()) -> Function:
    """Without `weights`, large tensors load as AbsentTensors. `extra_outputs` names values to return as well."""
    proto, tensors = open_model(source, weights=weights)
    if proto.ir_version > onnx.IR_VERSION:
        message = f"IR version {proto.ir_version} is not supported; the newest is {onnx.IR_VERSION}"
        raise FoxfireError(Status.UNSUPPORTED_VERSION, message)
    if glow.is_glow(proto):
        if proto is source:
            proto = onnx.ModelProto.FromString(proto.SerializeToString())
        glow.normalize(proto)
    # Opsets arrived with IR version 3.
    opsets = ({"": 1} if proto.ir_version < 3 else {}) | read_opsets(proto.opset_import)
    graph, node_count = _read_main_graph(proto.graph, tensors, opsets)
    defaults = _settle_inputs(graph, proto.ir_version)
    _add_outputs(graph, extra_outputs)
    if not graph.outputs:
        raise FoxfireError(Status.INVALID_MODEL, "the model's graph has no outputs")
    model = ir.Model(
        graph,
        ir_version=proto.ir_version,
        producer_name=text(proto.producer_name),
        functions=_read_functions(proto.functions, tensors, opsets, node_count),
        metadata_props={text(each.key): text(each.value) for each in proto.metadata_props},
    )
    return publish(model, defaults)


def open_model(source: Source, *, weights: bool = True) -> tuple[onnx.ModelProto, TensorReader]:
    """The model's proto, and the reader that finds the data of its tensors."""
    if isinstance(source, onnx.ModelProto):
        return source, TensorReader(weights=weights)
    if isinstance(source, bytes | bytearray | memoryview):
        storage = InMemory(bytes(source))
        return formats.parse(storage), TensorReader(storage, weights=weights)
    if not isinstance(source, str | os.PathLike | ModelFiles):
        message = f"a model is a path, bytes or a ModelProto, got {type(source).__name__}"
        raise FoxfireError(Status.INVALID_MODEL, message)
    path, own, folder = source if isinstance(source, ModelFiles) else ModelFiles.open(Path(source))
    try:
        return formats.parse(own), TensorReader(own, folder, weights=weights)
    except FoxfireError as error:
        raise error.within(repr(str(path))) from None


def _read_main_graph(proto: onnx.GraphProto, tensors: TensorReader, opsets: dict[str, int]) -> tuple[ir.Graph, int]:
    """The graph, and how many nodes it has in all."""
    try:
        reader = GraphReader(tensors, opsets)
        return reader.read_graph(proto), reader.node_count
    except FoxfireError as error:
        # For float64 data, skl2onnx goes on in float64 from operators that the standard says give float32.
        if error.status == Status.MISMATCHING_DATATYPE and any(node.domain == "ai.onnx.ml" for node in proto.node):
            with contextlib.suppress(FoxfireError):
                reader = GraphReader(tensors, opsets, double_scores=True)
                return reader.read_graph(proto), reader.node_count
        raise


def _settle_inputs(graph: ir.Graph, ir_version: int) -> dict[str, Value]:
    """Decide what the initializers that are also inputs mean, and return those that are defaults.

    Before IR version 4 every weight had to be listed as an input, and many exporters still list them all. A default
    cannot be folded or packed, so large ones are constants, and so is a long list of small ones beside them.
    """
    listed = {value: value.const_value for value in graph.inputs if value.const_value is not None}
    large = {
        value
        for value, tensor in listed.items()
        if tensor.size > SMALL_TENSOR_ELEMENTS or isinstance(tensor, AbsentTensor)
    }
    all_are_weights = ir_version < 4 or (large and len(listed) - len(large) > _MOST_DEFAULTS_AMONG_WEIGHTS)
    defaults: dict[str, Value] = {}
    for value, tensor in listed.items():
        stored = tensor_type(tensor.dtype)
        if value.type not in (None, stored):
            message = f"input {value.name!r} is declared as {spell(value.type)}, but its initializer is {spell(stored)}"
            raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
        if all_are_weights or value in large or not _fits(tensor.shape.numpy(), value.shape):
            make_constant(value, tensor, graph)
        else:
            defaults[str(value.name)] = tensor.numpy()
            value.const_value, value.type = None, stored
    inputs = [value for value in graph.inputs if value.const_value is None]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    for value in inputs:
        if value.type is None:
            raise FoxfireError(Status.INVALID_MODEL, f"input {value.name!r} has no type")
    return defaults


def _fits(shape: Sequence[int], declared: ir.Shape | None) -> bool:
    """Whether a shape has the declared rank and fixed dimensions."""
    return declared is None or (
        len(shape) == len(declared)
        and all(got == dim for got, dim in zip(shape, declared, strict=True) if isinstance(dim, int))
    )


def _add_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    if not names:
        return
    values = {value.name: value for value in values_of(graph)}
    for name in names:
        if name not in values:
            raise FoxfireError(Status.INVALID_NAME, f"the model's main graph has no value named {name!r}")
        if not values[name].is_graph_output():
            graph.outputs.append(values[name])


def _read_functions(
    protos: Iterable[onnx.FunctionProto], tensors: TensorReader, opsets: dict[str, int], node_count: int
) -> list[ir.Function]:
    functions: dict[ir.OperatorIdentifier, ir.Function] = {}
    for proto in protos:
        reader = GraphReader(tensors, opsets | read_opsets(proto.opset_import), nodes_before=node_count + 1)
        try:
            function = reader.read_function(proto)
            if functions.setdefault(function.identifier(), function) is not function:
                raise FoxfireError(Status.INVALID_MODEL, "it is defined twice")
        except FoxfireError as error:
            raise error.within(f"function {proto.name!r}") from None
        node_count = reader.node_count
    return list(functions.values())
