"""Reductions, Softmax and the normalisations."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from foxfire.compiler.ir.terms import Term, apply, load, position, size_term, where
from foxfire.compiler.ir.views import Shape, View
from foxfire.compiler.lower.emitter import Emitter
from foxfire.compiler.lower.rules.elementwise import log1p
from foxfire.compiler.lower.site import FLOATS, Fusible, LoweringSite, Recipe, require
from foxfire.compiler.lower.table import lowers
from foxfire.graph.symbolic import product
from foxfire.operators.kit.parameters import axes_of

_MAX_FACTORS = 16


class Reducer(NamedTuple):
    """Along the last axis a reduction is part of the formula; along others it is a step before it."""

    emitter: Emitter
    shape: Shape
    axes: Sequence[int]
    in_formula: bool

    def __call__(self, op: str, x: Term) -> Term:
        return Term(op, x.dtype, (x,)) if self.in_formula else load(self.emitter.reduce(op, x, self.shape, self.axes))

    def sum(self, x: Term) -> Term:
        return self("row_sum", x)

    def mean(self, x: Term) -> Term:
        return self.sum(x) / size_term(product(self.shape[axis] for axis in self.axes), x.dtype)

    def standardized(self, x: Term, epsilon: float) -> Term:
        deviation = x - self.mean(x)
        return deviation * (1 / apply("sqrt", self.mean(deviation * deviation) + epsilon))


def _along(site: LoweringSite, formula: Callable[[Term, Reducer], Term]) -> Fusible:
    shape, axes = site.shape(), axes_of(site.node, site.shapes)
    in_formula = axes == (len(shape) - 1,)
    reducer = Reducer(site.emitter, shape, axes, in_formula)
    inlines, row = ((0,), shape) if in_formula else ((), None)
    return Fusible(lambda: formula(site.term().widened(), reducer), inlines, row)


def _log_sum_exp(x: Term, reduce: Reducer) -> Term:
    peak = reduce("row_max", x)
    peak = where(apply("abs", peak) < math.inf, peak, 0)
    return apply("log", reduce.sum(apply("exp", x - peak))) + peak


_ANY_NUMBER: dict[str, Callable[[Term, Reducer], Term]] = {
    "ReduceSum": lambda x, reduce: reduce.sum(x),
    "ReduceMax": lambda x, reduce: reduce("row_max", x),
    "ReduceMin": lambda x, reduce: reduce("row_min", x),
    "ReduceSumSquare": lambda x, reduce: reduce.sum(x * x),
    "ReduceL1": lambda x, reduce: reduce.sum(apply("abs", x)),
}
_FLOATS_ONLY: dict[str, Callable[[Term, Reducer], Term]] = {
    "ReduceMean": lambda x, reduce: reduce.mean(x),
    "ReduceL2": lambda x, reduce: apply("sqrt", reduce.sum(x * x)),
    "ReduceLogSum": lambda x, reduce: apply("log", reduce.sum(x)),
    "ReduceLogSumExp": _log_sum_exp,
    "GlobalAveragePool": lambda x, reduce: reduce.mean(x),
    "GlobalMaxPool": lambda x, reduce: reduce("row_max", x),
}


@lowers(" ".join(_ANY_NUMBER), "floats, int32 and int64")
@lowers(" ".join(_FLOATS_ONLY), "floats")
def reduction(site: LoweringSite) -> Recipe:
    site.require_types((*FLOATS, "int32", "int64") if site.node.op_type in _ANY_NUMBER else FLOATS)
    site.read_instead(1)
    return _reducing(site, (_ANY_NUMBER | _FLOATS_ONLY)[site.node.op_type])


@lowers("ReduceProd", f"floats, along one axis of at most {_MAX_FACTORS}")
def short_product(site: LoweringSite) -> Fusible:
    """As polynomial features are written."""
    site.require_types(FLOATS)
    axes = axes_of(site.node, site.shapes)
    count = site.shape()[axes[0]] if len(axes) == 1 else 0
    require(count in range(1, _MAX_FACTORS + 1), "one short axis")
    assert isinstance(count, int)
    site.read_instead(1)

    def build() -> Term:
        x, keeps_axis = site.view(), len(site.out_shape) == len(site.shape())
        kept = [axis for axis in range(x.rank) if keeps_axis or axis not in axes]
        factors = (load(x.slice(axes[0], index, 1).permute(kept)).widened() for index in range(count))
        return functools.reduce(operator.mul, factors)

    return Fusible(build, inlines=())


@lowers("ArgMax ArgMin")
def arg_extreme(site: LoweringSite) -> Fusible:
    def formula(x: Term, reduce: Reducer) -> Term:
        x = x if x.dtype in (*FLOATS, "int64") else x.cast("int32")
        is_extreme = apply("equal", x, reduce("row_max" if site.node.op_type == "ArgMax" else "row_min", x))
        is_extreme |= apply("not", apply("equal", x, x))  # NaN wins.
        places = position(reduce.shape, tuple(int(axis in reduce.axes) for axis in range(len(reduce.shape))))
        if site.attribute("select_last_index", 0):
            return reduce("row_max", where(is_extreme, places, 0))
        return reduce("row_min", where(is_extreme, places, np.iinfo(np.int64).max))

    return _reducing(site, formula)


def _reducing(site: LoweringSite, formula: Callable[[Term, Reducer], Term]) -> Fusible:
    if site.attribute("keepdims", 1):
        return _along(site, formula)
    shape, axes = site.shape(), axes_of(site.node, site.shapes)
    kept = [axis for axis in range(len(shape)) if axis not in axes]

    def build() -> Term:
        reduced = formula(site.term().widened(), Reducer(site.emitter, shape, axes, in_formula=False))
        return reduced.rearrange(lambda view: view.pad_rank(before=len(shape) - view.rank).permute(kept))

    return Fusible(build, inlines=())


@lowers("Softmax", "floats")
def softmax(site: LoweringSite) -> Fusible:
    def formula(x: Term, reduce: Reducer) -> Term:
        # A NaN that the maximum passes over still reaches every result through the sum.
        weights = apply("exp_nonpositive", x - reduce("row_max_ignoring_nan", x))
        return weights * (1 / reduce.sum(weights))

    site.require_types(FLOATS)
    return _along(site, formula)


@lowers("LogSoftmax", "floats")
def log_softmax(site: LoweringSite) -> Fusible:
    def formula(x: Term, reduce: Reducer) -> Term:
        shifted = x - reduce("row_max_ignoring_nan", x)
        # The maximum's own 1 is kept out of the sum, where it would swallow the smallest terms.
        is_peak = apply("equal", shifted, 0)
        rest = reduce.sum(where(is_peak, 0, apply("exp_nonpositive", shifted)))
        return shifted - log1p(rest + (reduce.sum(is_peak.cast(x.dtype)) - 1))

    site.require_types(FLOATS)
    return _along(site, formula)


@lowers("LpNormalization", "floats")
def lp_normalization(site: LoweringSite) -> Fusible:
    def formula(x: Term, reduce: Reducer) -> Term:
        norm = reduce.sum(apply("abs", x)) if site.attribute("p") == 1 else apply("sqrt", reduce.sum(x * x))
        return where(apply("equal", norm, 0), 0, x / norm)

    site.require_types(FLOATS)
    require(site.attribute("p", 2) in (1, 2), "p to be 1 or 2")
    return _along(site, formula)


def _scaled(site: LoweringSite, x: Term, parameter: Callable[[int], Term]) -> Term:
    x = x * parameter(1).cast(x.dtype)
    return x + parameter(2).cast(x.dtype) if site.has(2) else x


@lowers("LayerNormalization", "floats; the first output")
@lowers("RMSNormalization SimplifiedLayerNormalization", "floats")
def layer_normalization(site: LoweringSite) -> Fusible:
    def formula(x: Term, reduce: Reducer) -> Term:
        if site.node.op_type == "LayerNormalization":
            return _scaled(site, reduce.standardized(x, epsilon), site.term)
        return _scaled(site, x * (1 / apply("sqrt", reduce.mean(x * x) + epsilon)), site.term)

    site.require_types(FLOATS)
    epsilon = site.attribute("epsilon", 1e-5)
    return _along(site, formula)


def _by_channel(site: LoweringSite, index: int) -> View:
    return site.view(index).pad_rank(after=len(site.shape()) - 2)


@lowers("InstanceNormalization", "floats")
def instance_normalization(site: LoweringSite) -> Fusible:
    def build() -> Term:
        reduce = Reducer(site.emitter, site.shape(), axes_of(site.node, site.shapes), in_formula=False)
        y = reduce.standardized(site.term().widened(), site.attribute("epsilon", 1e-5))
        return _scaled(site, y, lambda index: load(_by_channel(site, index)))

    site.require_types(FLOATS)
    return Fusible(build, inlines=())


@lowers("GroupNormalization", "floats")
def group_normalization(site: LoweringSite) -> Fusible:
    """Each channel is summed on its own, which suits any layout, and only then with the others of its group."""
    emitter, shape, groups = site.emitter, site.shape(), site.attribute("num_groups")
    by_group = (shape[0], groups, shape[1] // groups)

    def means(x: Term) -> Term:
        sums = emitter.reshape(emitter.reduce("row_sum", x, shape, range(2, len(shape))), by_group)
        count = size_term(by_group[-1] * product(shape[2:]), x.dtype)
        return load(emitter.reduce("row_sum", load(sums), by_group, [2])) / count

    def by_channel(x: Term) -> Term:
        stored = emitter.compute(x, by_group, range(3))
        return load(emitter.reshape(stored, shape[:2]).pad_rank(after=len(shape) - 2))

    def parameter(index: int, dtype: str) -> Term:
        """Before opset 21 there is one for each group."""
        view = site.view(index)
        return load(view.split(0, groups, view.shape[0] // groups)).cast(dtype)

    def build() -> Term:
        x = site.term().widened()
        deviation = x - by_channel(means(x))
        spread = apply("sqrt", means(deviation * deviation) + site.attribute("epsilon", 1e-5))
        return deviation * by_channel(parameter(1, x.dtype) / spread) + by_channel(parameter(2, x.dtype))

    site.require_types(FLOATS)
    return Fusible(build, inlines=())


@lowers("BatchNormalization", "floats; inference")
def batch_normalization(site: LoweringSite) -> Fusible:
    def build() -> Term:
        x = site.term().widened()
        scale, bias, mean, variance = (load(_by_channel(site, index)).cast(x.dtype) for index in range(1, 5))
        gain = scale / apply("sqrt", variance + site.attribute("epsilon", 1e-5))
        return (x - mean) * load(site.emitter.compute(gain, _by_channel(site, 1).shape)) + bias

    site.require_types(FLOATS)
    is_inference = len(site.node.outputs) == 1 and not site.attribute("training_mode", 0)
    require(is_inference and site.attribute("is_test", site.opset > 6), "inference mode")
    require(len(site.shape()) > 1, "a dimension of channels")
    return Fusible(build)
