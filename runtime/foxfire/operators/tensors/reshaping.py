"""Operators that report a shape, or give the same elements another."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array, Value
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Dim, Expr, exact_div, if_zero, lower_bound, operands_of, product
from foxfire.operators.kit.arrays import ints, mismatch, normalize_axes, normalize_axis
from foxfire.operators.kit.axes import axes_around_new, every_axis, unreduced_axes
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.gradients import reshape_gradient
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, assume_if_possible, is_part_of, static
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait


def identity(x: Value) -> Value:
    return x


def _identity_shape(site: ShapeSite) -> None:
    dtype, shape, contents = site.info(0)
    site.parameters["operands"] = (shape,)
    site.output(shape, contents, dtype)


operator(
    "Identity",
    kernels={1: identity},
    traits=Trait.MOVEMENT | Trait.RESHAPE,
    shape=_identity_shape,
    batch_axes=every_axis,
    gradient=lambda site: [site.dy],
)


def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def _shape_shape(site: ShapeSite) -> None:
    if site.info(0).shape is None:
        return site.output([None])
    dims = site.shape(0)[site.attribute("start", 0) : site.attribute("end")]
    site.output([len(dims)], dims)


operator("Shape", kernels={1: shape_of}, traits=Trait.MEASUREMENT, shape=_shape_shape)


def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


def _size_shape(site: ShapeSite) -> None:
    shape = site.info(0).shape
    site.output((), None if shape is None else site.representable([product(shape)], ir.DataType.INT64))


operator("Size", kernels={1: size_of}, traits=Trait.MEASUREMENT, shape=_size_shape)


def reshape(x: Array, shape: Array | Sequence[int], *, allowzero: int = 0) -> Array:
    asked = ints(shape)
    copies_too_far = not allowzero and 0 in asked[x.ndim :]
    if asked.count(-1) > 1 or min(asked, default=0) < -1 or (copies_too_far and x.size):
        raise FoxfireError(Status.INVALID_SHAPE, f"{asked} is not a valid shape for a tensor of rank {x.ndim}")
    dims = list(asked)
    if not allowzero and not copies_too_far:
        copied = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(asked)]
        # Where copying dimensions would give elements to a tensor that has none, a zero can only mean zero.
        dims = copied if x.size or math.prod(copied) <= 0 else dims
    if -1 in dims and (known := -math.prod(dims)):
        dims[dims.index(-1)] = x.size // known
    elif -1 in dims and allowzero and not x.size:  # The other dimensions decide, as for a batch that is not empty.
        size, rest = divmod(math.prod(filter(None, x.shape)), -math.prod(filter(None, dims)))
        dims[dims.index(-1)] = -1 if rest else size
    if -1 in dims or math.prod(dims) != x.size:
        raise mismatch(f"cannot reshape {list(x.shape)} to {asked}")
    return x.reshape(dims)


def _early_reshape(x: Array, *, shape: Sequence[int] = (), consumed_inputs: object = None) -> Array:
    return reshape(x, shape)


def _is_made_from(whole: Dim, dim: Dim) -> bool:
    """Whether `whole` is a broadcast of `dim`, which may have been clamped to the length of a table on the way."""
    members = operands_of(whole, "broadcast")
    return is_part_of(dim, whole) or (len(members) > 1 and any(dim in operands_of(each, "min") for each in members))


def _reshape_entry(site: ShapeSite, entry: Dim, axis: int, shape: Shape) -> Dim:
    copies = not site.attribute("allowzero")
    if not isinstance(entry, Expr):
        copies_too_far = entry == 0 and copies and axis >= len(shape)
        if copies_too_far and lower_bound(product(shape)) < 1:
            raise UnknownError
        if entry < -1 or copies_too_far:
            site.refuse(f"entry {axis} of the new shape cannot be {entry}")
        return shape[axis] if entry == 0 and copies else entry
    if entry not in shape:
        site.assume_nonnegative(entry, "a computed entry of the new shape is {}", entry)
    if copies and lower_bound(entry) < 1 and shape[axis : axis + 1] != (entry,):
        copied = shape[axis] if axis < len(shape) else 1
        message = f"entry {axis} of the new shape is computed as 0, which does not stand for an empty dimension"
        is_own = exact_div(product(shape), entry) is not None or any(_is_made_from(dim, entry) for dim in shape)
        site.assume_zero(if_zero(entry, copied, 0), message, mild=is_own)
    return entry


def _cancelled(site: ShapeSite, shape: Shape, others: list[Dim], message: str, given: Shape) -> tuple[Dim, Dim]:
    """The fraction that Reshape's -1 stands for, in its lowest terms."""
    dims, divisors = list(shape), list[Dim]()
    for dim in others:
        (dims.remove if dim in dims and dim != 0 else divisors.append)(dim)
    # Inputs have their own symbols, so a batch size read from one meets its broadcast with another's.
    for dim, divisor in itertools.product(list(dims), list(divisors)):
        related = isinstance(dim, Expr) and (_is_made_from(dim, divisor) or _is_made_from(divisor, dim))
        if related and dim in dims and divisor in divisors:
            filler = given.index(-1) if _is_made_from(dim, divisor) else None
            site.assume_zero(dim - divisor, message, *shape, *given, filler=filler)
            site.note_equal(dim, divisor)
            dims.remove(dim)
            divisors.remove(divisor)
    total, rest = product(dims), list[Dim]()
    for divisor in divisors:
        quotient = exact_div(total, divisor)
        if quotient is None:
            rest.append(divisor)
        else:
            total = quotient
    return total, product(rest)


