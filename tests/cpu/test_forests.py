"""The native tree ensembles, against the interpreter."""

import numpy as np
import pytest

from foxfire.backends.cpu.lowering.flat_forests import flattened
from foxfire.operators.ml.trees import tree_ensemble_regressor
from tests.support.cpu import Compiled, spoiled
from tests.support.forests import FEATURES, MODES, indexed_tree, labelled_trees, rows
from tests.support.graphs import node_model


def compiled(target, op_type, attributes, dtype=np.float32, emulated=(), rank=2, **options):
    example = np.zeros((1, FEATURES)[-rank:], dtype)
    model, _ = node_model(op_type, [example], attributes, domain="ai.onnx.ml", dynamic=True, **options)
    return Compiled(model, target, emulated=emulated)


def check_rows(rng, model, dtype=np.float32):
    for count in (0, 1, 3, 301):
        x = spoiled(rng, rows(rng, count)) if np.dtype(dtype).kind == "f" else rows(rng, count, missing=0)
        model.check({"in0": x.astype(dtype)})


@pytest.mark.parametrize(
    ("aggregate", "trees", "targets", "dtype"),
    [("SUM", 19, 1, np.float32), ("AVERAGE", 8, 3, np.float64), ("MIN", 2, 5, np.int64), ("MAX", 3, 5, np.int32)],
)
def test_regressors(target, rng, aggregate, trees, targets, dtype):
    attributes = labelled_trees(rng, "target", targets, trees, depth=7) | {"base_values": rng.normal(size=targets)}
    attributes |= {"aggregate_function": aggregate, "n_targets": targets}
    check_rows(rng, compiled(target, "TreeEnsembleRegressor", attributes, dtype), dtype)


@pytest.mark.parametrize(
    ("voted", "labels", "transform"),
    [(1, [7, -2], "LOGISTIC"), (3, [5, 1, 9], "SOFTMAX"), (3, ["a", "b", "ž"], "NONE")],
)
def test_classifiers(target, rng, voted, labels, transform):
    attributes = labelled_trees(rng, "class", voted, 11) | {"post_transform": transform}
    attributes["classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"] = labels
    # Strings are looked up after the trees, by a node that shares the classifier's verdict.
    emulated = ("Gather", "TreeEnsembleClassifier") if isinstance(labels[0], str) else ()
    model = compiled(target, "TreeEnsembleClassifier", attributes, emulated=emulated, outputs=2)
    check_rows(rng, model)
    feed = {"in0": rows(rng, 5)}
    np.testing.assert_array_equal(model.run(feed, names=["out0"])[0], model.expected(feed)[0])


def test_one_row_as_a_vector(target, rng):
    attributes = labelled_trees(rng, "target", 1) | {"n_targets": 1}
    compiled(target, "TreeEnsembleRegressor", attributes, rank=1).check({"in0": rows(rng, 1)[0]})


def test_sets(target, rng):
    attributes = indexed_tree([6, 0], [0, 0], [~0, ~1], [1, ~2], [1, 2, 3], [3, -2, 1, np.nan])
    check_rows(rng, compiled(target, "TreeEnsemble", attributes, opset=5))


@pytest.mark.parametrize(("trees", "depth", "targets"), [(9, 3, 1), (13, 4, 3), (7, 6, 2)])
def test_a_block_of_rows_gets_the_very_scores_of_each_row_alone(target, rng, trees, depth, targets):
    attributes = labelled_trees(rng, "target", targets, trees, depth, MODES[:4]) | {"n_targets": targets}
    edges = np.float32([0.0, -0.0, 1e-45, -1e-45, 1.0, -1.0, np.nextafter(np.float32(1), 0), np.inf, -np.inf])
    attributes["nodes_values"] = rng.choice(edges, len(attributes["nodes_values"])).tolist()
    forest = tree_ensemble_regressor(**attributes).forest
    assert flattened(forest, target.lanes) is not None
    model = compiled(target, "TreeEnsembleRegressor", attributes)
    for count in (23, 64, 171):
        x = rng.choice(np.append(edges, np.float32(np.nan)), (count, FEATURES))
        model.check({"in0": x})
    alone = [model.run({"in0": row[None]})[0] for row in x]
    np.testing.assert_array_equal(model.run({"in0": x})[0], np.concatenate(alone))
