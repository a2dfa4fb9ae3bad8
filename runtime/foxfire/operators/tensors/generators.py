"""Operators that make a tensor from a few numbers."""

import math

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Dim, ceil_div, maximum
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import along, full, ints, invalid_value, mismatch, normalize_axis, scalar, widen
from foxfire.operators.kit.axes import axes_around_new
from foxfire.operators.kit.facts import constant_info
from foxfire.operators.kit.shapes import ShapeSite, is_small, static
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}

# Every integer up to this is a float32.
_EXACT = 1 << 24


def constant(**attributes: object) -> Array:
    if len(attributes) != 1:
        raise FoxfireError(Status.INVALID_MODEL, f"expected one attribute, got {sorted(attributes)}")
    ((name, value),) = attributes.items()
    return np.asarray(value, _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s")))


def _constant_shape(site: ShapeSite) -> None:
    dtype, shape, contents = constant_info(site.attribute("value"))
    site.output(shape, contents, dtype)


operator("Constant", kernels={1: constant}, shape=_constant_shape)


def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return full(ints(shape), fill, fill.dtype)


def _constant_of_shape_shape(site: ShapeSite) -> None:
    value = site.attribute("value")
    dtype, _, contents = constant_info(ir.tensor(np.zeros(1, np.float32)) if value is None else value)
    if site.is_dynamic(0):
        return site.output([None] * min(site.length(0), 65), dtype=dtype)
    shape = tuple(map(site.size, site.contents(0)))
    site.output(shape, contents[:1] * math.prod(static(shape)) if contents and is_small(shape) else None, dtype)


operator(
    "ConstantOfShape",
    kernels={9: constant_of_shape},
    inputs=(Role.SIZES,),
    traits=Trait.GENERATOR,
    shape=_constant_of_shape_shape,
)


def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    element = numpy_type(dtype) if dtype else x.dtype
    check_tensor_size(x.shape, element.itemsize)
    return np.eye(rows, columns, k, element)


def shape_of_example(site: ShapeSite) -> None:
    shape = site.shape(0, 2 if site.node.op_type == "EyeLike" else None)
    site.output(shape, dtype=None if site.attribute("dtype") else site.info(0).dtype)


operator("EyeLike", kernels={9: eye_like}, traits=Trait.GENERATOR, shape=shape_of_example)


def range_of(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, last, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    if step == 0 or not all(map(math.isfinite, (first, last, step))):
        raise invalid_value(f"there is no range from {first} to {last} in steps of {step}")
    integer = start.dtype.kind == "i"
    count = max(0, -((first - last) // step) if integer else math.ceil((last - first) / step))
    check_tensor_size([count], 8)
    return (np.arange(count, dtype=np.int64 if integer else np.float64) * step + first).astype(start.dtype, copy=False)


def _whole_number(site: ShapeSite, index: int) -> Dim | None:
    """An input as an integer, also if it is a float32 that is a whole constant or is cast from a size."""
    value = site.node.inputs[index]
    if value is None or site.info(index).dtype != ir.DataType.FLOAT:
        return site.scalar(index)
    if (given := site.constant(index)) is not None:
        return int(given.item()) if given.size == 1 and abs(given) <= _EXACT and given.item().is_integer() else None
    cast = value.producer()
    source = cast.inputs[0] if cast and (cast.domain, cast.op_type) == ("", "Cast") else None
    contents = site.shapes[source].contents if source else None
    if contents is None or len(contents) != 1:
        return None
    site.assume_nonnegative(_EXACT - maximum(contents[0], -contents[0]), "a bound is not exact in float32")
    return contents[0]


def _range_shape(site: ShapeSite) -> None:
    start, limit, delta = (_whole_number(site, index) for index in range(3))
    if start is None or limit is None or not isinstance(delta, int) or delta == 0:
        return site.output([None])
    length, site.parameters["steps"] = maximum(0, ceil_div(limit - start, delta)), ((start, delta),)
    site.output([length], (start + delta * index for index in range(length)) if isinstance(length, int) else None)


operator(
    "Range",
    kernels={11: range_of},
    inputs=(Role.SETTING, Role.SIZES, Role.SETTING),
    traits=Trait.GENERATOR | Trait.KEEPS_PRECISION,
    shape=_range_shape,
)


def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    positions = widen(indices).astype(np.int64)
    return one_hot_from_zero(
        np.where(positions < 0, positions + int(scalar(depth, "depth")), positions), depth, values, axis=axis
    )


def one_hot_from_zero(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    """Before opset 11 a negative index is out of range, and so selects nothing."""
    classes, axis = int(scalar(depth, "depth")), normalize_axis(axis, indices.ndim + 1)
    if values.shape != (2,):
        raise mismatch(f"values must have shape [2], got {list(values.shape)}")
    check_tensor_size((*indices.shape, classes), values.itemsize)
    check_tensor_size([classes], 8)
    hot = np.expand_dims(indices.astype(np.int64), axis) == along(np.arange(classes), axis, indices.ndim + 1)
    return np.where(hot, values[1, ...], values[0, ...])


def _one_hot_shape(site: ShapeSite) -> None:
    shape, depth = site.shape(0), site.scalar(1)
    if depth is None and (given := site.constant(1)) is not None:
        depth = int(given.item())
    axis = site.axis(len(shape) + 1, -1)
    site.output([*shape[:axis], None if depth is None else site.size(depth), *shape[axis:]])


operator(
    "OneHot",
    kernels={9: one_hot_from_zero, 11: one_hot},
    inputs=(Role.INDICES, Role.SETTING),
    traits=Trait.KEEPS_PRECISION,
    shape=_one_hot_shape,
    batch_axes=axes_around_new,
)
