"""Fits a configuration to a model: the graph's types narrowed by config.pbtxt, and config.pbtxt completed from them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.cache.sources import ModelSource
from foxfire.dtypes import ValueSpec
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire_proto.open_inference import messages
from foxfire_server.repository.config import Config, read_text
from foxfire_server.repository.signature import CODES, DATATYPES, Shape, Signature, Tensor, agree

_CONFIG_TYPES = messages.ModelInput.DESCRIPTOR.fields_by_name["data_type"].enum_type


def describe(model: ModelSource, config: Config, folder: Path | None) -> Signature:
    """Raises if the configuration contradicts the model. `folder` holds the label files."""
    sequences = config.sequence_batching
    supplied = frozenset(
        [each.name for each in sequences.control_input] + [each.input_name for each in sequences.state]
    )
    specs, outputs = model.fact(_declarations)
    inputs = {spec.name: _tensor(spec) for spec in specs if spec.name not in supplied}
    if clash := supplied & {each.name for each in config.input}:
        raise _conflict(f"{min(clash)!r} is given by sequence_batching, so it cannot be listed as an input too")
    listed_inputs = _listed("input", config.input, inputs)
    listed_outputs = _listed("output", config.output, outputs)
    carried = {each.output_name for each in sequences.state}
    outputs = {name: outputs[name] for name in listed_outputs or [each for each in outputs if each not in carried]}
    batched = _is_batched(config, inputs, outputs)
    batch_axis = (-1,) if batched else ()
    outputs |= _corrected(model, listed_outputs, outputs, batch_axis)
    inputs |= _narrowed("input", listed_inputs, inputs, batch_axis, None)
    outputs |= _narrowed("output", listed_outputs, outputs, batch_axis, folder)
    for each in inputs.values():
        if batched and each.required and each.shape is not None and each.shape[:1] != (-1,):
            raise _conflict(f"max_batch_size needs a variable first axis, but {each.name!r} is {list(each.shape)}")
    signature = Signature(inputs, outputs, batched, config.max_batch_size, supplied=supplied)
    return replace(signature, padded=_padded(signature, config))


def describe_without_graph(config: Config, folder: Path | None) -> Signature:
    """For an ensemble or a Python step, of which the configuration alone tells."""
    batch_axis = (-1,) if config.max_batch_size else ()
    sides = []
    for kind, entries, labels in (("input", config.input, None), ("output", config.output, folder)):
        tensors = {entry.name: _stated_tensor(kind, entry) for entry in entries}
        sides.append(_narrowed(kind, _listed(kind, entries, tensors), tensors, batch_axis, labels))
    supplied = frozenset(each.name for each in config.sequence_batching.control_input)
    return Signature(sides[0], sides[1], bool(batch_axis), config.max_batch_size, supplied=supplied)


def complete(config: Config, signature: Signature) -> None:
    """List in a configuration every tensor that has a wire form, as the ModelConfig call reports them."""
    for entries, tensors in ((config.input, signature.inputs), (config.output, signature.outputs)):
        listed = {entry.name: entry for entry in entries}
        for tensor in tensors.values():
            if tensor.datatype is not None:
                entry = listed[tensor.name] if tensor.name in listed else entries.add(name=tensor.name)
                entry.data_type = _config_type(tensor)
                entry.dims[:] = (-1,) if tensor.shape is None else tensor.shape[signature.batched :]
    for entry in config.input:
        entry.optional = not signature.inputs[entry.name].required


def check_type(place: str, tensor: Tensor, data_type: int) -> None:
    """A `data_type` that is left out fits any tensor."""
    if data_type and data_type != _config_type(tensor):
        given = getattr(_CONFIG_TYPES.values_by_number.get(data_type), "name", data_type)
        raise _conflict(f"{place} is {tensor.onnx_type}, not {given}")


def datatype_of(place: str, data_type: int) -> str:
    """The protocol's name for a `data_type` that must be given."""
    name = getattr(_CONFIG_TYPES.values_by_number.get(data_type), "name", "")
    datatype = name.removeprefix("TYPE_").replace("STRING", "BYTES")
    if datatype not in CODES:
        raise FoxfireError(Status.INVALID_PROPERTY, f"{place} needs a data_type, such as TYPE_FP32")
    return datatype


