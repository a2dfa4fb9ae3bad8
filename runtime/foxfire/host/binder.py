"""Checks a request's inputs and output names against a model's declarations."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from foxfire.dtypes import Array, Value, ValueSpec, ValueType, describe_tensor, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.limits import LIMITS, check_tensor_size
from foxfire.values import DeviceTensor, Tensor

_STRING = 8
_NAMES_SHOWN = 12
_ONLY_TEXT = frozenset([str])


class Binder:
    def __init__(
        self, inputs: Sequence[ValueSpec], outputs: Sequence[ValueSpec], defaults: Mapping[str, Value]
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self._inputs = {spec.name: spec.declared for spec in inputs}
        self._outputs = dict.fromkeys(spec.name for spec in outputs)
        self._listed_outputs = tuple(self._outputs)
        optional = [spec.name for spec in inputs if spec.declared.kind == "optional"]
        self._defaults: dict[str, Value] = {**dict.fromkeys(optional), **defaults}
        # The type and shape of the last array that each input took as it was. The next is seldom different.
        self._accepted: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}

    def hide(self, names: Collection[str]) -> None:
        """Leave these inputs and outputs out of the lists. They can still be given, or asked for, by name."""
        self.inputs = tuple(spec for spec in self.inputs if spec.name not in names)
        self.outputs = tuple(spec for spec in self.outputs if spec.name not in names)
        self._listed_outputs = tuple(spec.name for spec in self.outputs)

    def bind_inputs(self, given: Mapping[str, Any]) -> dict[str, Value]:
        """Every input of the model, in the form that backends expect."""
        if not isinstance(given, (dict, Mapping)):
            message = f"inputs must be a dict from names to values, got {type(given).__name__}"
            raise FoxfireError(Status.INVALID_VALUE, message)
        bound: dict[str, Value] = self._defaults.copy()
        for name, value in given.items():
            bound[name] = self.bind_input(name, value)
        if len(bound) < len(self._inputs):
            missing = [name for name in self._inputs if name not in bound]
            subject = "input {} is" if len(missing) == 1 else "inputs {} are"
            raise FoxfireError(Status.UNIDENTIFIED_NAME, f"{subject.format(list_names(missing))} missing")
        return bound

    def bind_input(self, name: str, value: Any) -> Any:
        if type(value) is np.ndarray and self._accepted.get(name) == (dtype := value.dtype, value.shape):
            flags = value.flags
            is_usable = flags.c_contiguous and flags.aligned and value.nbytes <= LIMITS.max_tensor_bytes
            if is_usable and (not dtype.hasobject or _ONLY_TEXT.issuperset(map(type, value.flat))):
                return value
        if name not in self._inputs:
            raise _unknown("input", name, self._inputs)
        try:
            bound = conform(value, self._inputs[name])
        except FoxfireError as error:
            raise error.within(f"input {name!r}") from None
        if bound is value and type(value) is np.ndarray:
            self._accepted[name] = value.dtype, value.shape
        return bound

    def bind_outputs(self, names: Sequence[str] | None) -> tuple[str, ...]:
        """The names asked for, once each; all of them if none is."""
        if not names:
            return self._listed_outputs
        if isinstance(names, str):
            raise FoxfireError(Status.INVALID_NAME, f"outputs must be a list of names, such as [{names!r}]")
        for name in names:
            if not isinstance(name, str) or name not in self._outputs:
                raise _unknown("output", name, self._outputs)
        return tuple(dict.fromkeys(names))

    def explain(self, error: FoxfireError, inputs: Mapping[str, Value]) -> FoxfireError:
        """Add to a failure over shapes that the inputs disagree on a named dimension, if they do.

        Binding allows that, because exporters give one name to dimensions that differ.
        """
        if error.status != Status.MISMATCHING_SHAPE:
            return error
        first: dict[str, tuple[str, int]] = {}
        for name, declared in self._inputs.items():
            for dim, size in zip(declared.shape or (), getattr(inputs[name], "shape", ()), strict=False):
                if isinstance(dim, str) and first.setdefault(dim, (name, size))[1] != size:
                    hint = f"dimension {dim!r} is {first[dim][1]} in input {first[dim][0]!r} but {size} in {name!r}"
                    return FoxfireError(error.status, f"{error.message}; {hint}")
        return error


def list_names(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more if names else "none"


def _unknown(kind: str, name: object, known: Iterable[str]) -> FoxfireError:
    message = f"the model has no {kind} {name!r:.200}; its {kind}s are {list_names(known)}"
    return FoxfireError(Status.INVALID_NAME, message)


def conform(value: Any, declared: ValueType) -> Any:
    """`value` in the form that backends expect of the `declared` type. A device tensor stays where it is."""
    if declared.kind == "tensor":
        return _tensor(value, declared)
    element = declared.element or ValueType()
    if declared.kind == "optional":
        return None if value is None else conform(value, element)
    if declared.kind == "sequence" and isinstance(value, list | tuple):
        # The elements of a sequence may differ in shape, whatever shape is declared for them.
        shapeless = ValueType(element.kind, element.code, None, element.element)
        return [conform(item, shapeless) for item in value]
    if declared.kind == "map" and isinstance(value, Mapping):
        keys = _tensor(list(value), ValueType(code=declared.code)).tolist()
        for item in value.values():
            conform(item, ValueType(element.kind, element.code, None, element.element))
        return dict(zip(keys, value.values(), strict=True))
    raise FoxfireError(Status.MISMATCHING_DATATYPE, f"expected {declared}, got {type(value).__name__}")


def _tensor(value: Any, declared: ValueType) -> Any:
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, DeviceTensor):
        if declared.code and value.dtype != numpy_type(declared.code):
            raise _mismatch(Status.MISMATCHING_DATATYPE, declared, value)
        _check_shape(value, declared)
        return value
    elif not declared.code and (value is None or isinstance(value, list | dict)):
        return value  # Nothing is declared, so it need not be a tensor.
    else:
        array = _to_array(value, declared)
    if array.nbytes > LIMITS.max_tensor_bytes:
        check_tensor_size(array.shape, array.itemsize)
    if declared.code == _STRING:
        array = _strings(array, declared)
    elif declared.code and array.dtype != numpy_type(declared.code):
        if array.dtype.newbyteorder() != numpy_type(declared.code):
            raise _mismatch(Status.MISMATCHING_DATATYPE, declared, array)
        array = array.astype(numpy_type(declared.code))
    _check_shape(array, declared)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def _check_shape(tensor: Tensor, declared: ValueType) -> None:
    if declared.shape is not None:
        shape = tensor.shape
        if len(shape) != len(declared.shape):
            raise _mismatch(Status.MISMATCHING_SHAPE, declared, tensor)
        for dim, size in zip(declared.shape, shape, strict=True):
            if dim != size and isinstance(dim, int):
                raise _mismatch(Status.MISMATCHING_SHAPE, declared, tensor)


def _to_array(value: Any, declared: ValueType) -> Array:
    """What has an element type keeps it. Python's own numbers take the declared one, if their values fit it."""
    expected = describe_tensor(declared.code, declared.shape)
    if not hasattr(value, "__array__") and not isinstance(value, list | tuple | int | float | complex | str | bytes):
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"expected {expected}, got {type(value).__name__}")
    try:
        array = np.asarray(value, dtype=object if declared.code == _STRING else None)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = "its rows differ in length" if isinstance(value, list | tuple) else str(error).partition("\n")[0]
        message = f"expected {expected}, got a {type(value).__name__} that is not a tensor: {cause}"
        raise FoxfireError(Status.MISMATCHING_SHAPE, message) from None
    if hasattr(value, "__array__") or declared.code in (0, _STRING):
        return array
    if array.dtype.kind in "OUS":
        for item in np.asarray(value, object).flat:
            if not isinstance(item, Number):
                message = f"expected {expected}, and {item!r:.80} is not a number"
                raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
    if array.dtype.kind not in "biufc":
        return array
    dtype = numpy_type(declared.code)
    if array.dtype.kind == "c" and dtype.kind != "c":
        return array
    if array.dtype.kind == "f" and dtype.kind in "iu":  # NumPy may have rounded large integers to float64.
        with suppress(OverflowError, ValueError):
            items = np.asarray(value, object)
            if np.array_equal(exact := items.astype(dtype), items):
                return exact
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    rounds = "float" in dtype.name or dtype.kind == "c"
    return converted if rounds or np.array_equal(converted, array) else array


def _strings(array: Array, declared: ValueType) -> Array:
    if array.dtype.kind not in "OUST":
        raise _mismatch(Status.MISMATCHING_DATATYPE, declared, array)
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if array.dtype.kind == "O" and kinds <= {str}:
        return array
    if not all(issubclass(kind, str | bytes) for kind in kinds):
        raise _mismatch(Status.MISMATCHING_DATATYPE, declared, array)
    texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item) for item in items]
    return np.array(texts, dtype=object).reshape(array.shape)


def _mismatch(status: Status, declared: ValueType, array: Tensor) -> FoxfireError:
    name = "string" if declared.code == _STRING and status == Status.MISMATCHING_SHAPE else array.dtype.name
    got = f"{name}[{','.join(map(str, array.shape))}]"
    return FoxfireError(status, f"expected {describe_tensor(declared.code, declared.shape)}, got {got}")
