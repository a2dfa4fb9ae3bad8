"""Linear models and support vector machines."""

from dataclasses import replace

import numpy as np

from foxfire.backends.cpu.codegen import support_vectors as kernels
from foxfire.backends.cpu.lowering.emitter import CpuEmitter
from foxfire.backends.cpu.lowering.products import emit_product, matrix_rows
from foxfire.backends.cpu.lowering.scores import label_of_highest, score_transform
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.lowering.weights import Matrices
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.compiler.ir.constants import view_of_array
from foxfire.compiler.ir.terms import Term, apply, constant, load, source, where
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Standalone, require
from foxfire.dtypes import Array
from foxfire.graph.symbolic import ceil_div
from foxfire.operators.calling import prepare
from foxfire.operators.ml.linear import LEAST_PROBABILITY, LinearModel, Similarity, SvmClassifier, SvmRegressor
from foxfire.operators.record import ML

_CONDITIONS = "not PROBIT or SOFTMAX_ZERO"
# Up to here the tile would mostly multiply padding, so each score is a sum of its own.
_FEW_TARGETS = 8
_MAX_DEGREE = 16
# They meet each panel of support vectors while it is in the cache.
_ROWS_IN_CHUNK = 16


def _rows(site: CpuSite, features: int) -> View:
    """The node's guards hold the input to that many `features`."""
    x = site.view()
    x = x.pad_rank(before=2 - x.rank)
    return replace(x, shape=(x.shape[0], features))


def _linear_scores(site: CpuSite, weights: Array, offsets: Array) -> View:
    """In float64, unless there are many of them and the input is float32."""
    emitter, (targets, features) = site.emitter, weights.shape
    x = _rows(site, features)
    rows = x.shape[0]
    if targets > _FEW_TARGETS and x.dtype == "float32":
        out, right = View.fresh("float32", [rows, targets]), Matrices(view_of_array(weights.T[None].astype(np.float32)))
        finish = site.sweep(source("float32") + load(view_of_array(offsets.astype(np.float32))), out)
        emit_product(emitter, matrix_rows(emitter.along(x, 1, x.dtype), 0), rows, features, right, (), finish, out)
        return out
    products = load(x.pad_rank(before=1).permute([1, 0, 2])).cast("float64") * load(view_of_array(weights))
    total = Term("row_sum", "float64", (products,)) + load(view_of_array(offsets[:, None]))
    out = View.fresh("float64", [rows, targets, 1])
    return emitter.store_rows(total, (rows, targets, features), out).permute([0, 1])


def _in_float32(emitter: CpuEmitter, scores: View) -> View:
    return scores if scores.dtype == "float32" else emitter.compute(load(scores).cast("float32"), scores.shape)


def _linear(site: CpuSite, model: LinearModel) -> Standalone:
    transform = score_transform(model.transform)
    require(model.weights.size, "features")

    def emit() -> list[View]:
        scores = _linear_scores(site, model.weights, model.offsets)
        labels = [] if model.labels is None else [label_of_highest(site.emitter, scores, model.labels)]
        return [*labels, transform(site.emitter, _in_float32(site.emitter, scores))]

    return Standalone(emit)


def _require_native(site: CpuSite, similarity: Similarity) -> None:
    site.require_types(("float32",))
    require(similarity.vectors.size, "features")
    require(similarity.kind != "POLY" or similarity.degree in range(_MAX_DEGREE + 1), "a small whole degree")


def _margins(
    site: CpuSite, similarity: Similarity, owned: list[slice], duals: Array, pairs: Array, offsets: Array
) -> View:
    """The vectors `owned[i]`, weighed by `duals[j]`, add to the margin `pairs[i, j]`."""
    emitter, features = site.emitter, similarity.vectors.shape[1]
    width = kernels.VECTORS_IN_PANEL * emitter.target.lanes
    # Each panel has the vectors of one class. The last is filled with copies, which weigh nothing.
    panels = [(i, start, own.stop) for i, own in enumerate(owned) for start in range(own.start, own.stop, width)]
    owners, starts, stops = np.array(panels).T
    places = starts[:, None] + np.arange(width)
    picked = np.minimum(places, stops[:, None] - 1)
    x = emitter.along(_rows(site, features), 1, "float32")
    out = View.fresh("float64", [x.shape[0], len(offsets)])
    emitter.step(
        kernels.sum_margins,
        out,
        ceil_div(x.shape[0], _ROWS_IN_CHUNK),
        0,
        machine=kernels.SupportVectors(
            view_of_array(similarity.vectors.astype(np.float32)[picked].swapaxes(1, 2)).address,
            view_of_array(np.where(places == picked, duals[:, picked], 0).astype(np.float32).swapaxes(0, 1)).address,
            view_of_array(pairs[owners].astype(np.int64)).address,
            len(panels),
            features,
            len(duals),
            similarity.kind,
            view_of_array(np.array([similarity.gamma, similarity.offset], np.float64)).address,
            Fixed(int(similarity.degree) if similarity.kind == "POLY" else 0),
        ),
        x=x.address,
        row_bytes=x.strides[0],
        rows=x.shape[0],
        rows_in_chunk=_ROWS_IN_CHUNK,
        offsets=view_of_array(offsets).address,
        margins=len(offsets),
        out=out.address,
    )
    return out


