"""Tree ensembles."""

import numpy as np

from foxfire.backends.cpu.codegen.flat_forests import spare_bytes
from foxfire.backends.cpu.codegen.forests import BRANCH, SCORE_BYTES, TREES_AT_ONCE, VOTE, Trees, walk_forest
from foxfire.backends.cpu.lowering.flat_forests import flattened
from foxfire.backends.cpu.lowering.scores import score_transform
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.compiler.ir.buffers import Address, Constant
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Standalone, require
from foxfire.dtypes import Array
from foxfire.graph.symbolic import ceil_div, maximum, minimum
from foxfire.operators.calling import prepare
from foxfire.operators.ml.forest import Forest
from foxfire.operators.ml.trees import Ensemble

# Enough rows to use a group of trees well while it is in the cache.
_ROWS_IN_CHUNK = 128


def _stored(array: Array) -> Address:
    return Address(Constant(array.nbytes, lambda: np.ascontiguousarray(array).view(np.uint8)))


def _packed(forest: Forest, feature_bytes: int) -> Trees:
    def in_bytes(places: Array) -> Array:
        return np.where(places < 0, places, places * BRANCH.itemsize)

    branches = np.zeros(len(forest.features), BRANCH)
    branches["children"] = in_bytes(forest.children[:, [1, 0, 2, 3]])
    branches["threshold"], branches["feature"] = forest.thresholds, forest.features * feature_bytes
    # A classifier's leaf often votes 0 for all classes but one.
    counted = (forest.vote_weights != 0) | (forest.aggregate in ("MIN", "MAX"))
    votes = np.zeros(counted.sum(), VOTE)
    votes["weight"], votes["target"] = forest.vote_weights[counted], forest.vote_targets[counted] * SCORE_BYTES
    # The last group is filled with trees of one leaf that has no votes.
    starts = np.append(np.append(0, counted.cumsum())[forest.vote_starts], len(votes))
    roots = np.append(in_bytes(forest.roots), np.full(-len(forest.roots) % TREES_AT_ONCE, ~(len(starts) - 2)))
    return Trees._make([_stored(roots), len(roots), *map(_stored, (branches, starts, votes)), forest.aggregate])


@lowers("TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor", "not PROBIT or SOFTMAX_ZERO", "ai.onnx.ml")
def tree_ensemble(site: CpuSite) -> Standalone:
    ensemble = prepare(site.node, site.opset, {})
    assert isinstance(ensemble, Ensemble)
    forest, labels, result = ensemble.forest, ensemble.labels, site.node.outputs[-1]
    site.require_types(("float32", "float64", "int32", "int64"))
    transform = score_transform(ensemble.transform)
    require(
        np.isfinite(forest.vote_weights).all() and not np.isnan(forest.thresholds).any(), "numbers that are not NaN"
    )
    require(0 < len(forest.features) * BRANCH.itemsize < 2**31 and forest.vote_weights.any(), "branches and votes")
    require(site.values.shape(result)[1] == forest.targets, "n_targets")

    def emit() -> list[View]:
        emitter, x = site.emitter, site.view()
        x = emitter.along(x.pad_rank(before=2 - x.rank), 1, x.dtype)
        rows = x.shape[0]
        scores, winners = View.fresh(site.values.dtype(result), [rows, forest.targets]), View.fresh("int64", [rows])
        rows_in_chunk = maximum(1, minimum(_ROWS_IN_CHUNK, ceil_div(rows, emitter.threads)))
        flat = flattened(forest, emitter.target.lanes) if x.dtype == "float32" else None
        spare = 0 if flat is None else spare_bytes(emitter.target.lanes, forest.targets, flat.column_count)
        emitter.step(
            walk_forest,
            scores,
            ceil_div(rows, rows_in_chunk),
            spare + rows_in_chunk * forest.targets * SCORE_BYTES,
            trees=_packed(forest, x.itemsize),
            flat=flat,
            scores_at=spare,
            x=x.address,
            row_bytes=x.strides[0],
            x_type=x.dtype,
            rows=rows,
            rows_in_chunk=rows_in_chunk,
            targets=forest.targets,
            divisor=len(forest.roots) if forest.aggregate == "AVERAGE" else 1,
            base=_stored(np.resize(ensemble.base, forest.targets)),
            out=scores.address,
            out_type=scores.dtype,
            labels=None if labels is None else _stored(labels),
            winners=None if labels is None else winners.address,
        )
        if labels is not None:
            emitter.also_writes(winners)
        return [winners] * (labels is not None) + [transform(emitter, scores)]

    return Standalone(emit)
