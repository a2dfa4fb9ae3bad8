"""The native preprocessing, linear and support vector operators, against the interpreter."""

import numpy as np
import pytest
from onnx import numpy_helper

from foxfire import Status
from tests.support.cpu import OTHER_TARGETS, Compiled, assert_compiles, normal, spoiled
from tests.support.graphs import node_model, refused, run_model

FEATURES = 19
ROW_COUNTS = (0, 1, 37)


def model_of(op_type, attributes, *inputs, **options):
    options |= {"domain": "ai.onnx.ml", "dynamic": True, "outputs": 1 + op_type.endswith("Classifier")}
    return node_model(op_type, inputs or [np.zeros((1, FEATURES), np.float32)], attributes, **options)[0]


def table(rng, rows, dtype):
    """Small whole numbers; floats also have fractions, NaN and infinity."""
    x = rng.integers(-3, 9, (rows, FEATURES)).astype(dtype)
    return x if x.dtype.kind == "i" else spoiled(rng, x + (rng.random(x.shape) < 0.1).astype(dtype) / 2)


RAMP = np.linspace(-1, 2, FEATURES).tolist()
SHORTS = {
    "keys_tensor": numpy_helper.from_array(np.int16([7, -3, 0])),
    "values_tensor": numpy_helper.from_array(np.float64([0.1, 2, 3])),
    "default_tensor": numpy_helper.from_array(np.float64([9])),
}
PREPROCESSING = {
    "scaled": ("Scaler", {"offset": RAMP, "scale": RAMP}, "float32"),
    "integers scaled alike": ("Scaler", {"offset": [0.5], "scale": [3.0]}, "int64"),
    "NaN imputed": ("Imputer", {"imputed_value_floats": RAMP, "replaced_value_float": np.nan}, "float32"),
    "a double imputed": ("Imputer", {"imputed_value_floats": [0.1], "replaced_value_float": 2.0}, "float64"),
    "integers imputed": ("Imputer", {"imputed_value_int64s": range(FEATURES), "replaced_value_int64": -1}, "int32"),
    "binarized": ("Binarizer", {"threshold": 2.0}, "float32"),
    "integers binarized": ("Binarizer", {"threshold": -0.5}, "int32"),
    "by the greatest": ("Normalizer", {"norm": "MAX"}, "float32"),
    "by the sum": ("Normalizer", {"norm": "L1"}, "int64"),
    "by the length": ("Normalizer", {"norm": "L2"}, "float64"),
    "one hot": ("OneHotEncoder", {"cats_int64s": [5, -2, 0, 5, 1]}, "float32"),
    "one category": ("OneHotEncoder", {"cats_int64s": [3]}, "int64"),
    "integer keys": ("LabelEncoder", {"keys_int64s": [4, 1, 8, 1, -3], "values_floats": RAMP[:5]}, "int64"),
    "NaN as a key": ("LabelEncoder", {"keys_floats": [2.5, np.nan, -0.0, 7], "values_int64s": range(4)}, "float32"),
    "NaN alone": ("LabelEncoder", {"keys_floats": [np.nan], "values_int64s": [4]}, "float32"),
    "tensors": ("LabelEncoder", SHORTS, "int16"),
    "cut": ("FeatureVectorizer", {"inputdimensions": [7]}, "int64"),
    "padded": ("FeatureVectorizer", {"inputdimensions": [FEATURES + 2]}, "float32"),
}


@pytest.mark.parametrize(("op_type", "attributes", "dtype"), PREPROCESSING.values(), ids=PREPROCESSING)
def test_preprocessing(target, rng, op_type, attributes, dtype):
    opset = 4 if attributes is SHORTS else None
    model = Compiled(model_of(op_type, attributes, table(rng, 1, dtype), opset=opset), target)
    for rows in (*ROW_COUNTS, 61):
        model.check({"in0": table(rng, rows, dtype)})
    model.check({"in0": np.zeros((1, FEATURES), dtype)})


