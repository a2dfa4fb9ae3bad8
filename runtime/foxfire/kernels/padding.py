"""Padding and cropping."""

from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.common import check_choice, full, index_on, ints, mismatch, normalize_axes, zero_of
from foxfire.kernels.registry import kernel
from foxfire.limits import check_tensor_size


@kernel("Pad", since=11)
def pad(
    x: Array,
    pads: Array | Sequence[int],
    value: Array | None = None,
    axes: Array | Sequence[int] | None = None,
    *,
    mode: str = "constant",
) -> Array:
    """A negative amount crops. Every mode then extends what is left."""
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    amounts, chosen = ints(pads), normalize_axes(range(x.ndim) if axes is None else axes, x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise mismatch(f"expected {2 * len(chosen)} pads, got {amounts}")
    if value is not None and value.size > 1:
        raise mismatch(f"the constant value must have one element, got shape {list(value.shape)}")
    dims, starts = list(x.shape), [0] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        kept = slice(max(0, -before), max(0, dims[axis] + min(0, after)))
        x, starts[axis], dims[axis] = x[index_on(axis, kept)], max(0, before), dims[axis] + before + after
    check_tensor_size(dims, x.itemsize)
    if mode == "constant" or 0 in dims:
        y = full(dims, zero_of(x.dtype) if value is None or not value.size else value.reshape(()), x.dtype)
        y[(*(slice(start, start + size) for start, size in zip(starts, x.shape, strict=True)), ...)] = x  # type: ignore[index]
        return y
    if not x.size:
        raise mismatch(f"mode {mode!r} cannot extend an empty tensor")
    for axis in chosen:
        if dims[axis] != x.shape[axis]:
            check_tensor_size([dims[axis]], 8)
            x = x.take(_sources(np.arange(dims[axis]) - starts[axis], x.shape[axis], mode), axis)
    return x


def _sources(positions: Array, size: int, mode: str) -> Array:
    """The element that each position repeats, where those outside [0, size) are padding."""
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return positions.clip(0, size - 1)
    return size - 1 - np.abs(positions % (2 * size - 2) - (size - 1))


@kernel("Pad", since=2)
def pad_by_attributes(x: Array, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad(x, pads, np.array(value), mode=mode)


@kernel("Pad")
def pad_by_paddings(x: Array, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad_by_attributes(x, pads=paddings, mode=mode, value=value)


@kernel("CenterCropPad", since=18)
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    """An odd difference leaves its extra element at the end, whether that is cut or added."""
    chosen = normalize_axes(range(x.ndim) if axes is None else axes, x.ndim)
    if shape.size != len(chosen):
        raise mismatch(f"expected {len(chosen)} dimensions, got {ints(shape)}")
    growth = [size - x.shape[axis] for axis, size in zip(chosen, ints(shape), strict=True)]
    before = [each // 2 if each > 0 else -(-each // 2) for each in growth]
    return pad(x, before + [each - first for each, first in zip(growth, before, strict=True)], axes=chosen)
