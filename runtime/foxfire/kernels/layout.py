"""Operators that report a shape, or rearrange elements without computing on them."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array, Value
from foxfire.errors import FoxfireError, Status
from foxfire.kernels.common import (
    broadcast_shape,
    check_choice,
    index_on,
    ints,
    invalid_value,
    mismatch,
    normalize_axes,
    normalize_axis,
    scalar,
    zero_of,
)
from foxfire.kernels.registry import kernel
from foxfire.limits import check_tensor_size


@kernel("Identity")
def identity(x: Value) -> Value:
    return x


@kernel("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@kernel("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@kernel("Reshape", since=5)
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


@kernel("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    if axis != x.ndim:
        axis = normalize_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel("Squeeze", since=13)
def squeeze(x: Array, axes: Array | Sequence[int] | None = None) -> Array:
    if axes is None:
        return x.squeeze()
    chosen = {normalize_axis(axis, x.ndim) for axis in ints(axes)}
    if any(x.shape[axis] != 1 for axis in chosen):
        raise mismatch(f"axes {ints(axes)} of shape {list(x.shape)} are not all of size 1")
    return x.squeeze(tuple(chosen))


@kernel("Unsqueeze", since=13)
def unsqueeze(x: Array, axes: Array | Sequence[int]) -> Array:
    dims, added = list(x.shape), ints(axes)
    for axis in sorted(normalize_axes(added, x.ndim + len(added))):
        dims.insert(axis, 1)
    return x.reshape(dims)


@kernel("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    if perm is not None and len(perm) != x.ndim:
        raise mismatch(f"perm {list(perm)} does not fit a tensor of rank {x.ndim}")
    return x.transpose(perm)


@kernel("Concat")
def concat(*inputs: Array, axis: int = 1) -> Array:
    check_tensor_size([sum(x.size for x in inputs)], inputs[0].itemsize)
    axis = normalize_axis(axis, inputs[0].ndim)
    other_dims = {x.shape[:axis] + x.shape[axis + 1 :] for x in inputs}
    if len(other_dims) > 1 and len({x.ndim for x in inputs}) == 1:
        # An input that is empty along the axis adds nothing, whatever its other dimensions are.
        return np.concatenate([x for x in inputs if x.shape[axis]] or inputs[:1], axis)
    return np.concatenate(inputs, axis)


def split_by(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    if min(sizes, default=0) < 0 or sum(sizes) != x.shape[axis]:
        raise mismatch(f"cannot split a dimension of size {x.shape[axis]} into {list(sizes)}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[index_on(axis, slice(start, end))] for start, end in edges]


@kernel("Split", since=18)
def split(
    x: Array,
    sizes: Array | Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    if sizes is None or not np.size(sizes):
        chunk = -(-x.shape[axis] // output_count)
        sizes = [chunk] * (output_count - 1) + [x.shape[axis] - chunk * (output_count - 1)]
    if np.size(sizes) != output_count or num_outputs not in (None, output_count):
        raise mismatch(f"cannot give {num_outputs or np.size(sizes)} parts to {output_count} outputs")
    return tuple(split_by(x, ints(sizes), axis))


@kernel("Split", since=13)
def split_evenly(
    x: Array, sizes: Array | Sequence[int] | None = None, *, axis: int = 0, output_count: int
) -> tuple[Array, ...]:
    """Before opset 18 the last part may not be smaller than the others."""
    if sizes is None or not np.size(sizes):
        sizes = [x.shape[normalize_axis(axis, x.ndim)] // output_count] * output_count
    return split(x, sizes, axis=axis, output_count=output_count)


@kernel("Expand", since=8)
def expand(x: Array, shape: Array) -> Array:
    dims = broadcast_shape(x.shape, ints(shape))
    check_tensor_size(dims, x.itemsize)
    return np.broadcast_to(x, dims)


@kernel("Tile", since=6)
def tile(x: Array, repeats: Array | Sequence[int]) -> Array:
    counts = ints(repeats)
    if len(counts) != x.ndim:
        raise mismatch(f"repeats {counts} do not fit a tensor of rank {x.ndim}")
    if min(counts, default=0) < 0:
        raise FoxfireError(Status.INVALID_SHAPE, f"repeats {counts} must not be negative")
    dims = [dim * count for dim, count in zip(x.shape, counts, strict=True)]
    check_tensor_size(dims, x.itemsize)
    return np.empty(dims, x.dtype) if 0 in dims else np.tile(x, counts)


def _check_blocks(x: Array, blocksize: int, mode: str) -> None:
    check_choice("mode", mode, ("DCR", "CRD"))
    if blocksize < 1:
        raise invalid_value(f"blocksize must be positive, got {blocksize}")
    if x.ndim != 4:
        raise mismatch(f"expected a tensor of rank 4, got rank {x.ndim}")


@kernel("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@kernel("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    batch, channels = x.shape[:2]
    height, width = x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, height, width)


@kernel("Trilu", since=14)
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    rows, columns = x.shape[-2:]
    if not x.size:
        return x
    diagonal = 0 if k is None else max(-rows - 1, min(scalar(k, "k"), columns + 1))
    keep = ~np.tri(rows, columns, diagonal - 1, bool) if upper else np.tri(rows, columns, diagonal, bool)
    return np.where(keep, x, np.array(zero_of(x.dtype), x.dtype))


@kernel("ReverseSequence", since=10)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    check_choice("(batch_axis, time_axis)", (batch_axis, time_axis), ((0, 1), (1, 0)))
    rows = x.swapaxes(0, batch_axis)
    batch, steps = rows.shape[:2]
    if lengths.shape != (batch,):
        raise mismatch(f"expected {batch} sequence lengths, got shape {list(lengths.shape)}")
    if ((lengths < 0) | (lengths > steps)).any():
        raise invalid_value(f"sequence lengths must be from 0 to {steps}")
    if not x.size:
        return x
    time, ends = np.arange(steps), lengths[:, None]
    return rows[np.arange(batch)[:, None], np.where(time < ends, ends - 1 - time, time)].swapaxes(0, batch_axis)
