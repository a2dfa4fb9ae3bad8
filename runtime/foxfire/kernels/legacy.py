"""The early opsets of operators whose attributes have since been dropped or have become inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.kernels import activations, casts, elementwise, indexing, layout, linalg, normalization
from foxfire.kernels.common import along, broadcast_shape, mismatch, normalize_axis, scalar
from foxfire.kernels.registry import find_kernel, kernel

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _meaning(op_type: str, opset: int) -> Callable[..., Any]:
    found = find_kernel("", op_type, opset)
    assert found is not None
    return found.function


def _without_hint(op_type: str) -> Callable[..., Any]:
    """Opset 1 has `consumed_inputs`, a hint about memory that changes no result."""

    def apply(*inputs: Array, consumed_inputs: object = None, **attributes: Any) -> Any:
        return _meaning(op_type, 6)(*inputs, **attributes)

    return apply


def _with_explicit_broadcast(op_type: str) -> Callable[..., Array]:
    """Before opset 7 only the second input broadcasts, when asked to, and its dimensions start at `axis`."""

    def apply(
        a: Array, b: Array, *, axis: int | None = None, broadcast: int = 0, consumed_inputs: object = None
    ) -> Array:
        if broadcast and b.size == 1:
            b = b.reshape(())
        elif broadcast and axis is not None:
            b = b.reshape(b.shape + (1,) * (a.ndim - normalize_axis(axis, a.ndim) - b.ndim))
        if (broadcast_shape(a.shape, b.shape) if broadcast else b.shape) != a.shape:
            raise mismatch(f"shape {list(b.shape)} does not fit {list(a.shape)} with broadcast={broadcast}")
        return _meaning(op_type, 7)(a, b)

    return apply


for _name in (
    *("Abs", "Ceil", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Sqrt", "Max", "Mean", "Min", "Sum", "Clip"),
    *("Elu", "HardSigmoid", "LeakyRelu", "PRelu", "Relu", "Sigmoid", "Tanh", "InstanceNormalization"),
):
    kernel(_name)(_without_hint(_name))
for _name in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"):
    kernel(_name)(_with_explicit_broadcast(_name))


@kernel("Selu")
def selu(x: Array, *, alpha: float = 1.6732, gamma: float = 1.0507, consumed_inputs: object = None) -> Array:
    return activations.selu(x, alpha=alpha, gamma=gamma)


@kernel("PRelu", since=6)
def prelu(x: Array, slope: Array) -> Array:
    """A vector of slopes has one for each channel."""
    by_channel = slope.ndim == 1 and x.shape[1:2] == slope.shape
    return activations.prelu(x, along(slope, 1, x.ndim) if by_channel else slope)


@kernel("Clip", since=6)
def clip(x: Array, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT) -> Array:
    return elementwise.clip(x, np.array(min), np.array(max))


@kernel("Cast")
def cast(x: Array, *, to: str) -> Array:
    if to not in ir.DataType.__members__:
        raise FoxfireError(Status.INVALID_DATATYPE, f"{to!r} is not an ONNX element type")
    return casts.cast(x, to=ir.DataType[to])


@kernel("Gemm")
def gemm(a: Array, b: Array, c: Array, *, broadcast: int = 0, **attributes: Any) -> Array:
    return linalg.gemm(a, b, c, **attributes)


@kernel("Reshape")
def reshape(x: Array, *, shape: Sequence[int] = (), consumed_inputs: object = None) -> Array:
    return layout.reshape(x, shape)


@kernel("Squeeze")
def squeeze(x: Array, *, axes: Sequence[int] | None = None) -> Array:
    return layout.squeeze(x, axes or None)


@kernel("Unsqueeze")
def unsqueeze(x: Array, *, axes: Sequence[int]) -> Array:
    return layout.unsqueeze(x, axes)


@kernel("Split")
def split(
    x: Array, sizes: Array | None = None, *, split: Sequence[int] | None = None, axis: int = 0, output_count: int
) -> tuple[Array, ...]:
    return layout.split_evenly(x, split if sizes is None else sizes, axis=axis, output_count=output_count)


@kernel("Slice")
def slice_of(x: Array, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None) -> Array:
    return indexing.slice_of(x, starts, ends, axes)


@kernel("Tile")
def tile(x: Array, tiles: Array, axis: Array) -> Array:
    repeats = [1] * x.ndim
    repeats[normalize_axis(int(scalar(axis, "axis")), x.ndim)] = int(scalar(tiles, "tiles"))
    return layout.tile(x, repeats)


@kernel("BatchNormalization")
def batch_normalization(
    x: Array,
    *parameters: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
    consumed_inputs: object = None,
    output_count: int,
) -> tuple[Array, ...]:
    """Asking for the statistics selects training. Without `spatial`, each element of an example is a channel."""
    by_element = not spatial and parameters[0].size == math.prod(x.shape[1:])
    y, *statistics = normalization.batch_normalization(
        x.reshape(len(x), parameters[0].size) if by_element else x,
        *parameters,
        epsilon=epsilon,
        momentum=momentum,
        training_mode=output_count > 1 and not is_test,
    )
    return y.reshape(x.shape), *statistics
