"""Conversions between element types."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array, numpy_type, type_code
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import if_zero
from foxfire.limits import check_tensor_size
from foxfire.operators.elementwise.rules import unary_operator
from foxfire.operators.kit.arrays import DType, check_choice, invalid_value
from foxfire.operators.kit.axes import every_axis
from foxfire.operators.kit.gradients import op
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait

_SMALL_INTEGERS = frozenset(map(np.dtype, (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2)))
_FLOAT8 = frozenset(map(numpy_type, (17, 18, 19, 20)))
_EXPONENT = np.dtype(ml_dtypes.float8_e8m0fnu)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype in _SMALL_INTEGERS


def as_builtin(x: Array) -> Array:
    """The same numbers in one of NumPy's own types, which all convert to one another."""
    if x.dtype.type.__module__ == "numpy":
        return x
    return x.astype(np.int8 if x.dtype in _SMALL_INTEGERS else np.float32)


def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    dtype = numpy_type(to)
    if x.dtype == dtype:
        return x
    check_tensor_size(x.shape, dtype.itemsize)
    x = _parse(x, dtype) if x.dtype.kind == "O" else as_builtin(x)
    if dtype.kind == "O":
        return _format(x)
    if dtype == _EXPONENT:
        return _to_exponent(x.astype(np.float64), saturate, round_mode)
    if dtype in _FLOAT8 and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x.astype(np.promote_types(x.dtype, np.float32)), -largest, largest)
    return x.astype(dtype)


def cast_like(x: Array, target: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, to=type_code(target.dtype), saturate=saturate, round_mode=round_mode)


def _early_cast(x: Array, *, to: str) -> Array:
    if to not in ir.DataType.__members__:
        raise FoxfireError(Status.INVALID_DATATYPE, f"{to!r} is not an ONNX element type")
    return cast(x, to=ir.DataType[to])


def _cast_shape(site: ShapeSite) -> None:
    to = site.attribute("to")
    dtype = site.info(1).dtype if to is None else ir.DataType[to] if isinstance(to, str) else ir.DataType(to)
    _, shape, contents = site.info(0)
    if contents is not None and dtype == ir.DataType.BOOL:
        contents = tuple(if_zero(each, 0, 1) for each in contents)
    elif contents is not None and dtype != site.info(0).dtype:
        contents = site.representable(contents, dtype)
    site.parameters["operands"] = (shape,)
    site.output(shape, contents, dtype)


operator(
    "Cast",
    kernels={1: _early_cast, 6: cast},
    traits=Trait.ELEMENTWISE | Trait.CONVERSION | Trait.INFALLIBLE,
    shape=_cast_shape,
    batch_axes=every_axis,
    gradient=lambda site: [op.CastLike(site.dy, site.x)],
)
operator(
    "CastLike",
    kernels={15: cast_like},
    inputs=(Role.DATA, Role.SETTING),
    traits=Trait.ELEMENTWISE | Trait.CONVERSION,
    shape=_cast_shape,
    batch_axes=every_axis,
    gradient=lambda site: [op.CastLike(site.dy, site.x)],
)


def _parse(x: Array, dtype: DType) -> Array:
    try:
        if dtype.kind in "iu" and dtype.itemsize == 8:
            # float64 would round the large ones.
            whole = np.frompyfunc(
                lambda text: int(text if text.strip().lstrip("+-").isdecimal() else float(text)), 1, 1
            )
            return np.array(whole(x), dtype)
        return x.astype(np.float64)
    except (ValueError, OverflowError) as error:
        raise invalid_value(f"a string is not a number of type {dtype}: {str(error)[:200]}") from None


def _format(x: Array) -> Array:
    if x.dtype.kind != "f":
        return (x.astype(np.uint8) if x.dtype.kind == "b" else x).astype(str).astype(object)
    # Eight digits, as other runtimes write them: models look such strings up in tables.
    text = np.array(np.frompyfunc("{:.8g}".format, 1, 1)(x), object)
    text[np.isnan(x)], text[x == np.inf], text[x == -np.inf] = "NaN", "INF", "-INF"
    return text


def _to_exponent(x: Array, saturate: int, round_mode: str) -> Array:
    """float8e8m0 holds the powers of two from 2**-127 to 2**127 as the bytes 0 to 254, and NaN as 255."""
    check_choice("round_mode", round_mode, ("up", "down", "nearest"))
    x = np.abs(x)
    bounded = np.clip(x, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(bounded)  # The fraction is in [0.5, 1).
    carry = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    unrepresentable = np.isnan(x) if saturate else x != bounded
    return np.where(unrepresentable, 255, exponent + 126 + carry).astype(np.uint8).view(_EXPONENT)


def _bits(dtype: DType) -> int:
    if dtype.type.__module__ == "numpy":
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo(dtype) if dtype in _SMALL_INTEGERS else ml_dtypes.finfo(dtype)).bits


def bit_cast(x: Array, *, to: int) -> Array:
    dtype = numpy_type(to)
    if "O" in (x.dtype.kind, dtype.kind) or _bits(x.dtype) != _bits(dtype):
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"{x.dtype} and {dtype} are not numbers of the same width")
    if dtype.kind == "b":  # A bool array must hold only 0 and 1.
        return x.view(np.uint8) != 0
    if _bits(dtype) < 8:  # The rest of each byte may hold anything.
        x = x.view(np.uint8) & (1 << _bits(dtype)) - 1
    return x.view(dtype)


unary_operator("BitCast", kernels={26: bit_cast}, traits=Trait.KEEPS_PRECISION)
