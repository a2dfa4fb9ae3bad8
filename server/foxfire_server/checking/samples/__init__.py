"""Made-up inputs that fit a model, for warming up, timing and comparing."""

from collections.abc import Mapping, Sequence

import numpy as np

from foxfire.analysis.free_axes import declared_shape, free_axes
from foxfire.dtypes import Array, Value, ValueType, describe_tensor, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.limits import check_tensor_size
from foxfire_server.checking.samples.sizes import choose_sizes


def sample_inputs(
    function: Function,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
) -> dict[str, Value]:
    """A seeded value for each required input. `shapes` goes by input name, and `dims` by dimension name.

    A model may well refuse them: its declared types do not say which values and sizes make sense.
    """
    specs, shapes, dims = function.inputs, shapes or {}, dims or {}
    _check_names("input", shapes, [spec.name for spec in specs])
    _check_names("dimension", dims, [name for name in free_axes(function).values() if name])
    choice = choose_sizes(function, shapes, dims)
    rng = np.random.default_rng(0)
    inputs = {}
    for spec in specs:
        if spec.required or spec.name in shapes:
            shape = shapes.get(spec.name)
            if shape is None and (declared := declared_shape(spec)) is not None:
                shape = choice.shape(spec.name, declared)
            try:
                value = inputs[spec.name] = _value(spec.declared, shape, rng)
            except FoxfireError as error:
                raise error.within(f"input {spec.name!r}") from None
            if spec.name in choice.fills and isinstance(value, np.ndarray):
                value.fill(choice.fills[spec.name])
    return inputs


def _check_names(kind: str, given: Mapping[str, object], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            choices = ", ".join(map(repr, dict.fromkeys(known))) or "none"
            raise FoxfireError(Status.UNIDENTIFIED_NAME, f"the model has no {kind} named {name!r}; it has {choices}")


def _value(declared: ValueType, shape: Sequence[int] | None, rng: np.random.Generator) -> Value:
    if declared.kind == "tensor":
        if shape is None:
            raise FoxfireError(Status.INVALID_SHAPE, f"{describe_tensor(declared.code, None)} declares no shape")
        return _tensor(declared.code, shape, rng)
    element = _value(declared.element or ValueType(), () if declared.kind == "map" else shape, rng)
    if declared.kind == "map":
        return {_tensor(declared.code, (), rng).item(): np.asarray(element).item()}
    return [element] if declared.kind == "sequence" else element


def _tensor(code: int, shape: Sequence[int], rng: np.random.Generator) -> Array:
    dtype = numpy_type(code)
    check_tensor_size(shape, dtype.itemsize)
    if dtype.kind == "O":
        return np.full(shape, "sample", dtype)
    if dtype == np.uint8:
        return np.asarray(rng.integers(0, 256, shape, np.uint8))
    if dtype.kind == "b" or "int" in dtype.name:
        return np.ones(shape, dtype)  # Ones serve as a mask, an index and a length alike.
    return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype, copy=False)
