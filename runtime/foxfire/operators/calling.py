"""Joins a node to its kernel."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.cache.restoring import REDUCTION
from foxfire.dtypes import Value, describe
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import place
from foxfire.graph.schemas import find_schema, value_type
from foxfire.operators.record import Kernel, operator_of

Subgraph = Callable[..., list[Value]]

# What NumPy and Python raise when a kernel is given tensors or attributes that make no sense together.
_STATUSES: dict[type[Exception], Status] = {
    MemoryError: Status.NO_SYSTEM_MEMORY,
    np.exceptions.AxisError: Status.INVALID_SHAPE,
    NotImplementedError: Status.UNSUPPORTED_ATTRIBUTE,
    LookupError: Status.INVALID_VALUE,
    ArithmeticError: Status.INVALID_VALUE,
    ValueError: Status.INVALID_VALUE,
    TypeError: Status.MISMATCHING_DATATYPE,
    AttributeError: Status.MISMATCHING_DATATYPE,
}
_FAULTS: tuple[type[Exception], ...] = (FoxfireError, *_STATUSES)
_SHAPE_WORDS = ("shape", "broadcast", "dimension", "unpack")


def kernel_for(node: ir.Node, opset: int) -> Kernel:
    """The node's kernel. The error, if there is none, does not name the node."""
    if found := operator_of(node).kernel(opset):
        return found
    operator = f"operator {node.op_type!r} of domain {node.domain or 'ai.onnx'!r}"
    if find_schema(node.domain, node.op_type, opset):
        raise FoxfireError(Status.UNSUPPORTED_OPERATOR, f"{operator} has no kernel for opset {opset}")
    if find_schema(node.domain, node.op_type, 2**31 - 1):
        raise FoxfireError(Status.UNSUPPORTED_OPERATOR, f"{operator} is newer than the model's opset {opset}")
    raise FoxfireError(Status.UNSUPPORTED_OPERATOR, f"unknown {operator}")


def bind(node: ir.Node, opset: int, subgraphs: Mapping[str, Subgraph] | None = None) -> Callable[..., list[Value]]:
    """The function from a node's inputs (None where one is left out) to its outputs. It keeps no part of the graph.

    Subgraphs that depend on the run are left out of `subgraphs`, and passed to each call by keyword.
    """
    where, count = place(node), len(node.outputs)
    try:
        function = _quiet(prepare(node, opset, subgraphs or {}))
    except FoxfireError as error:
        raise error.within(where) from None

    def call(*inputs: Value, **bodies: Subgraph) -> list[Value]:
        try:
            result = function(*inputs, **bodies)
        except _FAULTS as error:
            if isinstance(error, FoxfireError) and error.status in (Status.CANCELLED, Status.DEADLINE_EXCEEDED):
                raise
            given = ", ".join(map(describe, inputs[:8])) + ", ..." * (len(inputs) > 8)
            fault = _as_fault(error)
            raise FoxfireError(fault.status, f"{where}: {fault.message}; the inputs are {given or 'none'}") from error
        if count == 1 and type(result) in (np.ndarray, list):
            return [result]
        results = result[:count] if isinstance(result, tuple) else (result,)[:count]
        if len(results) < count:
            raise FoxfireError(Status.INVALID_MODEL, f"{where}: it has {count} outputs, but computes {len(results)}")
        return [each if type(each) is np.ndarray else _as_value(each) for each in results]

    return call


def _quiet(kernel: Callable[..., Any]) -> Callable[..., Any]:
    quiet = np.errstate(all="ignore")(kernel)
    vars(quiet)[REDUCTION] = _quiet, (kernel,)
    return quiet


def prepare(node: ir.Node, opset: int, subgraphs: Mapping[str, Subgraph]) -> Callable[..., Any]:
    """The node's kernel with its attributes applied. Errors do not name the node."""
    record, kernel = operator_of(node), kernel_for(node, opset)
    signature = _signature(kernel)
    attributes = {name: _decode(each) for name, each in node.attributes.items()} | dict(subgraphs)
    for keyword, group in record.attributes.items():
        names = [each.name for each in dataclasses.fields(group) if each.name in attributes]
        attributes[keyword] = group(**{name: attributes.pop(name) for name in names})
    if "output_count" in signature.parameters:
        attributes["output_count"] = len(node.outputs)
    _check_call(signature, None if record.factory else len(node.inputs), attributes)
    late = [name for name, each in attributes.items() if isinstance(each, ir.Graph)]
    for name in late:
        del attributes[name]
    if not record.factory:
        return functools.partial(kernel, **attributes)
    if late:
        return lambda *inputs, **bodies: kernel(**attributes, **bodies)(*inputs)
    try:
        with np.errstate(all="ignore"):
            return kernel(**attributes)
    except FoxfireError:
        raise
    except _FAULTS as error:
        raise FoxfireError(Status.UNSUPPORTED_ATTRIBUTE, _as_fault(error).message) from error


_signature = functools.lru_cache(maxsize=2048)(inspect.signature)


def _check_call(signature: inspect.Signature, input_count: int | None, attributes: Mapping[str, object]) -> None:
    parameters = signature.parameters.values()
    if not any(each.kind == each.VAR_KEYWORD for each in parameters):
        for name in attributes.keys() - signature.parameters.keys():
            raise FoxfireError(Status.UNSUPPORTED_ATTRIBUTE, f"attribute {name!r} is not supported")
    try:
        signature.bind(*[None] * (input_count or 0), **attributes)
    except TypeError as error:
        raise FoxfireError(
            Status.INVALID_MODEL, f"its inputs and attributes do not fit the operator: {error}"
        ) from None


def _decode(attribute: ir.Attr) -> Any:
    match attribute.type:
        case ir.AttributeType.TENSOR:
            return attribute.value.numpy()
        case ir.AttributeType.TENSORS:
            return [each.numpy() for each in attribute.value]
        case ir.AttributeType.TYPE_PROTO:
            return value_type(attribute.value.type, attribute.value.shape)
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


def _as_value(result: Any) -> Value:
    """NumPy returns a scalar where ONNX has a tensor of rank 0."""
    if result is None or isinstance(result, list | dict):
        return result
    return np.array(result, object) if isinstance(result, str) else np.asarray(result)


def _as_fault(error: Exception) -> FoxfireError:
    if isinstance(error, FoxfireError):
        return error
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    message = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, KeyError):
        message = f"{message} is not a known value"
    elif isinstance(error, ValueError) and any(word in message for word in _SHAPE_WORDS):
        status = Status.MISMATCHING_SHAPE
    return FoxfireError(status, message)