def _conflict(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, f"the configuration does not fit the model: {message}")


def _config_type(tensor: Tensor) -> int:
    return int(_CONFIG_TYPES.values_by_name[f"TYPE_{tensor.datatype or 'INVALID'}".replace("BYTES", "STRING")].number)


# What the graph says


def _tensor(spec: ValueSpec) -> Tensor:
    declared = spec.declared
    datatype = DATATYPES.get(declared.code) if declared.kind == "tensor" else None
    return Tensor(spec.name, spec.type, datatype, _pattern(declared.shape), spec.required)


def _pattern(dims: Sequence[object] | None) -> Shape | None:
    return None if dims is None else tuple(dim if isinstance(dim, int) else -1 for dim in dims)


def _declarations(function: Function) -> tuple[tuple[ValueSpec, ...], dict[str, Tensor]]:
    outputs = zip(function.outputs, function.graph.outputs, strict=True)
    return function.inputs, {spec.name: _as_table(_tensor(spec), value) for spec, value in outputs}


def _as_table(tensor: Tensor, value: ir.Value | None) -> Tensor:
    """A ZipMap's list of maps travels as the [rows, classes] tensor that it was made from."""
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "Identity":
        return _as_table(tensor, node.inputs[0])
    if node is None or node.op_type != "ZipMap":
        return tensor
    classes = node.attributes.get_strings("classlabels_strings") or node.attributes.get_ints("classlabels_int64s") or ()
    labels = tuple(map(str, classes))
    return replace(tensor, datatype="FP32", shape=(-1, len(classes)), labels=labels, classes=tuple(classes))


def _corrected(
    model: ModelSource, entries: Mapping[str, Any], outputs: Mapping[str, Tensor], batch_axis: Shape
) -> dict[str, Tensor]:
    """Exporters leave stale shapes on outputs. Where the configuration disputes one, the graph's nodes decide."""
    disputed = [
        outputs[name]
        for name, entry in entries.items()
        if entry.dims and outputs[name].classes is None and _model_shape(entry, batch_axis, outputs[name].shape) is None
    ]
    if not disputed:
        return {}
    computed = model.fact(_computed_shapes)
    return {each.name: replace(each, shape=computed[each.name]) for each in disputed}


def _computed_shapes(function: Function) -> dict[str | None, Shape | None]:
    shapes = analyze(function)
    return {value.name: _pattern(shapes[value].shape) for value in function.graph.outputs}


# The batch axis


