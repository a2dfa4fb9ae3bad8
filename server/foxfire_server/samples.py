"""Made-up inputs that fit a model, for warming up, timing and comparing."""

from collections.abc import Mapping, Sequence

import numpy as np

from foxfire.dtypes import Array, Value, ValueSpec, ValueType, describe_tensor, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size

_FREE_LENGTH = 16
_FREE_IMAGE_SIDE = 224


def sample_inputs(
    specs: Sequence[ValueSpec],
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
) -> dict[str, Value]:
    """A seeded value for each required input. `shapes` goes by input name, and `dims` by dimension name.

    A model may well refuse them: its declared types do not say which values and sizes make sense.
    """
    shapes, sizes = shapes or {}, dict(dims or {})
    _check_names("input", shapes, [spec.name for spec in specs])
    _check_names("dimension", sizes, [dim for spec in specs for dim in spec.shape or () if isinstance(dim, str)])
    for spec in specs:  # A given shape also settles its named dimensions in the other inputs.
        for dim, size in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False):
            if isinstance(dim, str):
                sizes.setdefault(dim, size)
    rng = np.random.default_rng(0)
    inputs = {}
    for spec in specs:
        if spec.required or spec.name in shapes:
            try:
                inputs[spec.name] = _value(spec.declared, shapes.get(spec.name), sizes, rng)
            except FoxfireError as error:
                raise error.within(f"input {spec.name!r}") from None
    return inputs


def _check_names(kind: str, given: Mapping[str, object], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            choices = ", ".join(map(repr, dict.fromkeys(known))) or "none"
            raise FoxfireError(Status.UNIDENTIFIED_NAME, f"the model has no {kind} named {name!r}; it has {choices}")


def _value(declared: ValueType, shape: Sequence[int] | None, sizes: dict[str, int], rng: np.random.Generator) -> Value:
    if declared.kind == "tensor":
        return _tensor(declared.code, _shape(declared, sizes) if shape is None else shape, rng)
    element = _value(declared.element or ValueType(), () if declared.kind == "map" else shape, sizes, rng)
    if declared.kind == "map":
        return {_tensor(declared.code, (), rng).item(): np.asarray(element).item()}
    return [element] if declared.kind == "sequence" else element


def _shape(declared: ValueType, sizes: dict[str, int]) -> list[int]:
    if declared.shape is None:
        raise FoxfireError(Status.INVALID_SHAPE, f"{describe_tensor(declared.code, None)} declares no shape")
    is_image = len(declared.shape) == 4 and (declared.shape[1] in (1, 3) or declared.shape[3] in (1, 3))
    shape = []
    for axis, dim in enumerate(declared.shape):
        guess = 1 if axis == 0 else _FREE_IMAGE_SIDE if is_image else _FREE_LENGTH
        shape.append(guess if dim is None else sizes.setdefault(dim, guess) if isinstance(dim, str) else dim)
    return shape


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
