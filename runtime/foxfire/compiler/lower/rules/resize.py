"""Resize. Which elements each output reads, and with what weights, is learnt from its NumPy kernel."""

import functools
from collections.abc import Callable

import numpy as np

from foxfire.compiler.ir.buffers import Derived
from foxfire.compiler.ir.terms import Term, load
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.lookups import look_up
from foxfire.compiler.lower.site import SINGLE, Fusible, LoweringSite, require
from foxfire.compiler.lower.table import lowers
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError
from foxfire.graph.function import small_constant
from foxfire.graph.symbolic import Dim
from foxfire.operators.calling import prepare

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}

# Resizes a vector to a length.
Resampler = Callable[[Array, int], Array]


def _taps(resample: Resampler, taps: int, size: int, count: int) -> tuple[Array, Array]:
    """Positions and weights, [tap][output]. An output reads neighbours, so just one of every `taps`-th position."""
    positions = np.arange(size, dtype=np.float64)
    combs = [(positions % taps == tap).astype(np.float64) for tap in range(taps)]
    weights, moments = (np.stack([resample(comb * scale, count) for comb in combs]) for scale in (1, positions))
    read = np.rint(moments / np.where(weights == 0, 1, weights))
    heaviest = np.take_along_axis(read, weights.argmax(0, keepdims=True), 0)
    return np.where(weights == 0, heaviest, read).astype(np.int64), weights.astype(np.float32)


def _resamplers(site: LoweringSite) -> dict[int, Resampler]:
    """For each axis that changes."""
    rank, is_old = len(site.shape()), site.opset < 11
    axes = [axis % rank for axis in site.attribute("axes") or range(rank)]
    kernel = prepare(site.node, site.opset, {})
    kernel = kernel if is_old else functools.partial(kernel, axes=None)
    if site.has(3) and site.shape(3) != (0,):
        require(not site.has(2) or site.shape(2) == (0,), "either scales or sizes")
        changed = [axis for axis in axes if site.out_shape[axis] != site.shape()[axis]]
        return dict.fromkeys(changed, lambda x, count: kernel(x, None, None, np.array([count])))
    scales = small_constant(site.input(1 if is_old else 2))
    assert scales is not None

    def by_scale(scale: Array) -> Resampler:
        return lambda x, _: kernel(x, scale) if is_old else kernel(x, None, scale)

    return {axis: by_scale(scale) for axis, scale in zip(axes, scales.reshape(-1, 1), strict=True) if scale != 1}


@lowers("Resize Upsample", "any type for nearest, else float32 and float16; no antialiasing or cropping")
def resize(site: LoweringSite) -> Fusible:
    taps, rank = _TAPS.get(site.attribute("mode", "nearest"), 0), len(site.shape())
    is_plain = (
        not site.attribute("antialias") and site.attribute("coordinate_transformation_mode") != "tf_crop_and_resize"
    )
    require(taps and is_plain and site.opset >= 9, "nearest, linear or cubic mode without antialiasing or cropping")
    if taps > 1:
        site.require_types(SINGLE)
    resamplers, site.reads = _resamplers(site), site.reads[:1]
    for axis, resample in resamplers.items():
        require(_is_accepted(resample) and site.out_shape[axis] != 0, "valid attributes")

    def table(axis: int, part: int, dtype: str) -> list[Term]:
        size, count, resample = site.shape()[axis], site.out_shape[axis], resamplers[axis]
        shape: tuple[Dim, ...] = (taps, count)
        made = Derived(
            taps * count * np.dtype(dtype).itemsize, lambda *dims: _taps(resample, taps, *dims)[part], (size, count)
        )
        rows = View.over(made, dtype, shape).pad_rank(after=rank - 1 - axis)
        return [load(rows.slice(0, tap, 1).permute(range(1, rows.rank))) for tap in range(taps)]

    def build() -> Term:
        x = site.view()
        if taps == 1 or not resamplers:
            return look_up(x, {axis: table(axis, 0, "int64")[0] for axis in resamplers})
        for axis in sorted(resamplers, reverse=True):
            pairs = zip(table(axis, 0, "int64"), table(axis, 1, "float32"), strict=True)
            y = functools.reduce(Term.__add__, (look_up(x, {axis: at}).widened() * weight for at, weight in pairs))
            if axis != min(resamplers):
                x = site.emitter.compute(y, (*x.shape[:axis], site.out_shape[axis], *x.shape[axis + 1 :]))
        return y

    return Fusible(build, inlines=())


def _is_accepted(resample: Resampler) -> bool:
    try:
        resample(np.zeros(1), 1)
    except FoxfireError:
        return False
    return True