def _regressor(site: CpuSite, model: SvmRegressor) -> Standalone:
    similarity, linear, transform = model.similarity, model.linear, score_transform(model.linear.transform)
    require(linear.weights.size, "features")
    if similarity is not None:
        _require_native(site, similarity)
        require(linear.weights.size == len(similarity.vectors), "a coefficient for each support vector")

    def emit() -> list[View]:
        if similarity is None or similarity.kind == "LINEAR":
            weights = linear.weights if similarity is None else linear.weights @ similarity.vectors
            scores = _linear_scores(site, weights, linear.offsets)
        else:
            everything = [slice(0, len(similarity.vectors))]
            scores = _margins(site, similarity, everything, linear.weights, np.zeros((1, 1)), linear.offsets)
        y = where(load(scores) > 0, constant(1, "float32"), -1) if model.one_class else load(scores).cast("float32")
        return [transform(site.emitter, site.emitter.compute(y, scores.shape))]

    return Standalone(emit)


def _pair_numbers(classes: int) -> Array:
    """[i, j] is the pair of class i with the j-th of the other classes."""
    first, second = np.triu_indices(classes, 1)
    numbers = np.empty((classes, classes - 1), np.int64)
    numbers[first, second - 1] = numbers[second, first] = np.arange(len(first))
    return numbers


def _probabilities(emitter: CpuEmitter, model: SvmClassifier, margins: View) -> View:
    rows, classes = margins.shape[0], len(model.labels)
    exponents = load(margins).cast("float64") * load(view_of_array(model.slopes)) + load(view_of_array(model.shifts))
    chances = (1 / (1 + apply("exp", exponents))).clamp(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    out = View.fresh("float32", [rows, classes])
    emitter.step(
        kernels.couple,
        out,
        rows,
        8 * classes * (classes + 2),
        chances=emitter.compute(chances, margins.shape, [0, 1]).address,
        classes=classes,
        out=out.address,
    )
    return out


def _classifier(site: CpuSite, model: SvmClassifier) -> Standalone:
    similarity, classes, transform = model.similarity, len(model.labels), score_transform(model.transform)
    _require_native(site, similarity)
    require(all(own.start <= own.stop for own in model.owned), "counts of vectors that are not negative")

    def emit() -> list[View]:
        emitter = site.emitter
        if similarity.kind == "LINEAR":
            margins = _linear_scores(site, model.by_pair(similarity.vectors.T).T, model.offsets)
        else:
            margins = _margins(site, similarity, model.owned, model.duals, _pair_numbers(classes), model.offsets)
        rows, wide = margins.shape[0], emitter.along(margins, 1, "float64")
        wins = View.fresh("float32", [rows, classes])
        emitter.step(kernels.count_wins, wins, rows, 0, margins=wide.address, classes=classes, out=wins.address)
        if model.slopes.size:
            scores = _probabilities(emitter, model, margins)
        elif classes == 2:
            scores = emitter.compute(
                load(margins).cast("float32") * load(view_of_array(np.array([-1, 1], np.float32))), (rows, 2)
            )
        else:
            scores = _in_float32(emitter, margins)
        return [label_of_highest(emitter, wins, model.labels), transform(emitter, scores)]

    return Standalone(emit)


@lowers("LinearClassifier LinearRegressor", _CONDITIONS, ML)
@lowers("SVMClassifier SVMRegressor", f"float32; {_CONDITIONS}", ML)
def linear_model(site: CpuSite) -> Standalone:
    model = prepare(site.node, site.opset, {})
    site.require_types(("float32", "float64", "int32", "int64"))
    require(site.values.dtype(site.node.outputs[-1]) == "float32", "scores in float32")
    if isinstance(model, LinearModel):
        return _linear(site, model)
    if isinstance(model, SvmRegressor):
        return _regressor(site, model)
    assert isinstance(model, SvmClassifier)
    return _classifier(site, model)
