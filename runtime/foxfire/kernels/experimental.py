"""The experimental operators that ONNX dropped with opset 10. Converters from Core ML and Caffe2 wrote them."""

from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels import indexing, layout, normalization
from foxfire.kernels.checks import check_rank
from foxfire.kernels.common import along, in_float32, invalid_value, mismatch
from foxfire.kernels.registry import kernel
from foxfire.kernels.sums import mean_along

kernel("DynamicSlice")(indexing.slice_of)
# ONNX Runtime leaves these two in a model that it has optimised for a GPU.
kernel("MemcpyFromHost")(layout.identity)
kernel("MemcpyToHost")(layout.identity)


@kernel("Affine")
@in_float32
def affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


@kernel("Scale")
@in_float32
def scaled(x: Array, *, scale: float = 1.0) -> Array:
    return scale * x


@kernel("ScaledTanh")
@in_float32
def scaled_tanh(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * np.tanh(beta * x)


@kernel("ParametricSoftplus")
@in_float32
def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * np.logaddexp(beta * x, 0)


@kernel("ImageScaler")
@in_float32
def image_scaler(x: Array, *, bias: Sequence[float] = (), scale: float = 1.0) -> Array:
    check_rank("the image", x, 4)
    if bias and len(bias) != x.shape[1]:
        raise mismatch(f"expected a bias for each of {x.shape[1]} channels, got {len(bias)}")
    return scale * x + along(np.array(bias or [0], x.dtype), 1, 4)


@kernel("Crop")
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


@kernel("MeanVarianceNormalization")
@in_float32
def mean_variance_normalization(x: Array, *, across_channels: int = 0, normalize_variance: int = 1) -> Array:
    check_rank("the image", x, 4)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    return normalization.mean_variance_normalization(x, axes=axes) if normalize_variance else x - mean_along(x, axes)
