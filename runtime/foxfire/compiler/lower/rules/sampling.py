"""GridSample: positions and weights are worked out once for each point, and then all its channels are looked up."""

import functools
import itertools
import operator

from foxfire.compiler.ir.terms import Term, apply, constant, load, size_term, where
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.lookups import look_up
from foxfire.compiler.lower.site import SINGLE, Fusible, LoweringSite, require
from foxfire.compiler.lower.table import lowers
from foxfire.graph.symbolic import Dim, maximum
from foxfire.operators.images.sampling import FAR, tap_weights

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
# Each is a lookup in one formula.
_MAX_CORNERS = 16


def _reflected(index: Term, size: Dim, align_corners: int) -> Term:
    period = size_term(maximum(2 * (size - 1), 1) if align_corners else 2 * size, "int64")
    rest = index - index / period * period
    rest = where(rest < 0, rest + period, rest)
    return apply("min", rest, period - rest - int(not align_corners))


def _taps(site: LoweringSite, unit: View, size: Dim, mode: str) -> list[tuple[Term, Term]]:
    """Along one axis, the index and weight of each pixel that a point is made of. Padding of zeros is -1."""
    emitter, align_corners, padding = site.emitter, site.attribute("align_corners", 0), site.attribute("padding_mode")
    shifted = load(emitter.copy(unit, range(unit.rank), "float32")) + 1
    if align_corners:
        position = shifted / 2 * size_term(size - 1, "float32")
    else:
        position = (shifted * size_term(size, "float32") - 1) / 2
    position = apply("at_most", apply("at_least", constant(-FAR, "float32"), position), FAR)
    first = apply("round" if mode == "nearest" else "floor", position)
    taps = []
    for offset, weight in tap_weights(position - first, mode).items():
        index = first.cast("int64") + offset
        index = _reflected(index, size, align_corners) if padding == "reflection" else index
        inside = apply("min", apply("max", index, 0), size_term(size - 1, "int64"))
        inside = where(apply("equal", inside, index), index, -1) if padding in (None, "zeros") else inside
        stored = (emitter.compute(each, unit.shape, range(unit.rank)) for each in (inside, weight))
        at, share = (load(each.split(0, unit.shape[0], 1)) for each in stored)
        taps.append((at, share))
    return taps


@lowers("GridSample", "float32 and float16; cubic in up to two dimensions")
def grid_sample(site: LoweringSite) -> Fusible:
    mode, rank = site.attribute("mode", "linear").removeprefix("bi"), len(site.shape()) - 2
    site.require_types(SINGLE, 0, 1)
    require(site.attribute("padding_mode", "zeros") in ("zeros", "border", "reflection"), "a known padding")
    require(mode in _TAPS and _TAPS[mode] ** rank <= _MAX_CORNERS, f"at most {_MAX_CORNERS} pixels for a point")

    def build() -> Term:
        x, grid = site.view(), site.view(1)
        x = x if x.is_contiguous(1) else site.emitter.copy(x, [0, *range(2, x.rank), 1])
        units = (grid.slice(rank + 1, rank - 1 - axis, 1).permute(range(rank + 1)) for axis in range(rank))
        axes = [_taps(site, unit, size, mode) for unit, size in zip(units, x.shape[2:], strict=True)]
        terms = []
        for corner in itertools.product(*axes):
            indices, weights = zip(*corner, strict=True)
            pixel = look_up(x, dict(enumerate(indices, 2))).widened()
            if site.attribute("padding_mode", "zeros") == "zeros":  # A weight of zero would not hide a NaN.
                pixel = where(functools.reduce(operator.or_, indices) < 0, 0, pixel)
            terms.append(pixel * functools.reduce(operator.mul, weights))
        return functools.reduce(operator.add, terms)

    return Fusible(build, inlines=())
