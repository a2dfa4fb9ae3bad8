"""Resize and Upsample. Interpolation is separable, so the axes are resized one at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Dim, minimum
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import (
    along,
    check_choice,
    highest,
    ints,
    invalid_value,
    lowest,
    mismatch,
    normalize_axes,
    widen,
)
from foxfire.operators.kit.axes import OPAQUE, AxesSite, Flow
from foxfire.operators.kit.shapes import ShapeSite, UnknownError
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait

_CROP = "tf_crop_and_resize"
_TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", _CROP),
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# With more taps than this, one gather of them all replaces a pass for each.
_FEW_TAPS = 8


@dataclass(frozen=True)
class _Stretch:
    """How one axis goes from `size` to `count` elements. The scale is exact if it comes from sizes."""

    axis: int
    size: int
    count: int
    scale: Fraction | np.float32
    start: float = 0.0
    end: float = 1.0

    def _unscale(self, positions: Array) -> Array:
        # Multiplying first keeps a tie a tie. A given scale was rounded to float32, and so is the quotient.
        if isinstance(self.scale, Fraction):
            return positions * self.scale.denominator / self.scale.numerator
        return (positions / self.scale).astype(np.float32).astype(np.float64)

    def sources(self, transformation: str) -> Array:
        """The coordinate in the input of each element of the output."""
        check_tensor_size([self.count], 8)
        positions, last = np.arange(self.count, dtype=np.float64), self.size - 1
        if transformation == _CROP:
            share = positions * last / (self.count - 1) if self.count > 1 else positions + last / 2
            return (self.start * last + share * (self.end - self.start)).astype(np.float32).astype(np.float64)
        if transformation == "align_corners":
            return positions * last / max(1, self.count - 1)
        if transformation == "asymmetric" or (transformation == "pytorch_half_pixel" and self.count == 1):
            return self._unscale(positions)
        centres = self._unscale(positions + 0.5)
        if transformation == "half_pixel_symmetric":
            centres += (self.size - self._unscale(np.array(float(self.count)))) / 2
        return centres if transformation == "tf_half_pixel_for_nn" else centres - 0.5


def _by_scales(dims: Sequence[int], scales: Array) -> list[tuple[int, Fraction | np.float32]]:
    factors = scales.astype(np.float32).ravel()
    counts = np.array(dims, np.float32) * factors  # In float32, 0.7 of 10 is 7.
    if not (np.isfinite(counts) & (factors > 0)).all():
        raise invalid_value(f"scales must be positive and finite, got {factors.tolist()}")
    return [
        (dim if factor == 1 else int(count), factor) for dim, count, factor in zip(dims, counts, factors, strict=True)
    ]


def _by_sizes(dims: Sequence[int], sizes: Array, policy: str) -> list[tuple[int, Fraction | np.float32]]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    counts = ints(sizes)
    if min(counts) < 0:
        raise FoxfireError(Status.INVALID_SHAPE, f"sizes {counts} must not be negative")
    if any(count and not dim for dim, count in zip(dims, counts, strict=True)):
        raise mismatch(f"cannot resize the empty dimensions of {list(dims)} to {counts}")
    ratios = [Fraction(count, dim) if dim else Fraction(1) for dim, count in zip(dims, counts, strict=True)]
    if policy != "stretch":
        ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * len(dims)
    return [(math.floor(dim * ratio + Fraction(1, 2)), ratio) for dim, ratio in zip(dims, ratios, strict=True)]


def _stretches(
    x: Array, roi: Array | None, scales: Array | None, sizes: Array | None, axes: Sequence[int] | None, policy: str
) -> list[_Stretch]:
    chosen = normalize_axes(axes or range(x.ndim), x.ndim)
    # Before opset 13 an empty tensor stands for an input that is left out.
    given = [each for each in (scales, sizes) if each is not None and each.size]
    if len(given) != 1:
        raise invalid_value(f"expected either scales or sizes, got {'both' if given else 'neither'}")
    if given[0].size != len(chosen):
        raise mismatch(f"expected {len(chosen)} scales or sizes, got {given[0].size}")
    bounds = [0.0] * len(chosen) + [1.0] * len(chosen) if roi is None or not roi.size else widen(roi).ravel().tolist()
    if len(bounds) != 2 * len(chosen):
        raise mismatch(f"expected a roi of {2 * len(chosen)} elements, got {len(bounds)}")
    if not all(map(math.isfinite, bounds)):
        raise invalid_value(f"the roi must be finite, got {bounds}")
    dims = [x.shape[axis] for axis in chosen]
    targets = _by_scales(dims, given[0]) if given[0] is scales else _by_sizes(dims, given[0], policy)
    return [_Stretch(axis, dims[i], *targets[i], *bounds[i :: len(chosen)]) for i, axis in enumerate(chosen)]


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def _cubic(a: float, distance: Array) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@dataclass(frozen=True)
class _Filter:
    """`weight` is a function of the distance, and is zero from `radius` on."""

    weight: Callable[[Array], Array]
    radius: int
    antialias: int
    exclude_outside: int

    def apply(self, x: Array, stretch: _Stretch, sources: Array) -> Array:
        axis, squeeze = stretch.axis, min(float(stretch.scale), 1) if self.antialias else 1
        reach = math.ceil(self.radius / squeeze)
        check_tensor_size((len(sources), 2 * reach), 8)
        taps = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
        weights = self.weight(np.abs(taps - sources[:, None]) * squeeze)
        inside = taps.clip(0, stretch.size - 1).astype(np.intp)
        if self.exclude_outside:
            weights *= inside == taps
        totals = weights.sum(1, keepdims=True)
        weights = (weights / np.where(totals == 0, 1, totals)).astype(x.dtype)
        if 2 * reach > _FEW_TAPS:
            check_tensor_size((x.size // stretch.size, *taps.shape), x.itemsize)
            return np.einsum("...ij,ij->...i", x.swapaxes(axis, -1)[..., inside], weights).swapaxes(axis, -1)
        terms = (x.take(inside[:, tap], axis) * along(weights[:, tap], axis, x.ndim) for tap in range(2 * reach))
        return functools.reduce(lambda total, term: np.add(total, term, out=total), terms)


def _rounded_to(y: Array, dtype: np.dtype) -> Array:
    if dtype.kind in "iu" and y.dtype != dtype:
        # The largest 64-bit integers round up, out of range, as floats.
        y = np.rint(y).clip(lowest(dtype), np.nextafter(float(highest(dtype) + 1), 0))
    return y.astype(dtype, copy=False)


def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    if mode == "nearest":
        check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMATIONS)
    dtype, crops = x.dtype, coordinate_transformation_mode == _CROP
    stretches = _stretches(x, roi if crops else None, scales, sizes, axes, keep_aspect_ratio_policy)
    if mode != "nearest":
        if dtype.kind in "bO":
            raise FoxfireError(Status.UNSUPPORTED_DATATYPE, f"mode {mode!r} needs numbers to interpolate")
        x = x.astype(np.promote_types(dtype, np.float32) if dtype.kind in "iu" else widen(x[:0]).dtype, copy=False)
    counts = {stretch.axis: stretch.count for stretch in stretches}
    shape = [counts.get(axis, dim) for axis, dim in enumerate(x.shape)]
    check_tensor_size(shape, x.itemsize)
    if 0 in shape:
        return np.empty(shape, dtype)
    weight, radius = (functools.partial(_cubic, cubic_coeff_a), 2) if mode == "cubic" else (_triangle, 1)
    beyond = []
    # Shrinking comes first, so that no step is larger than both the input and the output. Gathering along the
    # last axis is the slowest, so it is done while the tensor is smallest.
    for stretch in sorted(stretches, key=lambda s: (s.count > s.size, -s.axis if s.count > s.size else s.axis)):
        if stretch.scale == 1 and (stretch.start, stretch.end) == (0, 1):
            continue
        sources = stretch.sources(coordinate_transformation_mode)
        if crops:
            beyond.append(along((sources < 0) | (sources > stretch.size - 1), stretch.axis, x.ndim))
            sources = sources.clip(0, stretch.size - 1)
        if mode == "nearest":
            x = x.take(_ROUNDINGS[nearest_mode](sources).clip(0, stretch.size - 1).astype(np.intp), stretch.axis)
        else:
            x = _Filter(weight, radius, antialias, exclude_outside).apply(x, stretch, sources)
    for outside in beyond:
        np.copyto(x, "" if dtype.kind == "O" else extrapolation_value, "unsafe", outside)
    return _rounded_to(x, dtype)


def resize_from_corner(x: Array, scales: Array, *, mode: str = "nearest") -> Array:
    """Before opset 11 coordinates are asymmetric. The nearest element is the one before, or if shrinking, after."""
    mode = "linear" if mode == "bilinear" else mode
    stretch = functools.partial(resize, mode=mode, coordinate_transformation_mode="asymmetric")
    smaller = stretch(x, scales=np.minimum(scales, 1), nearest_mode="ceil")
    return stretch(smaller, scales=np.maximum(scales, 1), nearest_mode="floor")


def upsample(x: Array, *, scales: Sequence[float], mode: str = "nearest") -> Array:
    return resize_from_corner(x, np.array(scales, np.float32), mode=mode)


def upsample_image(x: Array, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Array:
    return upsample(x, scales=(1, 1, height_scale, width_scale), mode=mode)


def _resize_axes(site: AxesSite) -> Flow:
    # Cropping, and this old mode, move the samples of an axis whose length stays.
    mode = site.node.attributes.get_string("coordinate_transformation_mode", "")
    return OPAQUE if mode.startswith("tf_") else site.shared(site.all_but(site.axes))


def _scaled(site: ShapeSite, size: Dim, scale: float) -> Dim | None:
    """The kernel multiplies in float32. For a size that is not known, that product must be exact."""
    if not 0 < scale < math.inf:
        raise UnknownError
    if scale == 1:
        return size
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    if ratio.denominator > 256:
        return None
    site.assume_nonnegative(2**24 - size * ratio.numerator, "an axis of {} is too long to scale exactly", size)
    return size * ratio.numerator // ratio.denominator


def _resize_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    axes = site.axes(site.attribute("axes") or range(len(shape)), len(shape))
    sizes = list[Dim | None]([None] * len(axes))
    scaled: set[int] = set()  # A scale of 1.2 moves the samples of an axis of 3, though its length stays.
    if site.has(3) and site.info(3).shape != (0,):
        if not site.is_dynamic(3) and site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = list(map(site.size, site.contents(3)))
    else:
        scales = site.attribute("scales", site.constant(1 if site.opset < 11 else 2))
        if scales is not None:
            sizes = [_scaled(site, shape[axis], float(scale)) for axis, scale in zip(axes, scales, strict=True)]
            scaled = {axis for axis, scale in zip(axes, scales, strict=True) if scale != 1}
    result = list[Dim | None](shape)
    for axis, size in zip(axes, sizes, strict=True):
        result[axis] = size
        if size is not None and size != shape[axis]:
            site.assume_nonnegative(minimum(shape[axis], size) - 1, "cannot resize {} to {}", shape[axis], size)
    site.parameters["axes"] = tuple(axis for axis, dim in enumerate(shape) if axis in scaled or result[axis] != dim)
    site.output(result)


operator(
    "Resize",
    kernels={10: resize_from_corner, 11: resize},
    inputs=(Role.DATA, Role.SETTING, Role.SETTING, Role.SIZES),
    traits=Trait.RESAMPLING,
    shape=_resize_shape,
    batch_axes=_resize_axes,
)
operator(
    "Upsample",
    kernels={1: upsample_image, 7: upsample, 9: resize_from_corner},
    inputs=(Role.DATA, Role.SETTING),
    traits=Trait.RESAMPLING,
    shape=_resize_shape,
    batch_axes=_resize_axes,
)
