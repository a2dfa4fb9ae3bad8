"""DequantizePacked: the block formats of GGUF files.

A decoder takes a matrix of bytes with a row for each block, and gives a row of float32 values for each.
gguf_codebooks.npz holds the tables that define the IQ formats. They are the ggml authors'; see gguf_codebooks.LICENSE.
"""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import check_choice, mismatch
from foxfire.operators.record import operator

Decoder = Callable[[Array], Array]

_ELEMENTS_AT_A_TIME = 1 << 18
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
# Twice the float4e2m1 values, whose scales are halved to match. Both zeros are positive.
_DOUBLED_FLOAT4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32) * 2 + 0


class _Format(NamedTuple):
    elements: int
    size: int
    decode: Decoder


_FORMATS: dict[str, _Format] = {}


def _format(name: str, elements: int, size: int) -> Callable[[Decoder], Decoder]:
    def register(decode: Decoder) -> Decoder:
        _FORMATS[f"gguf:{name}"] = _Format(elements, size, decode)
        return decode

    return register


@functools.cache
def _codebook(name: str) -> Array:
    with np.load(Path(__file__).with_name("gguf_codebooks.npz")) as books:
        return books[name].astype(np.float32)


def _read(octets: Array, dtype: str) -> Array:
    return np.ascontiguousarray(octets).view(dtype)


def _half(blocks: Array, offset: int = 0) -> Array:
    return _read(blocks[:, offset : offset + 2], "<f2").astype(np.float32)


