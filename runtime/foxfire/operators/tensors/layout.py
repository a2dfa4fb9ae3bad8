"""Operators that rearrange or repeat elements without computing on them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import (
    broadcast_shape,
    check_choice,
    ints,
    invalid_value,
    mismatch,
    normalize_axis,
    scalar,
    zero_of,
)
from foxfire.operators.kit.axes import AxesSite, Flow, aligned, first_axis, unchanged_axes
from foxfire.operators.kit.gradients import GradientSite, attribute, op, selection_gradient
from foxfire.operators.kit.shapes import ShapeSite, is_small, static
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait


def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    if perm is not None and len(perm) != x.ndim:
        raise mismatch(f"perm {list(perm)} does not fit a tensor of rank {x.ndim}")
    return x.transpose(perm)


def _transpose_axes(site: AxesSite) -> Flow:
    return Flow([range(site.rank)], [site.axes])


def _transpose_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    order = site.parameters["axes"] = site.axes(site.attribute("perm", range(len(shape))[::-1]), len(shape))
    if len(order) != len(shape):
        site.refuse(f"perm has {len(order)} entries for rank {len(shape)}")
    array = site.array(0)
    site.output([shape[axis] for axis in order], None if array is None else array.transpose(order))


def _transpose_gradient(site: GradientSite) -> list[ir.Value]:
    order = attribute(site.node, "perm")
    return [op.Transpose(site.dy, perm=sorted(range(len(order)), key=order.__getitem__) if order else None)]


operator(
    "Transpose",
    kernels={1: transpose},
    traits=Trait.MOVEMENT | Trait.INFALLIBLE | Trait.QUANTIZABLE,
    shape=_transpose_shape,
    batch_axes=_transpose_axes,
    gradient=_transpose_gradient,
)


def expand(x: Array, shape: Array) -> Array:
    dims = broadcast_shape(x.shape, ints(shape))
    check_tensor_size(dims, x.itemsize)
    return np.broadcast_to(x, dims)


def _expand_axes(site: AxesSite) -> Flow:
    return Flow([aligned(range(site.rank), site.ranks[0])], [range(site.rank)])


def _expand_shape(site: ShapeSite) -> None:
    if site.is_dynamic(1):
        return site.output_of_rank(max(len(site.shape(0)), site.length(1)))
    known = len(site.guards)
    shape = site.broadcast(site.shape(0), tuple(map(site.size, site.contents(1))))
    array = site.array(0) if is_small(shape) and len(site.guards) == known else None
    site.output(shape, None if array is None else np.broadcast_to(array, static(shape)))


def _expand_gradient(site: GradientSite) -> list[ir.Value]:
    return [site.unbroadcast(site.dy, site.x)]


operator(
    "Expand",
    kernels={8: expand},
    inputs=(Role.DATA, Role.SIZES),
    traits=Trait.MOVEMENT,
    shape=_expand_shape,
    batch_axes=_expand_axes,
    gradient=_expand_gradient,
)


def tile(x: Array, repeats: Array | Sequence[int]) -> Array:
    counts = ints(repeats)
    if len(counts) != x.ndim:
        raise mismatch(f"repeats {counts} do not fit a tensor of rank {x.ndim}")
    if min(counts, default=0) < 0:
        raise FoxfireError(Status.INVALID_SHAPE, f"repeats {counts} must not be negative")
    dims = [dim * count for dim, count in zip(x.shape, counts, strict=True)]
    check_tensor_size(dims, x.itemsize)
    return np.empty(dims, x.dtype) if 0 in dims else np.tile(x, counts)


def _early_tile(x: Array, tiles: Array, axis: Array) -> Array:
    repeats = [1] * x.ndim
    repeats[normalize_axis(int(scalar(axis, "axis")), x.ndim)] = int(scalar(tiles, "tiles"))
    return tile(x, repeats)


def _tile_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    if site.opset < 6 or site.is_dynamic(1):
        return site.output_of_rank(len(shape))
    repeats = site.contents(1)
    if len(repeats) != len(shape):
        site.refuse(f"there are {len(repeats)} repeats for rank {len(shape)}")
    tiled = [dim * site.size(count) for dim, count in zip(shape, repeats, strict=True)]
    array = site.array(0) if is_small(tiled) and is_small(repeats) else None
    site.output(tiled, None if array is None else np.tile(array, static(repeats)))


operator(
    "Tile",
    kernels={1: _early_tile, 6: tile},
    inputs=(Role.DATA, Role.SIZES),
    traits=Trait.MOVEMENT,
    shape=_tile_shape,
    batch_axes=unchanged_axes,
    gradient=selection_gradient,
)


def _check_blocks(x: Array, blocksize: int, mode: str) -> None:
    check_choice("mode", mode, ("DCR", "CRD"))
    if blocksize < 1:
        raise invalid_value(f"blocksize must be positive, got {blocksize}")
    if x.ndim != 4:
        raise mismatch(f"expected a tensor of rank 4, got rank {x.ndim}")


def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


def _depth_to_space_shape(site: ShapeSite) -> None:
    (batch, channels, height, width), block = site.shape(0, 4), site.attribute("blocksize")
    site.output([batch, site.divide(channels, block * abs(block), "the channels"), height * block, width * block])


operator(
    "DepthToSpace",
    kernels={1: depth_to_space},
    traits=Trait.MOVEMENT,
    shape=_depth_to_space_shape,
    batch_axes=first_axis,
    gradient=selection_gradient,
)


def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    batch, channels = x.shape[:2]
    height, width = x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, height, width)


def _space_to_depth_shape(site: ShapeSite) -> None:
    (batch, channels, *image), block = site.shape(0, 4), site.attribute("blocksize")
    site.output([batch, channels * block * block, *(site.divide(dim, block, "the image's size") for dim in image)])


operator(
    "SpaceToDepth",
    kernels={1: space_to_depth},
    traits=Trait.MOVEMENT,
    shape=_space_to_depth_shape,
    batch_axes=first_axis,
    gradient=selection_gradient,
)


def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    rows, columns = x.shape[-2:]
    if not x.size:
        return x
    diagonal = 0 if k is None else max(-rows - 1, min(scalar(k, "k"), columns + 1))
    keep = ~np.tri(rows, columns, diagonal - 1, bool) if upper else np.tri(rows, columns, diagonal, bool)
    return np.where(keep, x, np.array(zero_of(x.dtype), x.dtype))


def trilu_axes(site: AxesSite) -> Flow:
    return site.shared(range(site.rank - 2))


def _trilu_shape(site: ShapeSite) -> None:
    site.output(site.shape(0, min_rank=2))


operator(
    "Trilu",
    kernels={14: trilu},
    inputs=(Role.DATA, Role.SETTING),
    traits=Trait.MOVEMENT,
    shape=_trilu_shape,
    batch_axes=trilu_axes,
)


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


def _reverse_sequence_shape(site: ShapeSite) -> None:
    site.expect(1, site.shape(0, min_rank=2)[site.attribute("batch_axis", 1)])
    site.output(site.shape(0))


operator("ReverseSequence", kernels={10: reverse_sequence}, traits=Trait.MOVEMENT, shape=_reverse_sequence_shape)
