"""The elements of an array that sliding windows meet."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.kit.arrays import full
from foxfire.operators.kit.windows import Axis


def inside(axes: Sequence[Axis[int]]) -> tuple[Any, ...]:
    """The index of an image within its padding."""
    return (..., *(slice(axis.before, axis.before + axis.size) for axis in axes))


def padded(x: Array, axes: Sequence[Axis[int]], fill: Any) -> Array:
    """`x` with as much padding on its last axes as the windows meet."""
    if not any(axis.before or axis.reach > axis.size for axis in axes):
        return x
    dims = [max(axis.reach, axis.before + axis.size) for axis in axes]
    y = full((*x.shape[: -len(axes)], *dims), fill, x.dtype)
    y[inside(axes)] = x
    return y


def patches(x: Array, axes: Sequence[Axis[int]]) -> Array:
    """A view [..., *kernel, *positions] of every window of a padded tensor."""
    rank = len(axes)
    steps = list(zip(axes, x.strides[-rank:], strict=True))
    shape = (*x.shape[:-rank], *(axis.kernel for axis in axes), *(axis.count for axis in axes))
    # A stride that is never taken may be too large for NumPy.
    within = (step * axis.dilation * (axis.kernel > 1) for axis, step in steps)
    between = (step * axis.stride * (axis.count > 1) for axis, step in steps)
    return np.lib.stride_tricks.as_strided(x, shape, (*x.strides[:-rank], *within, *between), writeable=False)


def taps(axes: Sequence[Axis[int]]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each element of the kernel, and the padded elements that it meets."""
    for offsets in np.ndindex(*(axis.kernel for axis in axes)):
        yield offsets, tuple(axis.tap(offset) for axis, offset in zip(axes, offsets, strict=True))