def _is_batched(config: Config, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bool:
    """Whether `dims` leave out a first axis that counts rows. It shapes metadata only, and never decides on merging."""
    if config.max_batch_size:
        return True
    if (config.input and config.output) or not _have_rows([*inputs.values(), *outputs.values()]):
        return False
    if config.input or config.output:
        # Triton completes such a configuration with a batch axis. The ranks tell whether this one counts on that.
        tensors = inputs if config.input else outputs
        sized = [entry for entry in config.input or config.output if entry.dims]
        return bool(sized) and all(len(_model_dims(each)) + 1 == len(tensors[each.name].shape or ()) for each in sized)
    ranks = [len(each.shape or ()) for each in inputs.values() if each.required]
    return not config.HasField("max_batch_size") and min(ranks, default=0) > 1


def _have_rows(tensors: Iterable[Tensor]) -> bool:
    """Triton's test of whether a model could take batches."""
    return all((each.shape or ())[:1] == (-1,) for each in tensors if each.required)


def _padded(signature: Signature, config: Config) -> Signature | None:
    """The signature with an axis of 1 added to each tensor whose `dims` would be completed as empty."""
    sized_inputs = {entry.name for entry in config.input if entry.dims}
    sized_outputs = {entry.name for entry in config.output if entry.dims}
    tensors = [*signature.inputs.values(), *signature.outputs.values()]
    batched = signature.batched or (not sized_inputs and not sized_outputs and _have_rows(tensors))

    def pad(tensor: Tensor) -> Tensor:
        empty = (-1,) if batched and tensor.required else ()
        return replace(tensor, shape=(*empty, 1), model_shape=empty) if tensor.shape == empty else tensor

    inputs = {name: each if name in sized_inputs else pad(each) for name, each in signature.inputs.items()}
    outputs = {name: each if name in sized_outputs else pad(each) for name, each in signature.outputs.items()}
    return None if inputs == signature.inputs else replace(signature, inputs=inputs, outputs=outputs, batched=batched)


# What the configuration says


def _listed(kind: str, entries: Iterable[Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    listed: dict[str, Any] = {}
    for entry in entries:
        if entry.name not in tensors:
            raise _conflict(f"it has no {kind} {entry.name!r}, only {', '.join(map(repr, tensors))}")
        if entry.name in listed:
            raise _conflict(f"{kind} {entry.name!r} is listed twice")
        listed[entry.name] = entry
    return listed


def _stated_tensor(kind: str, entry: Any) -> Tensor:
    datatype = datatype_of(f"{kind} {entry.name!r}", entry.data_type)
    required = not getattr(entry, "optional", False)
    return Tensor(entry.name, datatype, datatype, None, required, is_binary=True)


def _narrowed(
    kind: str, entries: Mapping[str, Any], tensors: Mapping[str, Tensor], batch_axis: Shape, folder: Path | None
) -> dict[str, Tensor]:
    """The listed tensors, with their labels if a `folder` holds them."""
    narrowed = {}
    for name, entry in entries.items():
        narrowed[name] = _narrow(f"{kind} {name!r}", tensors[name], entry, batch_axis)
        if folder is not None and entry.label_filename:
            narrowed[name] = replace(narrowed[name], labels=_read_labels(folder / entry.label_filename))
    return narrowed


def _narrow(place: str, tensor: Tensor, entry: Any, batch_axis: Shape) -> Tensor:
    check_type(place, tensor, entry.data_type)
    if not entry.dims:
        return tensor
    shape, reshaped = (*batch_axis, *entry.dims), (*batch_axis, *_model_dims(entry))
    if min((*shape, *reshaped)) < -1 or _volume(shape) != _volume(reshaped):
        raise _conflict(f"{place} cannot have dims {list(entry.dims)} and be reshaped to {list(reshaped)}")
    model_shape = _model_shape(entry, batch_axis, tensor.shape)
    if model_shape is None:
        note = " with the batch axis that max_batch_size adds" if batch_axis else ""
        raise _conflict(f"{place} has shape {list(tensor.shape or ())}, but its dims give {list(reshaped)}{note}")
    if model_shape != shape:
        return replace(tensor, shape=shape, model_shape=model_shape)
    declared = shape if tensor.shape is None else tensor.shape
    return replace(tensor, shape=(*batch_axis, *map(max, entry.dims, declared[len(batch_axis) :])))


def _model_dims(entry: Any) -> Shape:
    return tuple(entry.reshape.shape if entry.HasField("reshape") else entry.dims)


def _model_shape(entry: Any, batch_axis: Shape, declared: Shape | None) -> Shape | None:
    """The shape that an entry gives the graph's tensor, or None if that contradicts the declared one."""
    shape = (*batch_axis, *_model_dims(entry))
    if declared is None:
        return shape
    if declared == () and set(shape) == {1}:  # Triton's way to write a scalar.
        return ()
    return shape if agree(shape, declared) else None


def _volume(shape: Shape) -> tuple[int, int]:
    return shape.count(-1), abs(math.prod(shape))


def _read_labels(path: Path) -> tuple[str, ...]:
    """A label for each line. A blank line is a class that has none."""
    try:
        return tuple(line.rstrip() for line in read_text(path).rstrip().split("\n"))
    except FoxfireError as error:
        raise error.within(f"label file {path.name!r}") from None
