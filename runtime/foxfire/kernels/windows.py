"""The geometry of a window that slides over the spatial axes of a [batch, channel, ...] tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.kernels.common import check_choice, full, mismatch

Ints = Sequence[int] | None
AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


@dataclass(frozen=True)
class Axis:
    """A window along one axis: it takes `count` positions over `size` elements padded by `before` and `after`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @property
    def reach(self) -> int:
        """The padded length that the windows span. With `ceil_mode` it can go beyond `after`."""
        return (self.count - 1) * self.stride + extent(self.kernel, self.dilation)

    def tap(self, offset: int) -> slice:
        """The padded elements that one element of the kernel meets, one for each position."""
        start = offset * self.dilation
        return slice(start, start + self.count * self.stride, self.stride)


def extent(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def per_axis(name: str, values: Ints, length: int, least: int) -> Sequence[int]:
    """An attribute with one number for each axis. It defaults to the least that is allowed."""
    if values is None or not len(values):
        return [least] * length
    if len(values) != length:
        raise mismatch(f"{name} must have {length} elements, got {list(values)}")
    if min(values) < least:
        raise FoxfireError(Status.INVALID_MODEL, f"{name} must be at least {least}, got {list(values)}")
    return values


def slide(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    *,
    may_overhang: bool = False,
) -> list[Axis]:
    """Resolve the attributes that convolutions and pools share.

    A window that `may_overhang` still has one position if it is too long by less than a stride, as in ONNX Runtime.
    """
    rank, auto_pad = len(sizes), auto_pad or "NOTSET"
    check_choice("auto_pad", auto_pad, AUTO_PADS)
    if not rank or len(kernel_shape) != rank:
        raise mismatch(f"a kernel of shape {list(kernel_shape)} does not fit spatial dimensions {list(sizes)}")
    kernels, strides = per_axis("kernel_shape", kernel_shape, rank, 1), per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    axes = []
    for size, kernel, stride, dilation, before, after in zip(
        sizes, kernels, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        span = extent(kernel, dilation)
        if auto_pad.startswith("SAME"):
            total = max(0, (size - 1) // stride * stride + span - size)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        room = size + before + after - span
        count = room // stride + 1
        if may_overhang and size and -stride < room < 0:
            count = 1
        # Rounding up adds a last, partial window, unless that would start beyond the input.
        if ceil_mode and auto_pad == "NOTSET":
            count = -(-room // stride) + 1
            count -= (count - 1) * stride >= size + before
        if count < 0 or (size and not count):
            raise mismatch(f"a window of {span} does not fit a padded dimension of {size + before + after}")
        axes.append(Axis(size, kernel, stride, dilation, before, after, count))
    return axes


def inside(axes: Sequence[Axis]) -> tuple[Any, ...]:
    """The index of an image within its padding."""
    return (..., *(slice(axis.before, axis.before + axis.size) for axis in axes))


def padded(x: Array, axes: Sequence[Axis], fill: Any) -> Array:
    """`x` with as much padding on its last axes as the windows meet."""
    if not any(axis.before or axis.reach > axis.size for axis in axes):
        return x
    dims = [max(axis.reach, axis.before + axis.size) for axis in axes]
    y = full((*x.shape[: -len(axes)], *dims), fill, x.dtype)
    y[inside(axes)] = x
    return y


def patches(x: Array, axes: Sequence[Axis]) -> Array:
    """A view [..., *kernel, *positions] of every window of a padded tensor."""
    rank = len(axes)
    steps = list(zip(axes, x.strides[-rank:], strict=True))
    shape = (*x.shape[:-rank], *(axis.kernel for axis in axes), *(axis.count for axis in axes))
    # A stride that is never taken may be too large for NumPy.
    within = (step * axis.dilation * (axis.kernel > 1) for axis, step in steps)
    between = (step * axis.stride * (axis.count > 1) for axis, step in steps)
    return np.lib.stride_tricks.as_strided(x, shape, (*x.strides[:-rank], *within, *between), writeable=False)


def taps(axes: Sequence[Axis]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each element of the kernel, and the padded elements that it meets."""
    for offsets in np.ndindex(*(axis.kernel for axis in axes)):
        yield offsets, tuple(axis.tap(offset) for axis, offset in zip(axes, offsets, strict=True))
