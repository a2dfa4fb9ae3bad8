"""The geometry of a window that slides over the spatial axes of a [batch, channel, ...] tensor.

The arithmetic of strides and padding is written here once, for sizes that are numbers or expressions alike.
Kernels, shape rules and gradients all read it, and backends get its results from the shape analysis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, Self, TypeVar

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Dim, ceil_div, maximum, minimum
from foxfire.operators.kit.arrays import check_choice, mismatch
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.parameters import Window
from foxfire.operators.kit.shapes import ShapeSite, UnknownError

Ints = Sequence[int] | None
Size = TypeVar("Size", bound=Dim)


@dataclass(frozen=True)
class Axis(Generic[Size]):
    """A window along one axis: it takes `count` positions over `size` elements padded by `before` and `after`."""

    size: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size

    @property
    def span(self) -> Any:
        """The length that one window covers."""
        return _span(self.kernel, self.dilation)

    @property
    def room(self) -> Any:
        """How far a window can move within the padded axis. It is negative if the window is too long."""
        padded: Any = self.size
        return padded + self.before + self.after - self.span

    @property
    def reach(self) -> Any:
        """The padded length that all the windows cover. With `ceil_mode` it can go beyond `after`."""
        return (self.count - 1) * self.stride + self.span

    def tap(self, offset: int) -> slice:
        """The padded elements that one element of the kernel meets, one for each position."""
        start = offset * self.dilation
        return slice(start, start + self.count * self.stride, self.stride)


def _span(kernel: Dim, dilation: int) -> Dim:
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


@dataclass(frozen=True)
class WindowAttributes:
    """The attributes that convolutions and pools share."""

    kernel_shape: Ints = None
    strides: Ints = None
    dilations: Ints = None
    pads: Ints = None
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0

    def __post_init__(self) -> None:
        check_choice("auto_pad", self.auto_pad or "NOTSET", ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"))

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        given = node.attributes
        return cls(**{each.name: given[each.name].value for each in fields(cls) if each.name in given})

    @property
    def keeps_size(self) -> bool:
        """Whether the padding is whatever gives a position for each stride."""
        return self.auto_pad.startswith("SAME")

    @property
    def odd_before(self) -> int:
        """1 if the odd element of such padding goes before the image."""
        return int(self.auto_pad == "SAME_LOWER")

    @property
    def rounds_up(self) -> bool:
        return bool(self.ceil_mode) and self._has_pads

    @property
    def _has_pads(self) -> bool:
        return self.auto_pad in ("", "NOTSET")

    def steps(self, rank: int) -> list[tuple[int, int, int, int]]:
        """For each axis: the stride, the dilation, and the stated padding before and after."""
        strides, dilations = per_axis("strides", self.strides, rank, 1), per_axis("dilations", self.dilations, rank, 1)
        pads = per_axis("pads", self.pads if self._has_pads else None, 2 * rank, 0)
        return list(zip(strides, dilations, pads[:rank], pads[rank:], strict=True))

    def over(self, sizes: Sequence[Size], kernels: Sequence[Size]) -> list[Axis[Size]]:
        """The windows over an image. A count means nothing where the window does not fit."""
        if not sizes or len(kernels) != len(sizes):
            raise mismatch(f"a kernel of rank {len(kernels)} does not fit {len(sizes)} spatial dimensions")
        steps = self.steps(len(sizes))
        return [self._along(size, kernel, *step) for size, kernel, step in zip(sizes, kernels, steps, strict=True)]

    def _along(self, size: Dim, kernel: Dim, stride: int, dilation: int, before: Dim, after: Dim) -> Axis[Any]:
        span = _span(kernel, dilation)
        if self.keeps_size:
            count = ceil_div(size, stride)
            total = maximum((count - 1) * stride + span - size, 0)
            before = (total + self.odd_before) // 2
            after = total - before
        elif self.rounds_up:  # That adds a last, partial window, unless it would start beyond the input.
            count = minimum(ceil_div(size + before + after - span, stride) + 1, ceil_div(size + before, stride))
        else:
            count = (size + before + after - span) // stride + 1
        return Axis(size, kernel, stride, dilation, before, after, count)

    def transposed(
        self, counts: Sequence[Size], kernels: Sequence[Size], output_padding: Ints, output_shape: Ints
    ) -> list[Axis[Size]]:
        """The windows of the convolution that leads from a ConvTranspose's output back to its input."""
        rank = len(counts)
        extras = per_axis("output_padding", output_padding, rank, 0)
        # Some exporters put the batch and the channels in front.
        stated = per_axis("output_shape", output_shape[-rank:], rank, 0) if output_shape else None
        axes: list[Axis[Any]] = []
        for index, (stride, dilation, before, after) in enumerate(self.steps(rank)):
            count, kernel = counts[index], kernels[index]
            whole = (count - 1) * stride + _span(kernel, dilation) + extras[index]
            size: Dim = whole - before - after
            cut: Dim = before
            if stated or self.keeps_size:
                size = stated[index] if stated else count * stride
                excess = maximum(whole - size, 0)  # An output that is too long for the windows ends in zeros.
                cut = (excess + (self.auto_pad != "SAME_UPPER")) // 2
            axes.append(Axis(size, kernel, stride, dilation, cut, whole - size - cut, count))
        return axes


