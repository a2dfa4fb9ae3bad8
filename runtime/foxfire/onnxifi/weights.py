"""Gives a model the weights that come as descriptors."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from foxfire.descriptors import Descriptor, Inputs, as_inputs, code_of
from foxfire.dtypes import Array, ValueSpec, ValueType
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, all_graphs, make_constant, publish
from foxfire.graph.protobuf.formats import check_model_size
from foxfire.graph.tensors import AbsentTensor, constant_tensor
from foxfire.host.binder import Binder, list_names
from foxfire.onnxifi.binding import convert_input
from foxfire.onnxifi.quantized import consumed_as


def supply_weights(function: Function, weights: Inputs, *, copy: bool) -> Function:
    """Finish a model that has just been loaded. A weight names a tensor that was left out, or an input."""
    places = _places(function)
    promised: dict[str, Descriptor] = {}
    supplied: set[str] = set()
    total_bytes = 0
    for weight in as_inputs(weights):
        if weight.name in supplied or (weight.offline and weight.name in promised):
            raise FoxfireError(Status.INVALID_NAME, f"weight {weight.name!r} is given twice")
        if weight.name not in places:
            message = f"weight {weight.name!r:.200} is neither an input of the model nor a tensor that it leaves out"
            raise FoxfireError(Status.INVALID_NAME, message)
        if weight.offline:
            if weight.value is not None:
                raise FoxfireError(Status.INVALID_VALUE, f"weight {weight.name!r} is offline, but has data")
            promised[weight.name] = weight
            continue
        _check_promise(promised.pop(weight.name, None), weight)
        for value, declared in places[weight.name]:
            array = _conform(weight, value, declared)
            total_bytes += array.nbytes
            check_model_size(total_bytes)
            _fill(value, array.copy() if copy else array)
        supplied.add(weight.name)
    if promised:
        raise FoxfireError(Status.UNIDENTIFIED_NAME, f"offline weights were never delivered: {list_names(promised)}")
    for value in _absent(function):
        assert value.const_value is not None
        value.const_value.numpy()  # Raises, and says why it is absent.
    inputs = [value for value in function.graph.inputs if value.const_value is None]
    function.graph.inputs.clear()
    function.graph.inputs.extend(inputs)
    return publish(function.model, function.defaults)


def _absent(function: Function) -> Iterator[ir.Value]:
    for root in (function.graph, *(each.graph for each in function.model.functions.values())):
        for graph in all_graphs(root):
            yield from (each for each in graph.initializers.values() if isinstance(each.const_value, AbsentTensor))


def _places(function: Function) -> dict[str, list[tuple[ir.Value, ValueType]]]:
    places: dict[str, list[tuple[ir.Value, ValueType]]] = {}
    for value in _absent(function):
        tensor = value.const_value
        assert isinstance(tensor, AbsentTensor)
        places.setdefault(tensor.key, []).append((value, ValueType("tensor", tensor.dtype, tensor.shape.numpy())))
    for value, spec in zip(function.graph.inputs, function.inputs, strict=True):
        if spec.declared.kind == "tensor":
            places.setdefault(spec.name, [(value, spec.declared)])
    return places


def _check_promise(promise: Descriptor | None, weight: Descriptor) -> None:
    if promise is None:
        return
    message = f"weight {weight.name!r} does not have the type and shape of its offline descriptor"
    if code_of(promise) not in (0, code_of(weight)):
        raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
    if promise.shape is not None and tuple(promise.shape) != np.shape(weight.value):
        raise FoxfireError(Status.MISMATCHING_SHAPE, message)


def _conform(weight: Descriptor, value: ir.Value, declared: ValueType) -> Array:
    """A weight binds by the rules of an input."""
    try:
        converted = convert_input(weight, declared, weight.quantization and consumed_as(value))
    except FoxfireError as error:
        raise error.within(f"weight {weight.name!r}") from None
    try:
        bound = Binder([ValueSpec(weight.name, declared)], (), {}).bind_inputs({weight.name: converted})
    except FoxfireError as error:
        raise FoxfireError(error.status, "weight" + error.message.removeprefix("input")) from None
    return np.asarray(bound[weight.name])


def _fill(value: ir.Value, array: Array) -> None:
    assert isinstance(value.graph, ir.Graph)
    make_constant(value, constant_tensor(array), value.graph)
