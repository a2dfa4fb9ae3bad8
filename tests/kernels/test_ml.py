"""The domain ai.onnx.ml, node by node."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from foxfire import Status
from tests.support.forests import MODES, indexed_tree, labelled_trees, rows
from tests.support.graphs import make_model, refused, run_model, run_node
from tests.support.oracle import assert_node_matches, assert_same, integers, normal

ML = "ai.onnx.ml"
X, WORDS = normal(6, 3), np.array([["b", "ž"], ["?", "a"]], object)
LABELS, FLOATS = ["a", "b", "ž"], normal(9).tolist()
SUPPORT = {"support_vectors": normal(12).tolist(), "kernel_params": [0.3, 0.5, 2.0]}
NODES = {
    "ArrayFeatureExtractor of a vector": ("ArrayFeatureExtractor", [X[0], np.array([[2], [0]])], {}),
    "CategoryMapper to numbers": ("CategoryMapper", [WORDS], {"cats_strings": LABELS, "cats_int64s": [4, 2, 9]}),
    "CategoryMapper to strings": (
        "CategoryMapper",
        [integers(5, 8)],
        {"cats_strings": LABELS, "cats_int64s": [4, 2, 9]},
    ),
    "FeatureVectorizer": ("FeatureVectorizer", [X, X * 2], {"inputdimensions": [2, 4]}),
    "Imputer of NaN": (
        *("Imputer", [np.where(X > 0, X, np.nan)]),
        {"imputed_value_floats": FLOATS[:3], "replaced_value_float": np.nan},
    ),
    "Imputer of integers": ("Imputer", [integers(3, 4, 2)], {"imputed_value_int64s": [7], "replaced_value_int64": 2}),
    "LabelEncoder of floats": (
        *("LabelEncoder", [np.array([1.5, 0, 2], np.float32)]),
        {"keys_floats": [2.0, 1.5], "values_strings": ["a", "b"], "default_string": "?"},
    ),
    "OneHotEncoder of strings": ("OneHotEncoder", [WORDS], {"cats_strings": LABELS}),
    "OneHotEncoder of floats": ("OneHotEncoder", [np.abs(X) * 2], {"cats_int64s": [2, 0, 1]}),
    "Scaler of integers": ("Scaler", [integers(9, 4, 3)], {"offset": FLOATS[:3], "scale": FLOATS[3:6]}),
    **{f"Normalizer {norm}": ("Normalizer", [X * (X[:, :1] > 0)], {"norm": norm}) for norm in ("MAX", "L1", "L2")},
    "ZipMap": ("ZipMap", [X], {"classlabels_strings": LABELS}),
    "LinearRegressor": ("LinearRegressor", [X], {"coefficients": FLOATS[:6], "intercepts": [1.0, 2.0], "targets": 2}),
    **{
        f"LinearClassifier {transform}": (
            *("LinearClassifier", [X]),
            {
                "coefficients": FLOATS,
                "intercepts": FLOATS[:3],
                "classlabels_strings": LABELS,
                "post_transform": transform,
            },
        )
        for transform in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
    },
    "SVMRegressor without vectors": (
        "SVMRegressor",
        [X],
        {"coefficients": FLOATS[:3], "rho": [0.5], "one_class": 1, "n_supports": 0, "kernel_params": [0.0] * 3},
    ),
    **{
        f"SVMClassifier {kind}": (
            *("SVMClassifier", [X]),
            {"kernel_type": kind, "coefficients": FLOATS[:8], "rho": FLOATS[6:], "classlabels_ints": [5, 3, 1]}
            | {"vectors_per_class": [1, 2, 1], **SUPPORT},
        )
        for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")
    },
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), NODES.values(), ids=NODES)
def test_nodes(op_type, inputs, attributes):
    assert_node_matches(op_type, inputs, attributes, domain=ML, outputs=1 + op_type.endswith("Classifier"))


def test_first_label_encoder():
    assert_node_matches("LabelEncoder", [WORDS], {"classes_strings": LABELS}, domain=ML, opset=1)


@pytest.mark.parametrize(
    ("op_type", "mapping", "attributes", "expected"),
    [
        ("DictVectorizer", {"ž": 4.0, "a": 8.0, "?": 1.0}, {"string_vocabulary": LABELS}, [[8, 0, 4]]),
        ("CastMap", {3: 1.5, 1: 2.5}, {}, [[2.5, 1.5]]),
        ("CastMap", {3: 1.5, 1: 2.5}, {"map_form": "SPARSE", "max_map": 5}, [[0, 2.5, 0, 1.5, 0]]),
    ],
)
def test_maps(backend, op_type, mapping, attributes, expected):
    key = TensorProto.STRING if op_type == "DictVectorizer" else TensorProto.INT64
    declared = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model = make_model([helper.make_node(op_type, ["x"], ["y"], domain=ML, **attributes)], {"x": declared}, ["y"])
    assert_same(run_model(model, {"x": mapping}, backend), [np.array(expected, np.float32)])


@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_random_regression_trees(backend, aggregate, targets):
    rng = np.random.default_rng(targets)
    # The oracle sends NaN down the true branch of BRANCH_NEQ, whatever the node says of missing values.
    for modes, missing in ((MODES, 0), (MODES[:5], 0.2)):
        attributes = labelled_trees(rng, "target", targets, modes=modes) | {"base_values": FLOATS[:targets]}
        attributes |= {"aggregate_function": aggregate, "n_targets": targets}
        assert_node_matches("TreeEnsembleRegressor", [rows(rng, 99, missing)], attributes, domain=ML, backend=backend)


@pytest.mark.parametrize(("voted", "classes", "transform"), [(3, 3, "SOFTMAX"), (1, 2, "LOGISTIC"), (1, 2, "NONE")])
def test_random_classification_trees(backend, voted, classes, transform):
    rng = np.random.default_rng(classes)
    attributes = labelled_trees(rng, "class", voted, trees=20, modes=MODES[:2]) | {"base_values": FLOATS[:voted]}
    attributes |= {"classlabels_int64s": [0, 1, 2][:classes], "post_transform": transform}
    assert_node_matches("TreeEnsembleClassifier", [rows(rng, 99)], attributes, domain=ML, outputs=2, backend=backend)


def test_large_sets(backend):
    first, second = np.random.default_rng(0).permutation(100)[:37], [99, 3, 50]
    attributes = indexed_tree([6, 6], [0, 0], [~0, ~1], [1, ~2], [1, 2, 3], [*first, np.nan, *second, np.nan])
    x = np.append(np.arange(-1, 101, 0.5), np.nan).astype(np.float32)[:, None]
    expected = np.select([np.isin(x, first), np.isin(x, second)], [1, 2], 3).astype(np.float32)
    assert_same(run_node("TreeEnsemble", [x], attributes, domain=ML, opset=5, backend=backend), [expected])


BROKEN_TREES = {
    "leads back to itself": indexed_tree([0, 0], [0, 0], [1, 0], [~0, ~0], [1]),
    "node 7 is out of range": indexed_tree([0], [0], [7], [~0], [1]),
    "leaf 1 is out of range": indexed_tree([0], [0], [~0], [~1], [1]),
    "must have one length": indexed_tree([0], [0, 0], [~0], [~0], [1]),
    "membership_values": indexed_tree([6], [0], [~0], [~0], [1]),
}


@pytest.mark.parametrize("cause", BROKEN_TREES)
def test_broken_trees(backend, cause):
    with refused(Status.INVALID_MODEL, "'node'", cause):
        run_node("TreeEnsemble", [X], BROKEN_TREES[cause], domain=ML, opset=5, backend=backend)


def test_too_few_features(backend):
    attributes = labelled_trees(np.random.default_rng(0), "target", 1) | {"n_targets": 1}
    with refused(Status.INVALID_SHAPE, "'node'", "5 features"):
        run_node("TreeEnsembleRegressor", [X], attributes, domain=ML, backend=backend)


def test_an_unknown_category():
    with refused(Status.INVALID_VALUE, "'?' is not a known category"):
        run_node("OneHotEncoder", [WORDS], {"cats_strings": LABELS, "zeros": 0}, domain=ML)
