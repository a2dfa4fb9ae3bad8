"""From a range of values to the scale and zero point of its codes."""

from typing import NamedTuple

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.glow.quantized import round_away
from foxfire.operators.kit.arrays import DType

SCHEMAS = ("asymmetric", "symmetric", "symmetric-unsigned", "symmetric-power2")
_CENTRED = 1.19e-7


class Coding(NamedTuple):
    """A code q means scale * (q - zero_point). Both are scalars, or vectors along `axis`."""

    scale: Array
    zero_point: Array
    axis: int | None = None

    def encode(self, x: Array) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(x.ndim)]
        precise = np.float64 if self.zero_point.itemsize > 2 else np.float32
        codes = np.rint(x / self.scale.reshape(shape).astype(precise)) + self.zero_point.reshape(shape)
        bounds = np.iinfo(self.zero_point.dtype)
        return np.asarray(np.clip(codes, bounds.min, bounds.max)).astype(self.zero_point.dtype)


def coding_for(low: Array | float, high: Array | float, dtype: DType, schema: str, axis: int | None = None) -> Coding:
    """The coding of one range, or of one for each position of `axis`."""
    # A bias leaves room in int32 for the sum that it is added to.
    least, most = (-(2**29), 2**29 - 1) if dtype == np.int32 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
    is_offset = (low == 0) if schema == "symmetric-unsigned" else np.array(schema == "asymmetric")
    scale = np.where(is_offset, (high - low) / (most - least), np.maximum(low / least, high / most))
    scale = np.where(scale == 0, 0.1, np.maximum(scale, np.finfo(np.float32).tiny))
    is_centred = np.abs(low + high) <= _CENTRED * np.minimum(high - low, 1)
    zero_point = np.where(is_offset & ~is_centred, np.clip(round_away(least - low / scale), least, most), 0)
    if schema == "symmetric-power2":
        scale = np.exp2(np.ceil(np.log2(scale)))
    return Coding(np.asarray(scale, np.float32), zero_point.astype(dtype), axis)


def extremes(x: Array, axis: int | None) -> tuple[Array, Array]:
    """The range of a tensor, or that of each position of `axis`, widened to hold zero."""
    others = tuple(each for each in range(x.ndim) if each != axis)
    return x.min(others, initial=0), x.max(others, initial=0)
