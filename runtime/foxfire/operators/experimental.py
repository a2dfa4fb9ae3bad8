"""The experimental operators that ONNX dropped with opset 10. Converters from Core ML and Caffe2 wrote them."""

from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.kit.arrays import along, in_float32, invalid_value, mismatch
from foxfire.operators.kit.axes import every_axis, first_axis
from foxfire.operators.kit.checks import check_rank
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.record import operator
from foxfire.operators.tensors import reshaping, slicing
from foxfire.operators.traits import Trait

operator("DynamicSlice", kernels={1: slicing.slice_of})


@in_float32
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


@in_float32
def scaled(x: Array, *, scale: float = 1.0) -> Array:
    return scale * x


@in_float32
def scaled_tanh(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * np.tanh(beta * x)


@in_float32
def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * np.logaddexp(beta * x, 0)


def _unary_without_schema_shape(site: ShapeSite) -> None:
    site.output(site.shape(0), dtype=site.info(0).dtype)


operator("MemcpyFromHost", kernels={1: reshaping.identity}, shape=_unary_without_schema_shape, batch_axes=every_axis)
operator("MemcpyToHost", kernels={1: reshaping.identity}, shape=_unary_without_schema_shape, batch_axes=every_axis)
operator(
    "Affine", kernels={1: affine}, traits=Trait.ELEMENTWISE, shape=_unary_without_schema_shape, batch_axes=every_axis
)
operator(
    "Scale", kernels={1: scaled}, traits=Trait.ELEMENTWISE, shape=_unary_without_schema_shape, batch_axes=every_axis
)
operator(
    "ScaledTanh",
    kernels={1: scaled_tanh},
    traits=Trait.ELEMENTWISE,
    shape=_unary_without_schema_shape,
    batch_axes=every_axis,
)
operator(
    "ParametricSoftplus",
    kernels={1: parametric_softplus},
    traits=Trait.ELEMENTWISE,
    shape=_unary_without_schema_shape,
    batch_axes=every_axis,
)


@in_float32
def image_scaler(x: Array, *, bias: Sequence[float] = (), scale: float = 1.0) -> Array:
    check_rank("the image", x, 4)
    if bias and len(bias) != x.shape[1]:
        raise mismatch(f"expected a bias for each of {x.shape[1]} channels, got {len(bias)}")
    return scale * x + along(np.array(bias or [0], x.dtype), 1, 4)


def _image_scaler_shape(site: ShapeSite) -> None:
    site.expect(0, None, len(site.attribute("bias", ())) or None, None, None)
    _unary_without_schema_shape(site)


operator("ImageScaler", kernels={1: image_scaler}, shape=_image_scaler_shape, batch_axes=first_axis)


def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    """`scale` is the height and width to keep, and takes the place of the bottom and right borders."""
    check_rank("the image", x, 4)
    if len(border) != 4 or len(scale) not in (0, 2) or min([*border, *scale]) < 0:
        raise invalid_value(f"expected 4 borders and 0 or 2 sizes, none negative, got {list(border)} and {list(scale)}")
    (left, top, right, bottom), (height, width) = border, x.shape[2:]
    rows, columns = scale or (height - top - bottom, width - left - right)
    if min(rows, columns) < 0 or top + rows > height or left + columns > width:
        raise mismatch(f"cannot crop an image of {height} by {width} with border {list(border)}")
    return x[:, :, top : top + rows, left : left + columns]


def _crop_shape(site: ShapeSite) -> None:
    (batch, channels, height, width), (left, top, right, bottom) = site.shape(0, 4), site.attribute("border")
    rows, columns = map(site.size, site.attribute("scale") or (height - top - bottom, width - left - right))
    for spare in (left, top, right, bottom, height - top - rows, width - left - columns):
        site.require_nonnegative(spare, "the border does not fit an image of {} by {}", height, width)
    site.output((batch, channels, rows, columns), dtype=site.info(0).dtype)


operator("Crop", kernels={1: crop}, shape=_crop_shape, batch_axes=first_axis)