def _reshape_shape(site: ShapeSite) -> None:
    if site.is_dynamic(1) or site.info(0).shape is None:
        return site.output_of_rank(site.length(1))
    shape, given = site.shape(0), site.listed("shape", 1)
    if given is None:
        raise UnknownError
    target = [_reshape_entry(site, entry, axis, shape) for axis, entry in enumerate(given)]
    message = f"cannot reshape [{','.join(['{}'] * len(shape))}] to [{','.join(['{}'] * len(given))}]"
    if target.count(-1) > 1:
        site.refuse(message, *shape, *given)
    if -1 in target:
        others = [dim for dim in target if dim != -1]
        if product(others) == product(shape) == 0:
            raise UnknownError
        site.assume_nonnegative(product(others) - 1, message, *shape, *given, mild=True)
        total, divisor = _cancelled(site, shape, others, message, given)
        site.require_zero(total % divisor, message, *shape, *given)
        target[target.index(-1)] = total // divisor
    elif 0 in given and lower_bound(product(shape)) < 1:  # For an empty tensor, the zero may not be a copy.
        assume_if_possible(site, product(shape) - product(target), message, *shape, *given, mild=True)
    else:
        site.require_zero(product(shape) - product(target), message, *shape, *given)
    site.output(target, site.info(0).contents if product(shape) == product(target) else None)


operator(
    "Reshape",
    kernels={1: _early_reshape, 5: reshape},
    inputs=(Role.DATA, Role.SIZES),
    traits=Trait.MOVEMENT | Trait.RESHAPE | Trait.INFALLIBLE | Trait.QUANTIZABLE,
    shape=_reshape_shape,
    gradient=reshape_gradient,
)


def flatten(x: Array, *, axis: int = 1) -> Array:
    if axis != x.ndim:
        axis = normalize_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _flatten_shape(site: ShapeSite) -> None:
    if site.info(0).shape is None:
        return site.output_of_rank(2)
    shape, axis = site.shape(0), site.attribute("axis", 1)
    if axis != len(shape):
        (axis,) = site.axes([axis], len(shape))
    site.parameters["axes"] = (axis,)
    site.output([product(shape[:axis]), product(shape[axis:])], site.info(0).contents)


operator(
    "Flatten",
    kernels={1: flatten},
    traits=Trait.MOVEMENT | Trait.RESHAPE | Trait.INFALLIBLE | Trait.QUANTIZABLE,
    shape=_flatten_shape,
    gradient=reshape_gradient,
)


def squeeze(x: Array, axes: Array | Sequence[int] | None = None) -> Array:
    if axes is None:
        return x.squeeze()
    chosen = {normalize_axis(axis, x.ndim) for axis in ints(axes)}
    if any(x.shape[axis] != 1 for axis in chosen):
        raise mismatch(f"axes {ints(axes)} of shape {list(x.shape)} are not all of size 1")
    return x.squeeze(tuple(chosen))


def _early_squeeze(x: Array, *, axes: Sequence[int] | None = None) -> Array:
    return squeeze(x, axes or None)


def _squeeze_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    if site.is_dynamic(1):
        return site.output_of_rank(len(shape) - site.length(1)) if site.length(1) else None
    given = site.listed("axes", 1)
    if given == ():  # Runtimes disagree on whether this is none or all.
        raise UnknownError
    if given is None:  # Which dimensions are 1 decides the rank.
        given = tuple(axis for axis, dim in enumerate(shape) if lower_bound(dim) < 2 and static([dim]) == (1,))
    axes = site.parameters["axes"] = tuple(sorted(site.axes(given, len(shape))))
    for axis in axes:
        site.require_zero(shape[axis] - 1, f"cannot squeeze axis {axis} of size {{}}", shape[axis])
    kept = [dim for axis, dim in enumerate(shape) if axis not in axes]
    site.output(kept, site.info(0).contents if product(kept) == product(shape) else None)


operator(
    "Squeeze",
    kernels={1: _early_squeeze, 13: squeeze},
    inputs=(Role.DATA, Role.SETTING),
    traits=Trait.MOVEMENT | Trait.RESHAPE | Trait.INFALLIBLE | Trait.QUANTIZABLE,
    shape=_squeeze_shape,
    batch_axes=unreduced_axes,
    gradient=reshape_gradient,
)


def unsqueeze(x: Array, axes: Array | Sequence[int]) -> Array:
    dims, added = list(x.shape), ints(axes)
    for axis in sorted(normalize_axes(added, x.ndim + len(added))):
        dims.insert(axis, 1)
    return x.reshape(dims)


def _early_unsqueeze(x: Array, *, axes: Sequence[int]) -> Array:
    return unsqueeze(x, axes)


def _unsqueeze_shape(site: ShapeSite) -> None:
    shape = list(site.shape(0))
    if site.is_dynamic(1):
        return site.output_of_rank(len(shape) + math.prod(static(site.shape(1))))
    given = site.listed("axes", 1) or ()
    axes = site.parameters["axes"] = tuple(sorted(site.axes(given, len(shape) + len(given))))
    for axis in axes:
        shape.insert(axis, 1)
    site.output(shape, site.info(0).contents)


operator(
    "Unsqueeze",
    kernels={1: _early_unsqueeze, 13: unsqueeze},
    inputs=(Role.DATA, Role.SETTING),
    traits=Trait.MOVEMENT | Trait.RESHAPE | Trait.INFALLIBLE | Trait.QUANTIZABLE,
    shape=_unsqueeze_shape,
    batch_axes=axes_around_new,
    gradient=reshape_gradient,
)
