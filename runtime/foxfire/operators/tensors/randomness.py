"""Random operators. A node with a seed gives the same numbers each time it runs, since a run leaves no state."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array, numpy_type, type_code
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import invalid_value, scalar, widen
from foxfire.operators.kit.axes import every_axis
from foxfire.operators.kit.checks import check_rank
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.numeric.softmax import softmax
from foxfire.operators.record import operator
from foxfire.operators.tensors.generators import shape_of_example
from foxfire.operators.traits import Role, Trait


def _generator(seed: float | None, shape: Sequence[int]) -> np.random.Generator:
    """A source for a tensor of this shape."""
    check_tensor_size(shape, 8)
    return np.random.default_rng(None if seed is None else int(np.float64(seed).view(np.uint64)))


def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    return np.asarray(_generator(seed, shape).standard_normal(shape) * scale + mean).astype(numpy_type(dtype))


def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Array:
    y = np.asarray(_generator(seed, shape).random(shape) * (high - low) + low).astype(numpy_type(dtype))
    y[y == high] = low  # Rounding can reach the end that the interval leaves out.
    return y


def _random_shape(site: ShapeSite) -> None:
    site.output([site.size(dim) for dim in site.attribute("shape")], dtype=ir.DataType(site.attribute("dtype", 1)))


operator("RandomNormal", kernels={1: random_normal}, traits=Trait.RANDOM, shape=_random_shape)
operator("RandomUniform", kernels={1: random_uniform}, traits=Trait.RANDOM, shape=_random_shape)


def random_normal_like(x: Array, *, dtype: int = 0, **distribution: float) -> Array:
    return random_normal(shape=x.shape, dtype=dtype or type_code(x.dtype), **distribution)


operator("RandomNormalLike", kernels={1: random_normal_like}, traits=Trait.RANDOM, shape=shape_of_example)


def random_uniform_like(x: Array, *, dtype: int = 0, **distribution: float) -> Array:
    return random_uniform(shape=x.shape, dtype=dtype or type_code(x.dtype), **distribution)


operator("RandomUniformLike", kernels={1: random_uniform_like}, traits=Trait.RANDOM, shape=shape_of_example)


def bernoulli(p: Array, *, dtype: int = 0, seed: float | None = None) -> Array:
    return np.asarray(_generator(seed, p.shape).random(p.shape) < widen(p)).astype(
        numpy_type(dtype) if dtype else p.dtype
    )


operator("Bernoulli", kernels={15: bernoulli}, traits=Trait.RANDOM, shape=shape_of_example)


def multinomial(logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Array:
    check_rank("input", logits, 2)
    (rows, classes), shape = logits.shape, (len(logits), sample_size)
    ends = np.cumsum(softmax(logits.astype(np.float64)), 1)
    if rows and (not classes or np.isnan(ends).any()):
        raise invalid_value("each row needs a finite log-probability, and none may be NaN or +infinity")
    # Row r is moved to [2r, 2r + 1], so that one search serves all rows.
    row = np.arange(rows)[:, None]
    draws = np.minimum(2 * row + _generator(seed, shape).random(shape), np.nextafter(2 * row + 1, 0))
    found = np.searchsorted((2 * row + ends / ends[:, -1:]).ravel(), draws, "right")
    return (found - row * classes).astype(numpy_type(dtype))


operator("Multinomial", kernels={7: multinomial}, traits=Trait.RANDOM)


def dropout(
    x: Array, ratio: Array | None = None, training: Array | None = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    if training is None or not scalar(training, "training_mode"):
        return x, np.broadcast_to(True, x.shape)
    dropped = 0.5 if ratio is None else float(scalar(ratio, "ratio"))
    if not 0 <= dropped < 1:
        raise invalid_value(f"ratio must be at least 0 and below 1, got {dropped}")
    # The standard's examples are drawn from NumPy's legacy generator.
    mask = np.asarray(np.random.RandomState(None if seed is None else seed % 2**32).random(x.shape) >= dropped)
    return np.asarray(x.astype(np.float64) * mask / (1 - dropped)).astype(x.dtype), mask


def dropout_at_inference(x: Array, *, ratio: float = 0.5) -> tuple[Array, Array]:
    return dropout(x)


def dropout_with_float_mask(x: Array, **training_attributes: object) -> tuple[Array, Array]:
    """Before opset 10 the mask has the input's type. `is_test` is ignored, because old exporters left it unset."""
    return x, np.broadcast_to(np.ones((), x.dtype), x.shape)


def _dropout_shape(site: ShapeSite) -> None:
    site.output(site.shape(0))
    site.output(site.shape(0))


operator(
    "Dropout",
    kernels={1: dropout_with_float_mask, 10: dropout_at_inference, 12: dropout},
    inputs=(Role.DATA, Role.SETTING, Role.TRAINING_FLAG),
    traits=Trait.RANDOM,
    shape=_dropout_shape,
    batch_axes=every_axis,
)
