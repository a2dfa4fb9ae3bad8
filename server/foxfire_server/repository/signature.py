"""A model's inputs and outputs as Open Inference clients see them: the graph's types, narrowed by config.pbtxt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from foxfire.dtypes import Array, ValueSpec, ValueType
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire_proto.open_inference import messages
from foxfire_server.repository.config import Config

# The protocol's name for each TensorProto element type that it can carry.
DATATYPES = {
    **{1: "FP32", 2: "UINT8", 3: "INT8", 4: "UINT16", 5: "INT16", 6: "INT32", 7: "INT64", 8: "BYTES"},
    **{9: "BOOL", 10: "FP16", 11: "FP64", 12: "UINT32", 13: "UINT64", 16: "BF16"},
}
CODES = {name: code for code, name in DATATYPES.items()}
_CONFIG_TYPES = messages.ModelInput.DESCRIPTOR.fields_by_name["data_type"].enum_type

Shape = tuple[int, ...]  # -1 stands for any size.


@dataclass(frozen=True)
class Tensor:
    """`shape` is the client's and `model_shape` the graph's, if config.pbtxt reshapes; both have the batch axis.

    `datatype` is None for a value with no wire form. `classes` are the keys of a ZipMap output.
    """

    name: str
    onnx_type: str
    datatype: str | None
    shape: Shape | None
    required: bool = True
    model_shape: Shape | None = None
    labels: tuple[str, ...] = ()
    classes: tuple[int | str, ...] | None = None

    @property
    def travels(self) -> bool:
        """An output that declares no type is given the benefit of the doubt."""
        return self.datatype is not None or self.onnx_type == str(ValueType())


@dataclass(frozen=True)
class Signature:
    """`batched` says that the first axis counts rows. `max_rows` is config.pbtxt's max_batch_size, or 0."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    batched: bool
    max_rows: int


def fits(shape: Sequence[int], pattern: Shape | None) -> bool:
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(want in (-1, got) for got, want in zip(shape, pattern, strict=True))


def reshape(array: Array, source: Shape, target: Shape) -> Array:
    """Apply a config.pbtxt `reshape`: the variable sizes of `source` fill those of `target`, in order."""
    if not fits(array.shape, source):
        raise FoxfireError(Status.MISMATCHING_SHAPE, f"expected shape {list(source)}, got {list(array.shape)}")
    sizes = (size for size, dim in zip(array.shape, source, strict=True) if dim == -1)
    return array.reshape([next(sizes) if dim == -1 else dim for dim in target])


def describe(function: Function, config: Config, folder: Path | None) -> Signature:
    inputs = {spec.name: _tensor(spec) for spec in function.inputs}
    outputs = {
        spec.name: _as_table(_tensor(spec), value)
        for spec, value in zip(function.outputs, function.graph.outputs, strict=True)
    }
    batch_axis = (-1,) if config.max_batch_size else ()
    if config.input or config.output or batch_axis:
        batched = bool(batch_axis)
    else:
        batched = _looks_batched([each for each in inputs.values() if each.required], list(outputs.values()))
    inputs |= _narrow("input", inputs, config.input, batch_axis)
    outputs = _narrow("output", outputs, config.output, batch_axis) or outputs
    for entry in config.output:
        if entry.label_filename and folder is not None:
            outputs[entry.name] = replace(outputs[entry.name], labels=_read_labels(folder / entry.label_filename))
    for each in inputs.values():
        if batch_axis and each.required and each.shape is not None and each.shape[:1] != (-1,):
            raise _conflict(f"max_batch_size needs a variable first axis, but {each.name!r} is {list(each.shape)}")
    return Signature(inputs, outputs, batched, config.max_batch_size)


def _conflict(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, f"the configuration does not fit the model: {message}")


def _tensor(spec: ValueSpec) -> Tensor:
    declared = spec.declared
    datatype = DATATYPES.get(declared.code) if declared.kind == "tensor" else None
    shape = None if declared.shape is None else tuple(dim if isinstance(dim, int) else -1 for dim in declared.shape)
    return Tensor(spec.name, spec.type, datatype, shape, spec.required)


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


def _looks_batched(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Triton's guess for a model without a configuration. It shapes metadata only, and never decides on merging."""
    shapes = [each.shape or () for each in (*inputs, *outputs)]
    return all(shape[:1] == (-1,) for shape in shapes) and min(map(len, shapes[: len(inputs)]), default=0) > 1


def _narrow(kind: str, tensors: dict[str, Tensor], entries: Sequence[Any], batch_axis: Shape) -> dict[str, Tensor]:
    narrowed: dict[str, Tensor] = {}
    for entry in entries:
        if entry.name not in tensors:
            raise _conflict(f"it has no {kind} {entry.name!r}, only {', '.join(map(repr, tensors))}")
        if entry.name in narrowed:
            raise _conflict(f"{kind} {entry.name!r} is listed twice")
        narrowed[entry.name] = _apply(f"{kind} {entry.name!r}", tensors[entry.name], entry, batch_axis)
    return narrowed


def _apply(place: str, tensor: Tensor, entry: Any, batch_axis: Shape) -> Tensor:
    if entry.data_type and entry.data_type != _config_type(tensor):
        given = getattr(_CONFIG_TYPES.values_by_number.get(entry.data_type), "name", entry.data_type)
        raise _conflict(f"{place} is {tensor.onnx_type}, not {given}")
    if not entry.dims:
        return tensor
    shape = inner = (*batch_axis, *entry.dims)
    if entry.HasField("reshape"):
        inner = (*batch_axis, *entry.reshape.shape)
    if min((*shape, *inner)) < -1 or _volume(shape) != _volume(inner):
        raise _conflict(f"{place} cannot have dims {list(entry.dims)} and be reshaped to {list(inner)}")
    declared = inner if tensor.shape is None else tensor.shape
    if len(inner) != len(declared) or any(-1 not in pair and pair[0] != pair[1] for pair in zip(inner, declared)):  # noqa: B905
        note = " with the batch axis that max_batch_size adds" if batch_axis else ""
        raise _conflict(f"{place} has shape {list(declared)}, but its dims give {list(inner)}{note}")
    if shape != inner:
        return replace(tensor, shape=shape, model_shape=inner)
    return replace(tensor, shape=(*batch_axis, *map(max, shape[len(batch_axis) :], declared[len(batch_axis) :])))


def _volume(shape: Shape) -> tuple[int, int]:
    return shape.count(-1), abs(math.prod(shape))


def _read_labels(path: Path) -> tuple[str, ...]:
    try:
        return tuple(path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n"))
    except UnicodeDecodeError as error:
        raise FoxfireError(Status.INVALID_PROPERTY, f"label file {path.name!r} is not UTF-8: {error}") from None


def _config_type(tensor: Tensor) -> int:
    return int(_CONFIG_TYPES.values_by_name[f"TYPE_{tensor.datatype or 'INVALID'}".replace("BYTES", "STRING")].number)


def complete(config: Config, signature: Signature) -> None:
    """List in a configuration every tensor that has a wire form, as the ModelConfig call reports them."""
    for entries, tensors in ((config.input, signature.inputs), (config.output, signature.outputs)):
        listed = {entry.name: entry for entry in entries}
        for tensor in tensors.values():
            if tensor.datatype is not None:
                entry = listed[tensor.name] if tensor.name in listed else entries.add(name=tensor.name)
                entry.data_type = _config_type(tensor)
                entry.dims[:] = (-1,) if tensor.shape is None else tensor.shape[signature.batched :]
                if not tensor.required:
                    entry.optional = True
