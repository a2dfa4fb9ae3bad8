"""exp, log, erf and tanh on float32 vectors. Each keeps NaN and is within 5e-7 of the true value, relatively.

The coefficients are minimax fits of the relative error, lowest power first.
"""

import math
from collections.abc import Sequence

from foxfire.backends.cpu.machine.builder import Val

_EXP = (1.0, 1.0, 0.499999934, 0.166665206, 0.0416683879, 0.00836871561, 0.00138146016)
_ERF = (
    (1.12837915, 0.190406964, 0.0527487935, 0.00376563951, 0.000284883443, 2.0500862e-06),
    (1.0, 0.502076519, 0.114109321, 0.0149692616, 0.00116254137, 3.80917413e-05),
)
_TANH = (
    (1.0, 0.13381027, 0.00349558968, 2.06091063e-05, 1.33546915e-08),
    (1.0, 0.467143426, 0.0258769882, 0.00032856373, 7.77657128e-07),
)
# ln 2 in two parts; the first has so few bits that a whole multiple of it is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this to a float32 rounds it to a whole number, which lands in the low bits.
_ROUNDER = 1.5 * 2**23
_SQRT_HALF_BITS = 0x3F3504F3


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.k.constant(coefficients[-1], "float")
    for coefficient in reversed(coefficients[:-1]):
        total = x.k.fma(total, x, coefficient)
    return total


def _exp_parts(x: Val) -> tuple[Val, Val]:
    """m and the int32 n, such that exp(x) = m * 2^n."""
    shifted = x.k.fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = x.k.fma(whole, -_LN2_LOW, x.k.fma(whole, -_LN2_HIGH, x))
    return _polynomial(rest, _EXP), shifted.bits_as("i32") - 0x4B400000


def _power_of_two(exponent: Val) -> Val:
    return ((exponent + 127) << 23).bits_as("float")


def exp(x: Val) -> Val:
    mantissa, exponent = _exp_parts(x.k.min(89.0, x.k.max(-104.0, x)))
    # Two factors reach the subnormal numbers and infinity, which one cannot.
    half = x.k.binary("ashr", exponent, 1)
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def exp_nonpositive(x: Val) -> Val:
    """For softmax: quicker, and zero below 1e-38."""
    mantissa, exponent = _exp_parts(x.k.max(-88.0, x))
    return mantissa * _power_of_two(exponent)


def log(x: Val) -> Val:
    k = x.k
    subnormal = x < 2.0**-126
    bits = k.select(subnormal, x * 2.0**23, x).bits_as("i32") - _SQRT_HALF_BITS
    exponent = k.binary("ashr", bits, 23).to("float")
    exponent = k.select(subnormal, exponent - 23, exponent)
    mantissa = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bits_as("float")
    # ln m = 2 artanh((m - 1) / (m + 1)), whose series is short for m between sqrt(1/2) and sqrt(2).
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    finite = k.fma(exponent, _LN2_HIGH, k.fma(exponent, _LN2_LOW, series))
    special = k.select(x.eq(0), -math.inf, k.select(x < 0, math.nan, x))
    return k.select((x > 0) & (x < math.inf), finite, special)


def _odd_saturating(x: Val, limit: float, fit: tuple[Sequence[float], Sequence[float]]) -> Val:
    """x P(x^2) / Q(x^2), and exactly -1 or 1 from `limit` on."""
    square = x * x
    ratio = x * _polynomial(square, fit[0]) / _polynomial(square, fit[1])
    return x.k.min(1.0, x.k.max(-1.0, x.k.select(square > limit * limit, x, ratio)))


def erf(x: Val) -> Val:
    return _odd_saturating(x, 3.92, _ERF)


def tanh(x: Val) -> Val:
    return _odd_saturating(x, 9.0, _TANH)
