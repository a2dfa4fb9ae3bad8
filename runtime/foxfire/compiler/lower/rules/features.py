"""The operators with which tabular models scale, arrange and compare features."""

import math
from collections.abc import Sequence

import numpy as np

from foxfire.compiler.ir.constants import view_of_array
from foxfire.compiler.ir.terms import Term, apply, constant, load, size_term, where
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.lookups import INDICES, look_up
from foxfire.compiler.lower.site import Fusible, LoweringSite, Recipe, Standalone, require
from foxfire.compiler.lower.table import lowers
from foxfire.graph.function import small_constant
from foxfire.graph.symbolic import is_nonnegative, minimum
from foxfire.operators.record import MICROSOFT, ML

_FEATURES = ("float32", "float64", "int32", "int64")


def _per_feature(numbers: Sequence[float], dtype: str) -> Term:
    array = np.array(numbers).astype(dtype)
    return constant(array.item(), dtype) if array.size == 1 else load(view_of_array(array))


@lowers("Scaler", domain=ML)
def scaler(site: LoweringSite) -> Fusible:
    offsets, scales = site.attribute("offset", (0,)), site.attribute("scale", (1,))
    site.require_types(_FEATURES)
    require(offsets and scales and site.shape(), "features")
    dtype = "float32" if site.dtype() == "float32" else "float64"
    return Fusible(lambda: (site.term().cast(dtype) - _per_feature(offsets, dtype)) * _per_feature(scales, dtype))


@lowers("Imputer", domain=ML)
def imputer(site: LoweringSite) -> Fusible:
    site.require_types(_FEATURES)
    kind = "float" if site.dtype().startswith("float") else "int64"
    values, replaced = site.attribute(f"imputed_value_{kind}s"), site.attribute(f"replaced_value_{kind}", 0)
    is_mixed = kind == "int64" and site.attribute("imputed_value_floats")
    require(values and not is_mixed and site.shape(), "values of the input's kind")

    def build() -> Term:
        x = site.term()
        compared = x.cast("int64") if kind == "int64" else x
        is_missing = apply("not", apply("equal", x, x)) if math.isnan(replaced) else apply("equal", compared, replaced)
        return where(is_missing, _per_feature(values, x.dtype), x)

    return Fusible(build)


@lowers("Binarizer", domain=ML)
def binarizer(site: LoweringSite) -> Fusible:
    site.require_types(_FEATURES)
    dtype = "float32" if site.dtype() == "float32" else "float64"
    return Fusible(lambda: site.term().cast(dtype) > site.attribute("threshold", 0.0))


@lowers("Normalizer", domain=ML)
def normalizer(site: LoweringSite) -> Fusible:
    norm = site.attribute("norm", "MAX")
    site.require_types(_FEATURES)
    require(norm in ("MAX", "L1", "L2"), "a known norm")

    def build() -> Term:
        x = site.term().cast("float64")  # Where squares neither overflow nor vanish.
        if norm == "MAX":
            size = Term("row_max", x.dtype, (x,))
        elif norm == "L1":
            size = Term("row_sum", x.dtype, (apply("abs", x),))
        else:
            size = apply("sqrt", Term("row_sum", x.dtype, (x * x,)))
        size = where(apply("equal", size, 0), 1, size)
        return x / size if site.dtype() == "float64" else x * (1 / size)

    return Fusible(build, row=site.shape())


@lowers("ArrayFeatureExtractor", "numbers", ML)
def array_feature_extractor(site: LoweringSite) -> Recipe:
    site.require_types(INDICES, 1)
    require(site.shape(), "features")
    features, count, known = site.shape()[-1], site.out_shape[-1], small_constant(site.input(1))

    def rows() -> View:
        return site.view().pad_rank(before=int(len(site.shape()) == 1))

    if known is not None and known.size and (np.diff(known.ravel()) == 1).all():
        first = int(known.flat[0])
        if first >= 0 and is_nonnegative(features - first - count):
            site.read_instead(1)
            return Standalone(lambda: [rows().slice(len(site.out_shape) - 1, first, count)])

    def build() -> Term:
        indices = load(site.emitter.reshape(site.view(1), (count,))).cast("int64")
        # A lookup would count a negative index from the end.
        checked = where(indices < 0, apply("min", indices, -1 - size_term(features, "int64")), indices)
        return look_up(rows(), {len(site.out_shape) - 1: checked})

    return Fusible(build, inlines=())


@lowers("FeatureVectorizer", domain=ML)
def feature_vectorizer(site: LoweringSite) -> Standalone:
    inputs = range(len(site.node.inputs))
    site.require_types(_FEATURES, *inputs)
    widths = site.attribute("inputdimensions") or [site.shape(index)[-1] for index in inputs]
    require(len(widths) == len(inputs) and all(map(is_nonnegative, widths)), "a width for each input")

    def emit() -> list[View]:
        out = View.fresh("float32", site.out_shape)
        for index, width in enumerate(widths):
            x, part = site.view(index), out.slice(1, sum(widths[:index]), width)
            given = minimum(width, x.shape[-1])
            site.emitter.store(load(x.slice(x.rank - 1, 0, given)).cast("float32"), part.slice(1, 0, given))
            if given != width:
                site.emitter.store(constant(0, "float32"), part.slice(1, given, width - given))
        return [out]

    return Standalone(emit)


@lowers("CDist", "floats", MICROSOFT)
def distances(site: LoweringSite) -> Standalone:
    metric = site.attribute("metric", "sqeuclidean")
    site.require_types(("float32", "float64"), 0, 1)
    require(metric in ("euclidean", "sqeuclidean"), "a known metric")

    def emit() -> list[View]:
        emitter, (rows, others), features = site.emitter, site.out_shape, site.shape()[1]
        turned = emitter.copy(site.view(1).permute([1, 0]), [0, 1])  # So that a vector holds several of its rows.
        difference = load(site.view().pad_rank(after=1)).cast("float64") - load(turned).cast("float64")
        squares = load(
            emitter.reduce("row_sum", difference * difference, (rows, features, others), [1]).permute([0, 2])
        )
        result = apply("sqrt", squares) if metric == "euclidean" else squares
        return [emitter.compute(result.cast(site.out_dtype), site.out_shape)]

    return Standalone(emit)