def test_an_unknown_category_is_refused(target):
    model = Compiled(model_of("OneHotEncoder", {"cats_int64s": [4, 2], "zeros": 0}, np.int64([2])), target)
    model.check({"in0": np.int64([2, 4, 4])})
    with refused(Status.INVALID_VALUE, "OneHotEncoder", "3 is not a known category"):
        model.run({"in0": np.int64([2, 3, 4])})


@pytest.mark.parametrize("shape", [(FEATURES,), (5, FEATURES), (2, 3, FEATURES)])
@pytest.mark.parametrize("indices", [[4, 5, 6], [[18], [0], [0]]])
def test_features_are_extracted(target, rng, shape, indices):
    inputs = [normal(rng, *shape), np.int64(indices)]
    model, feed = node_model("ArrayFeatureExtractor", inputs, domain="ai.onnx.ml", constants=[1])
    Compiled(model, target).check(feed)


@pytest.mark.parametrize("index", [-1, FEATURES])
def test_a_feature_that_is_not_there_is_refused(target, rng, index):
    feed = {"in0": normal(rng, 2, FEATURES), "in1": np.int64([0, index])}
    with refused(Status.INVALID_VALUE, "ArrayFeatureExtractor", "out of range"):
        Compiled(model_of("ArrayFeatureExtractor", {}, *feed.values()), target).run(feed)


def check_rows(rng, model, dtype=np.float32):
    for rows in ROW_COUNTS:
        x = normal(rng, rows, FEATURES)
        x[1:2, 3] = np.nan if np.dtype(dtype).kind == "f" else 0
        model.check({"in0": x.astype(dtype)})


def numbers(rng, count):
    return rng.normal(size=count).tolist()


@pytest.mark.parametrize(
    ("op_type", "targets", "transform", "dtype"),
    [
        ("LinearRegressor", 1, "NONE", np.float64),
        ("LinearRegressor", 35, "LOGISTIC", np.float32),
        ("LinearClassifier", 1, "LOGISTIC", np.int64),
        ("LinearClassifier", 3, "SOFTMAX", np.float32),
        ("LinearClassifier", 21, "NONE", np.float32),
    ],
)
def test_linear_models(target, rng, op_type, targets, transform, dtype):
    attributes = {"coefficients": numbers(rng, targets * FEATURES), "intercepts": numbers(rng, targets)}
    attributes["post_transform"] = transform
    labels = rng.permutation(50)[: max(targets, 2)].tolist()
    attributes |= {"targets": targets} if op_type == "LinearRegressor" else {"classlabels_ints": labels}
    check_rows(rng, Compiled(model_of(op_type, attributes, np.zeros((1, FEATURES), dtype)), target), dtype)


def test_the_first_of_equal_scores_wins(target):
    attributes = {"coefficients": [0.0, 1.0, 1.0], "intercepts": [0.0] * 3, "classlabels_ints": [7, 9, 8]}
    labels, _ = Compiled(model_of("LinearClassifier", attributes, np.float32([[1]])), target).run(
        {"in0": np.float32([[1], [0]])}
    )
    assert labels.tolist() == [9, 7]


def machine(rng, kernel, vectors):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.05, 0.5, 3.0],
        "support_vectors": numbers(rng, vectors * FEATURES),
    }


@pytest.mark.parametrize(
    ("kernel", "vectors", "one_class"), [("RBF", 131, 0), ("POLY", 1, 0), ("SIGMOID", 65, 1), ("LINEAR", 9, 0)]
)
def test_support_vector_regressors(target, rng, kernel, vectors, one_class):
    attributes = machine(rng, kernel, vectors) | {"coefficients": numbers(rng, vectors), "rho": [0.25]}
    attributes |= {"n_supports": vectors, "one_class": one_class}
    check_rows(rng, Compiled(model_of("SVMRegressor", attributes), target))


def test_an_infinite_feature_is_like_no_support_vector():
    attributes = {"kernel_type": "RBF", "kernel_params": [0.5, 0.0, 0.0], "support_vectors": [1.0, 0.0] * 2}
    attributes |= {"n_supports": 1, "coefficients": [2.0], "rho": [0.25]}
    model, feed = node_model("SVMRegressor", [np.float32([[np.inf, 1, 2, 3]])], attributes, domain="ai.onnx.ml")
    assert run_model(model, feed)[0].tolist() == [[0.25]]


