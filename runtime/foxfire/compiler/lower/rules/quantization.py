"""Conversions to and from integer codes."""

import numpy as np

from foxfire.compiler.ir.terms import Term, apply, constant, load, where
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import SINGLE, Fusible, LoweringSite, Standalone, require
from foxfire.compiler.lower.table import lowers
from foxfire.operators.kit.parameters import axes_of

BYTES = ("int8", "uint8")
_CODES = (*BYTES, "int16", "uint16")


def saturated(x: Term, zero: Term, dtype: str) -> Term:
    """Rounds, adds the zero point and clamps. NaN becomes the lowest code."""
    bounds, shifted = np.iinfo(dtype), apply("round", x) + zero.cast(x.dtype)
    return apply("at_most", apply("at_least", constant(bounds.min, x.dtype), shifted), bounds.max).cast(dtype)


def _parameter(site: LoweringSite, index: int) -> Term:
    """Read when it runs, so that layers with other scales share a kernel."""
    if not site.has(index):
        return constant(0, "float32")
    view = site.view(index)
    for axis in axes_of(site.node, site.shapes):
        return load(site.emitter.reshape(view, site.shape(1)).pad_rank(after=len(site.shape()) - 1 - axis)).cast(
            "float32"
        )
    return load(view.permute(())).cast("float32")


def _require_unblocked(site: LoweringSite) -> None:
    site.require_types(SINGLE, 1)
    require(not site.attribute("block_size", 0), "one scale for the tensor or for each index of an axis")


@lowers("QuantizeLinear", "8- and 16-bit integers, not in blocks")
def quantize(site: LoweringSite) -> Fusible:
    def build() -> Term:
        quotient = (site.term().cast(site.dtype(1)).widened() / _parameter(site, 1)).cast(site.dtype(1))
        return saturated(quotient.widened(), _parameter(site, 2), site.out_dtype)

    _require_unblocked(site)
    require(site.out_dtype in _CODES and not site.attribute("precision", 0), "an 8- or 16-bit result")
    require(not site.has(2) or site.dtype(2) == site.out_dtype, "a zero point of the result's type")
    return Fusible(build)


@lowers("DequantizeLinear", "8-, 16- and 32-bit integers, not in blocks")
def dequantize(site: LoweringSite) -> Fusible:
    _require_unblocked(site)
    site.require_types((*_CODES, "int32"))
    return Fusible(lambda: (site.term().cast("float32") - _parameter(site, 2)) * _parameter(site, 1))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(site: LoweringSite) -> Standalone:
    def emit() -> list[View]:
        emitter, x = site.emitter, site.view()
        low, high = (
            apply(op, load(emitter.reduce(f"row_{op}", load(x), x.shape, range(x.rank)).permute(())), 0)
            for op in ("min", "max")
        )
        scale = emitter.compute(where(apply("equal", high, low), 1, (high - low) / 255), ())
        zero = emitter.compute(saturated(-low / load(scale), constant(0, "float32"), "uint8"), ())
        return [emitter.compute(saturated(load(x) / load(scale), load(zero), "uint8"), x.shape), scale, zero]

    site.require_types(("float32",))
    return Standalone(emit)