def _fields(words: Array, bits: int, run: int = 1, count: int | None = None) -> Array:
    """The fields of `bits` bits: for each run of words, the lowest field of each, then the next, and so on."""
    shifts = bits * np.arange(count or 8 * words.itemsize // bits, dtype=words.dtype)
    fields = words.reshape(len(words), -1, 1, run) >> shifts[:, None] & (1 << bits) - 1
    return fields.reshape(len(words), -1).astype(np.int16)


def _scaled(scales: Array, codes: Array, offsets: Array | None = None) -> Array:
    """Each scale, and each offset, serves an equal share of its row of codes."""
    y = scales.astype(np.float32)[..., None] * codes.astype(np.float32).reshape(*scales.shape, -1)
    return (y if offsets is None else y + offsets[..., None]).reshape(len(codes), -1)


def _five_bits(octets: Array) -> Array:
    return _fields(octets[:, 4:], 4, 16) | _fields(octets[:, :4], 1) << 4


_format("q1_0", 128, 18)(lambda b: _half(b) * (2 * _fields(b[:, 2:], 1) - 1))
_format("q2_0", 64, 18)(lambda b: _half(b) * (_fields(b[:, 2:], 2) - 1))
_format("q4_0", 32, 18)(lambda b: _half(b) * (_fields(b[:, 2:], 4, 16) - 8))
_format("q4_1", 32, 20)(lambda b: _half(b) * _fields(b[:, 4:], 4, 16) + _half(b, 2))
_format("q5_0", 32, 22)(lambda b: _half(b) * (_five_bits(b[:, 2:]) - 16))
_format("q5_1", 32, 24)(lambda b: _half(b) * _five_bits(b[:, 4:]) + _half(b, 2))
_format("q8_0", 32, 34)(lambda b: _half(b) * b[:, 2:].view(np.int8))
_format("q8_1", 32, 36)(lambda b: _half(b) * b[:, 4:].view(np.int8))
_format("q8_k", 256, 292)(lambda b: _read(b[:, :4], "<f4") * b[:, 4:260].view(np.int8))
_format("tq2_0", 256, 66)(lambda b: _half(b, 64) * (_fields(b[:, :64], 2, 32) - 1))
_format("iq4_nl", 32, 18)(lambda b: _half(b) * _NONLINEAR[_fields(b[:, 2:], 4, 16)])


@_format("q2_k", 256, 84)
def _q2_k(b: Array) -> Array:
    return _scaled(_half(b, 80) * (b[:, :16] & 15), _fields(b[:, 16:80], 2, 32), -_half(b, 82) * (b[:, :16] >> 4))


@_format("q3_k", 256, 110)
def _q3_k(b: Array) -> Array:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    return _scaled(_half(b, 108) * scales, (_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2) - 4)


def _with_six_bit_ranges(b: Array, codes: Array) -> Array:
    """Eight scales and eight minima. The last four of each borrow their top bits from the bytes of the first four."""
    scales, minima = (
        np.hstack([first & 63, low | first >> 6 << 4])
        for first, low in ((b[:, 4:8], b[:, 12:16] & 15), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return _scaled(_half(b) * scales, codes, -_half(b, 2) * minima)


@_format("q4_k", 256, 144)
def _q4_k(b: Array) -> Array:
    return _with_six_bit_ranges(b, _fields(b[:, 16:], 4, 32))


@_format("q5_k", 256, 176)
def _q5_k(b: Array) -> Array:
    return _with_six_bit_ranges(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


@_format("q6_k", 256, 210)
def _q6_k(b: Array) -> Array:
    codes = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4) - 32
    return _scaled(_half(b, 208) * b[:, 192:208].view(np.int8), codes)


@_format("tq1_0", 256, 54)
def _tq1_0(b: Array) -> Array:
    """A byte is a fraction in base 3: multiplying by 3, with overflow, brings up the next digit."""
    powers = 3 ** np.arange(5, dtype=np.uint8)[:, None]
    parts = (b[:, None, :32] * powers, b[:, None, 32:48] * powers, b[:, None, 48:52] * powers[:4])
    fractions = np.hstack([part.reshape(len(b), -1) for part in parts]).astype(np.int16)
    return _half(b, 52) * ((3 * fractions >> 8) - 1)


@_format("mxfp4", 32, 17)
def _mxfp4(b: Array) -> Array:
    return np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128) * _DOUBLED_FLOAT4[_fields(b[:, 1:], 4, 16)]


@_format("nvfp4", 64, 36)
def _nvfp4(b: Array) -> Array:
    """Scales are float8e4m3 without a sign. The byte 127 stands for zero, and 255 is not NaN but 480."""
    scales = np.nan_to_num((b[:, :4] & 127).view(ml_dtypes.float8_e4m3fn).astype(np.float32), nan=480)
    return _scaled(np.where(b[:, :4] == 127, 0, scales / 2), _DOUBLED_FLOAT4[_fields(b[:, 4:], 4, 8)])


@_format("iq4_xs", 256, 136)
def _iq4_xs(b: Array) -> Array:
    scales = (_fields(b[:, 4:8], 4) | _fields(b[:, 2:4], 2) << 4) - 32
    return _scaled(_half(b) * scales, _NONLINEAR[_fields(b[:, 8:], 4, 16)])


def _signed(scales: Array, magnitudes: Array, signs: Array) -> Array:
    return _scaled(scales, magnitudes) * (1 - 2 * _fields(signs, 1))


def _with_parity(signs: Array) -> Array:
    """Seven sign bits, and an eighth that makes the number of negative elements even."""
    return (signs | (np.bitwise_count(signs) & 1) << 7).astype(np.uint8)


def _half_steps(b: Array, steps: Array, factor: float) -> Array:
    return _half(b) * (steps.astype(np.float32) + 0.5) * factor


def _signed_by_words(b: Array, magnitudes: Array, words: Array, factor: float) -> Array:
    """A 32-bit word holds four sets of signs, and above them a scale."""
    return _signed(_half_steps(b, words >> 28, factor), magnitudes, _with_parity(_fields(words, 7)))


@_format("iq2_xxs", 256, 66)
def _iq2_xxs(b: Array) -> Array:
    entries = b[:, 2:].reshape(len(b), 8, 8)[..., :4]
    return _signed_by_words(b, _codebook("iq2_xxs")[entries], _read(b[:, 2:], "<u4")[:, 1::2], 0.25)


@_format("iq3_xxs", 256, 98)
def _iq3_xxs(b: Array) -> Array:
    return _signed_by_words(b, _codebook("iq3_xxs")[b[:, 2:66]], _read(b[:, 66:], "<u4"), 0.5)


@_format("iq2_xs", 256, 74)
def _iq2_xs(b: Array) -> Array:
    words = _read(b[:, 2:66], "<u2")
    scales = _half_steps(b, _fields(b[:, 66:], 4), 0.25)
    return _signed(scales, _codebook("iq2_xs")[words & 511], _with_parity(words >> 9))


@_format("iq2_s", 256, 82)
def _iq2_s(b: Array) -> Array:
    entries = b[:, 2:34] | _fields(b[:, 66:74], 2) << 8
    return _signed(_half_steps(b, _fields(b[:, 74:], 4), 0.25), _codebook("iq2_s")[entries], b[:, 34:66])


@_format("iq3_s", 256, 110)
def _iq3_s(b: Array) -> Array:
    entries = b[:, 2:66] | _fields(b[:, 66:74], 1) << 8
    return _signed(_half(b) * (2 * _fields(b[:, 106:], 4) + 1), _codebook("iq3_s")[entries], b[:, 74:106])


def _shifted_ternary(scale: Array, steps: Array, entries: Array, negative: Array) -> Array:
    """Ternary values moved up by an eighth, or down where `negative` says so."""
    codes = _codebook("iq1")[entries].reshape(*negative.shape, -1) + np.where(negative, -0.125, 0.125)[..., None]
    return _scaled(scale * (2 * steps + 1), codes)


@_format("iq1_s", 256, 50)
def _iq1_s(b: Array) -> Array:
    words = _read(b[:, 34:], "<u2")
    return _shifted_ternary(_half(b), words >> 12 & 7, b[:, 2:34] | _fields(words, 3, count=4) << 8, words >> 15)


@_format("iq1_m", 256, 56)
def _iq1_m(b: Array) -> Array:
    """The block's float16 scale is spread over the top four bits of four words."""
    words, nibbles = _read(b[:, 48:], "<u2"), _fields(b[:, 32:48], 4)
    scale = (words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(1, np.uint16, keepdims=True).view(np.float16)
    entries = b[:, :32] | (nibbles & 7) << 8
    return _shifted_ternary(scale.astype(np.float32), _fields(words, 3, count=4), entries, nibbles >> 3)


def dequantize_packed(*, format: str, shape: Sequence[int], output_dtype: int = 1) -> Decoder:
    check_choice("format", format, _FORMATS)
    check_choice("output_dtype", output_dtype, (1, 10, 11, 16))
    (elements, size, decode), dtype = _FORMATS[format], numpy_type(output_dtype)
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise FoxfireError(Status.INVALID_SHAPE, f"the rows of shape {list(shape)} are not blocks of {elements}")
    count, step = math.prod(shape) // elements, _ELEMENTS_AT_A_TIME // elements

    def dequantize(x: Array) -> Array:
        if x.shape != (count * size,):
            raise mismatch(f"expected a vector of {count * size} bytes, got shape {list(x.shape)}")
        check_tensor_size(shape, dtype.itemsize)
        blocks, y = np.ascontiguousarray(x).reshape(count, size), np.empty((count, elements), dtype)
        for start in range(0, count, step):
            y[start : start + step] = decode(blocks[start : start + step])
        return y.reshape(shape)

    return dequantize


operator("DequantizePacked", kernels={29: dequantize_packed}, factory=True)