def classifier(rng, kernel, counts, has_probabilities):
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    attributes = machine(rng, kernel, sum(counts)) | {"vectors_per_class": counts, "rho": numbers(rng, pairs)}
    attributes |= {"coefficients": numbers(rng, (classes - 1) * sum(counts)), "classlabels_ints": range(3, 3 + classes)}
    if has_probabilities:
        attributes |= {"prob_a": numbers(rng, pairs), "prob_b": numbers(rng, pairs)}
    return model_of("SVMClassifier", attributes)


@pytest.mark.parametrize(
    ("kernel", "counts", "has_probabilities"),
    [
        ("RBF", [67, 0, 3, 16], True),
        ("POLY", [5, 33], False),
        ("LINEAR", [2, 3, 1, 4, 2], False),
        ("RBF", [1, 2], True),
    ],
)
def test_support_vector_classifiers(target, rng, kernel, counts, has_probabilities):
    check_rows(rng, Compiled(classifier(rng, kernel, counts, has_probabilities), target))


@pytest.mark.parametrize(
    ("mode", "lengths", "skips", "dtype"),
    [
        ("TF", (1, 1), 3, np.int32),
        ("TFIDF", (1, 3), 2, np.int64),
        ("IDF", (2, 3), 0, np.int64),
        ("TF", (1, 2), 1, object),
    ],
)
def test_grams_are_counted(target, rng, mode, lengths, skips, dtype):
    def tokens(*shape):
        numbers = rng.integers(-2, 4, shape)
        return numbers.astype(str).astype(object) if dtype is object else numbers.astype(dtype)

    attributes = {"mode": mode, "min_gram_length": lengths[0], "max_gram_length": lengths[1], "max_skip_count": skips}
    attributes |= {"ngram_counts": [0, 4, 34], "ngram_indexes": rng.permutation(53)[:49], "weights": numbers(rng, 49)}
    attributes["pool_strings" if dtype is object else "pool_int64s"] = tokens(4 + 2 * 15 + 3 * 30).tolist()
    for shapes in [(0, 3), (2, 0), (1, 1), (5, 37)], [(19,)]:
        model, _ = node_model("TfIdfVectorizer", [tokens(*shapes[0])], attributes, dynamic=True)
        compiled = Compiled(model, target, emulated=["TfIdfVectorizer"] * (dtype is object))
        for shape in shapes:
            compiled.check({"in0": tokens(*shape)})


@pytest.mark.parametrize(("metric", "constants"), [("euclidean", [1]), ("sqeuclidean", [])])
def test_distances(target, rng, metric, constants):
    inputs = [normal(rng, 1, FEATURES), normal(rng, 35, FEATURES)]
    options = {"domain": "com.microsoft", "constants": constants, "dynamic": True}
    model, feed = node_model("CDist", inputs, {"metric": metric}, **options)
    compiled = Compiled(model, target)
    for rows in ROW_COUNTS:
        compiled.check(feed | {"in0": spoiled(rng, normal(rng, rows, FEATURES))})


@pytest.mark.parametrize(("axis", "keeps"), [(1, 0), (-1, 1)])
def test_short_products(target, rng, axis, keeps):
    inputs = [spoiled(rng, normal(rng, 37, 3, 2)), np.int64([axis])]
    model, feed = node_model("ReduceProd", inputs, {"keepdims": keeps}, constants=[1])
    Compiled(model, target).check(feed)


@pytest.mark.slow
@pytest.mark.parametrize("other", OTHER_TARGETS, ids=lambda each: each.cpu)
def test_the_kernels_compile_for_other_processors(rng, other):
    assert_compiles(classifier(rng, "RBF", [3, 2, 1], True), other)
    assert_compiles(model_of(*PREPROCESSING["one hot"][:2]), other)
