"""Checks a node against its operator's schema, and works out the types of its outputs."""

import functools
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from foxfire.dtypes import ValueType, numpy_type
from foxfire.errors import FoxfireError, Status

_Option = onnx.defs.OpSchema.FormalParameterOption
_TENSOR_TYPES = {f"tensor({each.name.lower()})": each for each in ir.DataType}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_FLOAT_BY_DEFAULT = {"RandomNormal", "RandomUniform", "HannWindow", "HammingWindow", "BlackmanWindow"}
_LIKE_FIRST_INPUT = {"RandomNormalLike", "RandomUniformLike", "EyeLike", "Bernoulli"}


@dataclass(frozen=True)
class _Parameter:
    name: str
    variable: str | None  # Parameters that share a variable must have one type.
    types: frozenset[str]
    required: bool


@dataclass(frozen=True)
class Schema:
    """An operator's schema, copied out of C++ once."""

    source: onnx.defs.OpSchema
    inputs: tuple[_Parameter, ...]
    outputs: tuple[_Parameter, ...]
    input_counts: range
    output_counts: range
    attributes: dict[str, int]
    required_attributes: tuple[str, ...]
    variadic_output: bool


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    try:
        source = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None
    allowed = {each.type_param_str: frozenset(each.allowed_type_strs) for each in source.type_constraints}

    def parameter(formal: onnx.defs.OpSchema.FormalParameter) -> _Parameter:
        types = allowed.get(formal.type_str, frozenset([formal.type_str]))
        variable = formal.type_str if formal.is_homogeneous else None
        required = formal.option != _Option.Optional
        return _Parameter(formal.name, variable, frozenset(each.replace(" ", "") for each in types), required)

    return Schema(
        source,
        tuple(map(parameter, source.inputs)),
        tuple(map(parameter, source.outputs)),
        range(source.min_input, source.max_input + 1),
        range(source.min_output, source.max_output + 1),
        {name: int(each.type) for name, each in source.attributes.items()},  # type: ignore[call-overload]
        tuple(name for name, each in source.attributes.items() if each.required),
        any(each.option == _Option.Variadic for each in source.outputs),
    )


def value_type(declared: ir.TypeProtocol | None, shape: ir.Shape | None = None) -> ValueType:
    """An IR type in the form that inputs and outputs publish."""
    if isinstance(declared, MapType):
        return ValueType("map", int(declared.key), element=value_type(declared.elem_type))
    if isinstance(declared, ir.SequenceType):
        return ValueType("sequence", element=value_type(declared.elem_type, shape))
    if isinstance(declared, ir.OptionalType):
        return ValueType("optional", element=value_type(declared.elem_type, shape))
    dims = None if shape is None else tuple(dim if isinstance(dim, int) else dim.value for dim in shape)
    return ValueType("tensor", 0 if declared is None else int(declared.dtype or 0), dims)


@dataclass(unsafe_hash=True)
class MapType:
    """The type of a map, which onnx-ir lacks."""

    key: ir.DataType
    elem_type: ir.TypeProtocol
    denotation: str | None = None

    @property
    def dtype(self) -> ir.DataType | None:
        return self.elem_type.dtype


def spell(declared: ir.TypeProtocol) -> str:
    """A type as schemas write it."""
    if isinstance(declared, ir.TensorType):
        return f"tensor({declared.dtype.name.lower()})"
    return str(value_type(declared))


def check_node(node: ir.Node, opset: int) -> None:
    """Raise if the node breaks its schema; otherwise give its outputs the types that follow from its inputs."""
    schema = find_schema(node.domain, node.op_type, opset)
    if schema is None:
        return
    _check_count("inputs", len(node.inputs), schema.input_counts)
    _check_count("outputs", len(node.outputs), schema.output_counts)
    _check_attributes(node, schema, opset)
    bound = _bind_inputs(node, schema, opset)
    for index, value in enumerate(node.outputs):
        formal = schema.outputs[min(index, len(schema.outputs) - 1)]
        found = bound.get(formal.variable) or _only_type(formal) or _special_type(node, index)
        if found is None:
            continue
        if isinstance(found, ir.TensorType) and spell(found) not in formal.types:
            message = f"output {formal.name} cannot be {spell(found)} in opset {opset}"
            raise FoxfireError(Status.UNSUPPORTED_DATATYPE, message)
        value.type = found


def _check_count(what: str, count: int, allowed: range) -> None:
    if count not in allowed:
        most = "" if len(allowed) == 1 else " or more" if len(allowed) > 1000 else f" to {allowed[-1]}"
        raise FoxfireError(Status.INVALID_MODEL, f"expected {allowed[0]}{most} {what}, got {count}")


