"""What ONNXIFI calls take and give, in process and through the client alike."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from foxfire.dtypes import type_code
from foxfire.errors import FoxfireError, Status
from foxfire.tracing import Trace

_ARRAY_OVERHEAD = 128


@dataclass(frozen=True, init=False)
class Quantization:
    """real = (integer - zero point) * scale. Several pairs divide `axis` into that many equal groups."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int

    def __init__(self, scales: Any, zero_points: Any, axis: int = 1) -> None:
        """`scales` and `zero_points` are each a number or a sequence of them."""
        scales, zero_points = np.ravel(scales), np.ravel(zero_points)
        if not scales.size or scales.size != zero_points.size:
            message = (
                f"expected as many scales as zero points, and one or more; got {scales.size} and {zero_points.size}"
            )
            raise FoxfireError(Status.INVALID_VALUE, message)
        with np.errstate(over="ignore"):
            if scales.dtype.kind not in "iuf" or not np.all((np.float32(scales) > 0) & (np.float32(scales) < np.inf)):
                raise FoxfireError(Status.INVALID_VALUE, "a scale must be a positive, finite number")
        if zero_points.dtype.kind not in "iu" or axis < 0:
            raise FoxfireError(Status.INVALID_VALUE, "a zero point must be a whole number, and the axis not negative")
        object.__setattr__(self, "scales", tuple(scales.astype(np.float32).tolist()))
        object.__setattr__(self, "zero_points", tuple(zero_points.tolist()))
        object.__setattr__(self, "axis", axis if scales.size > 1 else 1)


@dataclass(frozen=True)
class SharedMemory:
    """A window of a region that is registered with the server."""

    region: str
    byte_size: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Descriptor:
    """An input, an output or a weight. Inputs and outputs bind by position if none of them has a name.

    `value` is the data of an input or a weight, or the place for an output. `dtype` and `shape` describe what `value`
    cannot: shared memory, an `offline` weight whose data comes later, or the type in which an output is wanted.
    A `partial` input may be short on axis 0, and is padded.
    """

    name: str = ""
    value: Any = None
    dtype: Any = field(default=None, kw_only=True)
    shape: tuple[int, ...] | None = field(default=None, kw_only=True)
    quantization: Quantization | None = field(default=None, kw_only=True)
    partial: bool = field(default=False, kw_only=True)
    offline: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise FoxfireError(Status.INVALID_NAME, f"a name must be a string, got {self.name!r:.80}")


@dataclass(frozen=True)
class Result:
    """What an event fired with. `quantization` has an entry for each output that is quantized."""

    status: Status = Status.SUCCESS
    message: str = ""
    outputs: dict[str, Any] = field(default_factory=dict)
    quantization: dict[str, Quantization] = field(default_factory=dict)
    trace: Trace | None = None


Inputs: TypeAlias = Mapping[str, Any] | Iterable[Any]
Outputs: TypeAlias = Iterable[str | Descriptor] | None


def as_inputs(given: Inputs) -> Iterator[Descriptor]:
    """Inputs or weights, given as a dict by name or as a list of descriptors or bare values."""
    if isinstance(given, Mapping):
        return (Descriptor(name, value) for name, value in given.items())
    if isinstance(given, np.ndarray | str) or not isinstance(given, Iterable):
        message = f"expected a dict from names to values or a list of descriptors, got {type(given).__name__}"
        raise FoxfireError(Status.INVALID_VALUE, message)
    return (each if isinstance(each, Descriptor) else Descriptor(value=each) for each in given)


def as_outputs(given: Outputs) -> list[Descriptor]:
    if isinstance(given, str):
        raise FoxfireError(Status.INVALID_NAME, f"outputs must be a list of names, such as [{given!r}]")
    return [each if isinstance(each, Descriptor) else Descriptor(each) for each in given or ()]


def code_of(descriptor: Descriptor) -> int:
    """The element type that a descriptor states or that its array has; 0 if neither says."""
    dtype = getattr(descriptor.value, "dtype", None) if descriptor.dtype is None else descriptor.dtype
    try:
        return 0 if dtype is None else type_code(np.dtype(dtype))
    except TypeError:
        raise FoxfireError(Status.INVALID_DATATYPE, f"{dtype!r} is not a NumPy type") from None


def succeeded(result: Result) -> Result:
    if result.status != Status.SUCCESS:
        raise FoxfireError(result.status, result.message)
    return result


def copy_value(value: Any) -> Any:
    """A value that shares no memory with the original."""
    if isinstance(value, list | tuple):
        return [copy_value(each) for each in value]
    if isinstance(value, Mapping):
        return {key: copy_value(each) for key, each in value.items()}
    return np.asarray(value).copy() if hasattr(value, "__array__") and not np.isscalar(value) else value


def value_bytes(value: Any) -> int:
    """About how much memory a value holds, Python's objects included."""
    if isinstance(value, np.ndarray):
        strings = sum(map(sys.getsizeof, value.ravel().tolist())) if value.dtype.kind == "O" else 0
        return _ARRAY_OVERHEAD + value.nbytes + strings
    if isinstance(value, Mapping):
        return sys.getsizeof(value) + sum(value_bytes(key) + value_bytes(each) for key, each in value.items())
    return sys.getsizeof(value) + (sum(map(value_bytes, value)) if isinstance(value, list | tuple) else 0)