def slide(
    window: WindowAttributes, sizes: Sequence[int], kernels: Ints = None, *, may_overhang: bool = False
) -> list[Axis[int]]:
    """For a kernel: the windows, which must fit. `kernels` defaults to the attribute.

    A window that `may_overhang` still has one position if it is too long by less than a stride, as in ONNX Runtime.
    """
    kernels = kernels or window.kernel_shape or ()
    axes = window.over(sizes, kernels)
    per_axis("kernel_shape", kernels, len(sizes), 1)
    if may_overhang:
        axes = [replace(axis, count=1) if axis.size and -axis.stride < axis.room < 0 else axis for axis in axes]
    for axis in axes:
        if axis.count < 0 or (axis.size and not axis.count):
            raise mismatch(f"a window of {axis.span} does not fit a padded dimension of {axis.room + axis.span}")
    return axes


def window_of(site: ShapeSite, kernels: Shape) -> WindowAttributes:
    """For a shape rule: the node's attributes, which must suit a kernel of this shape."""
    window = WindowAttributes.of(site.node)
    try:
        window.steps(len(kernels))
    except FoxfireError as error:
        if error.status != Status.MISMATCHING_SHAPE:
            raise
        site.refuse(f"strides, dilations and pads do not fit {len(kernels)} spatial axes")
    for size in kernels:
        site.require_nonnegative(size - 1, "the kernel is empty")
    return window


def window_counts(site: ShapeSite, image: Shape, kernels: Shape) -> Shape:
    """For a shape rule: the number of window positions along each axis."""
    window = window_of(site, kernels)
    axes = window.over(image, kernels)
    message = "a window of {} does not fit an axis of {} with its padding"
    for axis in axes:
        if window.keeps_size:
            site.assume_nonnegative(axis.size - 1, "the image is empty")
            continue
        if isinstance(axis.count, int) and axis.count < 1:
            raise UnknownError
        site.assume_nonnegative(axis.room + (axis.stride - 1) * window.rounds_up, message, axis.span, axis.size)
        if window.rounds_up:
            site.assume_nonnegative(minimum(axis.span - 1 - axis.after, axis.size - 1), message, axis.span, axis.size)
    publish_window(site, axes)
    return tuple(axis.count for axis in axes)


def publish_window(site: ShapeSite, axes: Sequence[Axis[Dim]]) -> None:
    columns = ((axis.kernel, axis.stride, axis.dilation, axis.before, axis.after) for axis in axes)
    site.parameters["window"] = Window(*zip(*columns, strict=True))
