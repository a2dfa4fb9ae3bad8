"""What kernels of every family need: precision, axes, indices and checked sizes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import ml_dtypes
import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size

F = TypeVar("F", bound=Callable[..., Any])
DType: TypeAlias = np.dtype[Any]

HALF_TYPES = frozenset({np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)})


def widen(x: Any) -> Any:
    """A float16 or bfloat16 tensor as float32; any other value as it is."""
    return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype in HALF_TYPES else x


def in_float32(function: F) -> F:
    """If the first input is float16 or bfloat16, compute in float32 and round every float32 result once."""

    @functools.wraps(function)
    def widened(*inputs: Any, **attributes: Any) -> Any:
        dtype = inputs[0].dtype
        if dtype not in HALF_TYPES:
            return function(*inputs, **attributes)

        def narrow(y: Any) -> Any:
            return y.astype(dtype) if y is not None and y.dtype == np.float32 else y

        result = function(*map(widen, inputs), **attributes)
        return tuple(map(narrow, result)) if isinstance(result, tuple) else narrow(result)

    return cast(F, widened)


def invalid_value(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_VALUE, message)


def mismatch(message: str) -> FoxfireError:
    return FoxfireError(Status.MISMATCHING_SHAPE, message)


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in choices:
        known = ", ".join(map(str, choices))
        raise FoxfireError(Status.UNSUPPORTED_ATTRIBUTE, f"{name} must be one of {known}, got {value!r}")


def scalar(x: Array, name: str) -> Any:
    """The one element of a tensor, as a Python number. Exporters write scalars with rank 0 or rank 1."""
    if x.size != 1:
        raise mismatch(f"{name} must have one element, got shape {list(x.shape)}")
    return widen(x).item()


def ints(values: Array | Sequence[int]) -> list[int]:
    """A list of Python integers, from an attribute or from the input that replaced it in a later opset."""
    return list(map(int, values.ravel().tolist() if isinstance(values, np.ndarray) else values))


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise invalid_value(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Array | Sequence[int], rank: int) -> tuple[int, ...]:
    result = tuple([normalize_axis(axis, rank) for axis in ints(axes)])
    if len(set(result)) != len(result):
        raise invalid_value(f"axes {ints(axes)} name an axis twice")
    return result


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape((vector.size,) + (1,) * (rank - 1 - axis))


def index_on(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one non-negative axis."""
    return (slice(None),) * axis + (index,)


def check_indices(indices: Array, size: int) -> None:
    """Refuse an index outside [-size, size)."""
    for index in (int(indices.min()), int(indices.max())) if indices.size > 2 else indices.ravel().tolist():
        if not -size <= index < size:
            raise invalid_value(f"index {index} is out of range for a dimension of size {size}")


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """Broadcast in Python integers, so that a huge result is refused by size and not by overflow."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1 and dim != result[axis]:
                raise mismatch(f"shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast")
    return tuple(result)


def check_broadcast(*inputs: Array, itemsize: int | None = None) -> None:
    """Refuse inputs that do not broadcast, or whose result is too large. The last input gives the element size."""
    longest = max([x.shape for x in inputs], key=len)
    for x in inputs:
        # A scalar or a bias, as most are, cannot make the result larger than an input.
        if x.size != 1 and x.shape != longest[len(longest) - x.ndim :]:
            return check_tensor_size(broadcast_shape(*[x.shape for x in inputs]), itemsize or inputs[-1].itemsize)


def full(shape: Sequence[int], value: Any, dtype: DType) -> Array:
    """np.full for a shape that a model or a request chose."""
    check_tensor_size(shape, dtype.itemsize)
    return np.full(shape, value, dtype)


def zero_of(dtype: DType) -> Any:
    """What an operator fills with by default: 0, False or the empty string."""
    return "" if dtype.kind == "O" else np.zeros((), dtype)


def lowest(dtype: DType) -> Any:
    """The identity of a maximum."""
    return False if dtype.kind == "b" else np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf


def highest(dtype: DType) -> Any:
    """The identity of a minimum."""
    return True if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else np.inf
