"""Checks of a kernel's named inputs and attributes. An input that is left out passes them."""

from collections.abc import Sized

import numpy as np

from foxfire.dtypes import Array, describe
from foxfire.errors import FoxfireError, Status
from foxfire.operators.kit.arrays import broadcast_shape, invalid_value, mismatch


def check_rank(name: str, x: Array | None, *ranks: int) -> None:
    if x is not None and x.ndim not in ranks:
        raise mismatch(f"{name} must have rank {' or '.join(map(str, ranks))}, got shape {list(x.shape)}")


def check_shape(name: str, x: Array | None, *dims: int | None) -> None:
    """A dimension of None may have any size."""
    if x is not None and (x.ndim != len(dims) or any(dim not in (None, got) for dim, got in zip(dims, x.shape))):  # noqa: B905
        expected = ", ".join("?" if dim is None else str(dim) for dim in dims)
        raise mismatch(f"{name} must have shape [{expected}], got {list(x.shape)}")


def check_broadcasts_to(name: str, x: Array | None, shape: tuple[int, ...]) -> None:
    if x is not None and broadcast_shape(x.shape, shape) != shape:
        raise mismatch(f"{name} of shape {list(x.shape)} does not broadcast to {list(shape)}")


def check_type(name: str, x: Array | None, *types: str | np.dtype) -> None:
    """For operators without a schema, whose types the loader cannot check."""
    names = [str(each) for each in types]
    if x is not None and x.dtype.name not in names:
        expected = " or ".join(names).replace("object", "string")
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"{name} must be {expected}, got {describe(x)}")


def check_range(what: str, values: Array, stop: int) -> Array:
    """Refuse a value outside [0, stop), and return the values."""
    for value in (int(values.min()), int(values.max())) if values.size > 2 else values.ravel().tolist():
        if not 0 <= value < stop:
            raise invalid_value(f"{what} {value} is out of range [0, {stop})")
    return values


def check_positive(name: str, value: int) -> int:
    if value < 1:
        raise invalid_value(f"{name} must be positive, got {value}")
    return value


def check_parallel(**lists: Sized) -> None:
    """Refuse attributes that describe the same items but differ in length."""
    if len({len(each) for each in lists.values()}) > 1:
        got = ", ".join(f"{name} has {len(each)}" for name, each in lists.items())
        raise FoxfireError(Status.INVALID_MODEL, f"these attributes must have one length: {got}")
