"""exp, log, erf and tanh on float32 vectors. Each keeps NaN and is within 5e-7 of the true value, relatively.

The coefficients are minimax fits of the relative error, lowest power first.
"""

import math
from collections.abc import Sequence

from foxfire.backends.cpu.machine.builder import Val

_EXP = (1.0, 1.0, 0.499999934, 0.166665206, 0.0416683879, 0.00836871561, 0.00138146016)
# erf(x) / x in x^2, up to 1; and the eighth root of 1 - erf(x) in x - 1, from there to 4.
_ERF_NEAR = (1.12837912, -0.376123262, 0.112801798, -0.0267113026, 0.00491754026, -0.000563137291)
_ERF_FAR = (0.793580198, -0.261780158, -0.0404402331, 0.018624333, 0.00283461302, -0.00157830919, 0.00015199692)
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


def erf(x: Val) -> Val:
    k, size = x.k, x.k.intrinsic("fabs", x)
    root = _polynomial(k.min(4.0, size) - 1, _ERF_FAR)
    root *= root
    root *= root
    far = k.intrinsic("copysign", k.fma(-root, root, 1.0), x)
    return k.select(size > 1, far, x * _polynomial(x * x, _ERF_NEAR))


def tanh(x: Val) -> Val:
    """x P(x^2) / Q(x^2), and exactly -1 or 1 from 9 on."""
    square = x * x
    ratio = x * _polynomial(square, _TANH[0]) / _polynomial(square, _TANH[1])
    return x.k.min(1.0, x.k.max(-1.0, x.k.select(square > 81, x, ratio)))