def _check_attributes(node: ir.Node, schema: Schema, opset: int) -> None:
    for name, attribute in node.attributes.items():
        if name not in schema.attributes:
            raise FoxfireError(Status.UNSUPPORTED_ATTRIBUTE, f"there is no attribute {name!r} in opset {opset}")
        if attribute.type != schema.attributes[name]:
            expected = ir.AttributeType(schema.attributes[name]).name
            message = f"attribute {name!r}: expected {expected}, got {attribute.type.name}"
            raise FoxfireError(Status.INVALID_MODEL, message)
    for name in schema.required_attributes:
        if name not in node.attributes:
            raise FoxfireError(Status.INVALID_MODEL, f"the required attribute {name!r} is missing")


def _bind_inputs(node: ir.Node, schema: Schema, opset: int) -> dict[str | None, ir.TypeProtocol]:
    bound: dict[str | None, ir.TypeProtocol] = {}
    for index, value in enumerate(node.inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        if value is None:
            if formal.required:
                raise FoxfireError(Status.INVALID_MODEL, f"the required input {formal.name} is missing")
        elif value.type is not None:
            got = spell(value.type)
            # Schemas spell the values of a map in more than one way.
            if got not in formal.types and not ("map(" in got and any("map(" in each for each in formal.types)):
                message = f"input {value.name!r} is {got}, which {formal.name} cannot be in opset {opset}"
                raise FoxfireError(Status.UNSUPPORTED_DATATYPE, message)
            if formal.variable and (expected := spell(bound.setdefault(formal.variable, value.type))) != got:
                message = f"input {value.name!r}: expected {expected} like the inputs before it, got {got}"
                raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
    return bound


def _only_type(formal: _Parameter) -> ir.TypeProtocol | None:
    dtype = _TENSOR_TYPES.get(next(iter(formal.types))) if len(formal.types) == 1 else None
    return None if dtype is None else ir.TensorType(dtype)


def tensor_type(code: int) -> ir.TensorType:
    numpy_type(code)  # Refuses an unknown code.
    return ir.TensorType(ir.DataType(code))


def _special_type(node: ir.Node, index: int) -> ir.TypeProtocol | None:
    """The output types that a schema's constraints leave open. None stands for unknown."""
    attributes, op_type = node.attributes, node.op_type
    first, second = ([None if value is None else value.type for value in node.inputs[:2]] + [None, None])[:2]
    if op_type == "SequenceEmpty":
        return ir.SequenceType(tensor_type(attributes.get_int("dtype", 1)))
    for name in _TYPE_ATTRIBUTES:
        if name in attributes and attributes[name].type == ir.AttributeType.INT and attributes[name].value:
            return tensor_type(attributes[name].value)
    if op_type in _FLOAT_BY_DEFAULT:
        return tensor_type(ir.DataType.FLOAT)
    if op_type in _LIKE_FIRST_INPUT:
        return first
    match op_type:
        case "ConstantOfShape":
            return tensor_type(attributes["value"].value.dtype if "value" in attributes else ir.DataType.FLOAT)
        case "QuantizeLinear" if len(node.inputs) < 3 or node.inputs[2] is None:
            return tensor_type(ir.DataType.UINT8)
        case "DequantizeLinear":
            return second
        case "SequenceConstruct" | "SplitToSequence" if first is not None:
            return ir.SequenceType(first)
        case "Optional" if first is not None:
            return ir.OptionalType(first)
        case "SequenceAt" | "ConcatFromSequence" if isinstance(first, ir.SequenceType):
            return first.elem_type
        case "OptionalGetElement":
            return first.elem_type if isinstance(first, ir.OptionalType) else first
        case "If" | "Loop" | "Scan":
            return _body_type(node, index)
    return None


def _body_type(node: ir.Node, index: int) -> ir.TypeProtocol | None:
    skipped = 1 if node.op_type == "Loop" else 0  # The body's first output is the condition.
    types = []
    for name in ("then_branch", "else_branch") if node.op_type == "If" else ("body",):
        outputs = node.attributes[name].value.outputs
        if len(outputs) - skipped != len(node.outputs):
            message = f"{name}: expected {len(node.outputs) + skipped} outputs, got {len(outputs)}"
            raise FoxfireError(Status.INVALID_MODEL, message)
        types.append(outputs[index + skipped].type)
    if all(isinstance(each, ir.TensorType) for each in types) and types[0] != types[-1]:
        message = f"output {index} is {spell(types[0])} in one branch and {spell(types[1])} in the other"
        raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
    return types[0] if types[0] == types[-1] else None
