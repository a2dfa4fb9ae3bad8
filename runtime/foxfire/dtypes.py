"""Run-time values, their element types, and the declared types of inputs and outputs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# A tensor (strings are object arrays of str), a sequence, a map or an empty optional.
Value: TypeAlias = Array | list[Any] | dict[Any, Any] | None

# TensorProto code: ONNX's name, and the name of the NumPy or ml_dtypes type.
_NUMPY_TYPES = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    8: ("string", "object"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    14: ("complex64", "complex64"),
    15: ("complex128", "complex128"),
}
_ML_TYPES = {
    16: ("bfloat16", "bfloat16"),
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
    21: ("uint4", "uint4"),
    22: ("int4", "int4"),
    23: ("float4e2m1", "float4_e2m1fn"),
    24: ("float8e8m0", "float8_e8m0fnu"),
    25: ("uint2", "uint2"),
    26: ("int2", "int2"),
    27: ("float6e2m3", "float6_e2m3fn"),
    28: ("float6e3m2", "float6_e3m2fn"),
}
_TYPES = _NUMPY_TYPES | _ML_TYPES
_CODES = {numpy_name: code for code, (_, numpy_name) in _TYPES.items()}


@functools.cache
def numpy_type(code: int) -> np.dtype[Any]:
    """The NumPy type of a TensorProto element type. Types below 8 bits take a byte for each element."""
    if code in _NUMPY_TYPES:
        return np.dtype(_NUMPY_TYPES[code][1])
    if code not in _ML_TYPES:
        raise FoxfireError(Status.INVALID_DATATYPE, f"{code} is not an ONNX element type")
    with importing():
        import ml_dtypes  # Slow to import, and most clients never need it.

    return np.dtype(getattr(ml_dtypes, _ML_TYPES[code][1]))


def type_code(dtype: np.dtype[Any]) -> int:
    """The TensorProto element type of a NumPy type."""
    code = _CODES.get("object" if dtype.kind in "UST" else dtype.name)
    if code is None:
        raise FoxfireError(Status.INVALID_DATATYPE, f"ONNX has no element type for {dtype}")
    return code


def is_whole(value: object) -> bool:
    """Whether a value from JSON is a whole number, written as 2 or as 2.0."""
    return type(value) is int or (type(value) is float and value.is_integer())


def describe_tensor(code: int, shape: Sequence[object] | None) -> str:
    """A tensor type as messages write it, such as float32[N,3,?]."""
    name = _TYPES[code][1].replace("object", "string") if code in _TYPES else "unknown"
    dims = "..." if shape is None else ",".join("?" if dim is None else str(dim) for dim in shape)
    return f"{name}[{dims}]"


def describe(value: Value) -> str:
    """A run-time value's type as messages write it."""
    if isinstance(value, np.ndarray):
        return describe_tensor(type_code(value.dtype), value.shape)
    return "none" if value is None else {list: "sequence", dict: "map"}.get(type(value), type(value).__name__)


@dataclass(frozen=True)
class ValueType:
    """A declared type. `code` is a tensor's element type or a map's key type; 0 if it is not known."""

    kind: Literal["tensor", "sequence", "map", "optional"] = "tensor"
    code: int = 0
    shape: tuple[int | str | None, ...] | None = None
    element: "ValueType | None" = None

    def __str__(self) -> str:
        """ONNX's spelling, such as seq(map(int64,tensor(float)))."""
        name = _TYPES[self.code][0] if self.code in _TYPES else "undefined"
        return {
            "tensor": f"tensor({name})",
            "sequence": f"seq({self.element})",
            "map": f"map({name},{self.element})",
            "optional": f"optional({self.element})",
        }[self.kind]


@dataclass(frozen=True)
class ValueSpec:
    """A named input or output. `name`, `type` and `shape` read as they do in ONNX Runtime."""

    name: str
    declared: ValueType
    required: bool = True

    @property
    def type(self) -> str:
        return str(self.declared)

    @property
    def shape(self) -> list[int | str | None] | None:
        return None if self.declared.shape is None else list(self.declared.shape)
