"""Operators that converters from PyTorch and TensorFlow write where the standard has none, or had none yet."""

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.kit.arrays import check_choice, full, in_float32, ints, mismatch
from foxfire.operators.kit.checks import check_positive, check_range, check_rank, check_shape, check_type
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.record import MICROSOFT, operator
from foxfire.operators.tensors import generators, indexing, layout, reshaping
from foxfire.operators.tensors.layout import trilu_axes
from foxfire.operators.traits import Role, Trait

operator("ExpandDims", MICROSOFT, kernels={1: reshaping.unsqueeze})
operator("GatherND", MICROSOFT, kernels={1: indexing.gather_nd}, inputs=(Role.DATA, Role.INDICES), traits=Trait.LOOKUP)
operator("Trilu", MICROSOFT, kernels={1: layout.trilu})


def range_of(start: Array, limit: Array, delta: Array | None = None) -> Array:
    return generators.range_of(start, limit, np.ones_like(start) if delta is None else delta)


operator("Range", MICROSOFT, kernels={1: range_of})


@in_float32
def inverse(x: Array) -> Array:
    """A singular matrix gives NaN, and leaves the others of its batch alone."""
    check_type("X", x, "float32", "float64")
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise mismatch(f"expected square matrices, got shape {list(x.shape)}")
    singular = (np.linalg.slogdet(x).sign == 0)[..., None, None]
    return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(x.shape[-1], dtype=x.dtype), x)))


def _inverse_shape(site: ShapeSite) -> None:
    *batch, rows, columns = site.shape(0, min_rank=2)
    size = site.equal(rows, columns, "the rows and columns")
    site.output_like(0, (*batch, size, size))


operator("Inverse", MICROSOFT, kernels={1: inverse}, shape=_inverse_shape, batch_axes=trilu_axes)


@in_float32
def crop_and_resize(
    x: Array, boxes: Array, images: Array, size: Array, *, extrapolation_value: float = 0.0, mode: str = "bilinear"
) -> Array:
    """A box is (top, left, bottom, right), in fractions of the way from the first pixel to the last."""
    check_choice("mode", mode.lower(), ("bilinear", "nearest"))
    check_rank("X", x, 4)
    check_type("X", x, "float32", "float64")
    check_shape("rois", boxes, None, 4)
    check_shape("batch_indices", check_range("batch index", images, len(x)), len(boxes))
    check_shape("crop_size", size, 2)
    height, width = (check_positive("crop_size", each) for each in ints(size))
    y = full((len(boxes), x.shape[1], height, width), extrapolation_value, x.dtype)
    for crop, (top, left, bottom, right), image in zip(y, boxes, images, strict=True):
        kept_rows, rows = _samples(top, bottom, height, x.shape[2])
        kept_columns, columns = _samples(left, right, width, x.shape[3])
        strip = _interpolated(x[image].swapaxes(1, 2), rows, mode).swapaxes(1, 2)
        crop[:, kept_rows[:, None], kept_columns] = _interpolated(strip, columns, mode)
    return y


def _crop_and_resize_shape(site: ShapeSite) -> None:
    (boxes,) = site.shape(2, 1)
    site.expect(1, boxes, 4)
    site.expect(3, 2)
    size = (None, None) if site.is_dynamic(3) else site.contents(3)
    for dim in size:
        if dim is not None:
            site.require_nonnegative(dim - 1, "crop_size must be positive, got {}", dim)
    site.output((boxes, site.shape(0, 4)[1], *size), dtype=site.info(0).dtype)


operator("CropAndResize", MICROSOFT, kernels={1: crop_and_resize}, shape=_crop_and_resize_shape)


def _samples(start: Array, end: Array, count: int, size: int) -> tuple[Array, Array]:
    """Which of `count` evenly spaced points lie on an axis of the image, and where."""
    if count == 1:
        places = np.array([(start + end) / 2 * (size - 1)])
    else:
        places = start * (size - 1) + np.arange(count, dtype=start.dtype) * ((end - start) * (size - 1) / (count - 1))
        places[-1] = end * (size - 1)  # Rounding must not push it off the image.
    kept = np.flatnonzero((places >= 0) & (places <= size - 1))
    return kept, places[kept]


def _interpolated(x: Array, places: Array, mode: str) -> Array:
    """Samples of the last axis."""
    below = np.floor(places)
    if mode.lower() == "nearest":
        return x[..., (below + (places - below >= 0.5)).astype(np.intp)]
    low, high = x[..., below.astype(np.intp)], x[..., np.ceil(places).astype(np.intp)]
    return low + (high - low) * (places - below)
