import random

import numpy as np
import pytest

from benchmarks.models import MODELS
from foxfire.analysis.rows import why_not_batchable
from foxfire.graph.loader import load
from foxfire.passes import optimize
from tests.shapes.random_models import RandomModel, SizedModel, feed_of, interpret
from tests.support.graphs import parse_model
from tests.support.oracle import normal

CONSTANTS = {"zero": 0, "one": 1, "first": [0], "second": [1], "last": [-1], "flat": [-1, 2], "w": normal(4, 4)}
COUNTS = "s = Shape(x) n = Gather(s, zero) m = Gather(s, one) r = Range(zero, n, one) rows = Unsqueeze(r, second)"
FLAT_INDEX = f"{COUNTS} base = Mul(rows, m) t = Reshape(x, last)"


def reason(body, signature="float[N,4] x"):
    return why_not_batchable(load(parse_model(f"g ({signature}) => (y) {{ {body} }}", **CONSTANTS)))


INDEPENDENT = {
    "a product": "p = MatMul(x, w) y = Softmax(p)",
    "rows on another axis for a while": "t = Transpose(x) p = MatMul(w, t) y = Transpose(p)",
    "rows merged with columns and split again": "f = Reshape(x, flat) e = Softmax(f) s = Shape(x) y = Reshape(e, s)",
    "a constant for each row": "s = Shape(x) c = ConstantOfShape(s) y = Add(x, c)",
    "dividing by the width": "s = Shape(x) m = Gather(s, one) f = Cast<to=1>(m) y = Div(x, f)",
    "only the shape of a mixture": "c = CumSum(x, zero) s = Shape(c) y = Reshape(x, s)",
    "a mixture that no output needs": "c = CumSum(x, zero) y = Neg(x)",
    "each row indexing itself": f"{COUNTS} k = ArgMax<axis=1>(x) i = Concat<axis=1>(rows, k) y = GatherND(x, i)",
    "the same, flattened": f"{FLAT_INDEX} c = Range(zero, m, one) i = Add(base, c) y = Gather(t, i)",
}


@pytest.mark.parametrize("body", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_rows(body):
    assert reason(body) is None


DEPENDENT = {
    "one scale for all": "[culprit] q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "centring": "[culprit] m = ReduceMean(x, first) y = Sub(x, m)",
    "all pairs": "t = Transpose(x) [culprit] y = MatMul(x, t)",
    "dividing by the rows": "s = Shape(x) n = Gather(s, zero) [culprit] f = Cast<to=1>(n) y = Div(x, f)",
    "the row's number": f"{COUNTS} [culprit] f = Cast<to=1>(rows) y = Add(x, f)",
    "a weight for each position": "[culprit] y = Add(x, w)",
    "interleaving": "t = Transpose(x) s = Shape(x) [culprit] y = Reshape(t, s)",
    "two rows for each": "[culprit] y = Reshape(x, flat)",
    "rows on the second axis": "[culprit] y = Transpose(x)",
    "noise": "[culprit] r = RandomNormal<shape=[4]>() y = Add(x, r)",
    "a selection": "[culprit] i = NonZero(x) y = Transpose(i)",
    "how many are set": "i = NonZero(x) s = Shape(i) n = Gather(s, one) [culprit] f = Cast<to=1>(n) y = Div(x, f)",
    "an unknown operator": "[culprit] y = test.Mystery(x)",
    "another row's entry": f"{COUNTS} k = ArgMax<axis=1>(x) [culprit] i = Concat<axis=1>(k, rows) y = GatherND(x, i)",
    "an index that may leave its row": f"{FLAT_INDEX} i = Add(base, m) [culprit] y = Gather(t, i)",
    "the next row": f"{COUNTS} i = Add(r, one) [culprit] y = Gather(x, i)",
    "the batch's flat indices": "u = Unsqueeze(x, second) [culprit] v, y = MaxPool<kernel_shape=[2]>(u)",
}


@pytest.mark.parametrize("body", DEPENDENT.values(), ids=DEPENDENT)
def test_the_node_that_forbids_batching_is_named(body):
    assert reason(body).startswith("node 'culprit'")


@pytest.mark.parametrize("signature", ["float[1,4] x", "float[N,4] x, float scale", "float[N,4] x, seq(float) z"])
def test_an_input_without_rows_is_named(signature):
    assert reason("y = Neg(x)", signature).startswith(f"input {signature.split()[-1]!r}")


def assert_joining_changes_nothing(function, feeds):
    """The joined run answers exactly when every request alone does, and with the same rows. True if it answered."""
    joined = interpret(function, {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    alone = [interpret(function, feed) for feed in feeds]
    assert (joined is None) == any(results is None for results in alone)
    for index, together in enumerate(joined or ()):
        expected = np.concatenate([results[index] for results in alone])
        np.testing.assert_allclose(together, expected, rtol=1e-3, atol=1e-3, strict=True)
    return joined is not None


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 30))])
def test_joining_cannot_change_an_answer_where_the_proof_holds(seed):
    rng, proved, answered = random.Random(seed), [], []
    for _ in range(12):
        model = (SizedModel if seed % 2 else RandomModel)(rng, 6)
        for name in list(model.shapes)[2:]:
            function = model.function(name)
            proved.append(why_not_batchable(function) is None)
            for rows, length in [((1, 1), 3), ((2, 1, 3), 3), ((1, 2), 4), ((3, 1), 1), ((1, 2), 0)] * proved[-1]:
                feeds = [feed_of(count, length, index) for index, count in enumerate(rows)]
                answered.append(assert_joining_changes_nothing(function, feeds))
    assert 0.1 < np.mean(proved) < 0.9
    assert np.mean(answered) > 0.6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_classifiers_of_scikit_learn():
    from skl2onnx import to_onnx
    from sklearn import ensemble, linear_model, naive_bayes, neural_network, pipeline, preprocessing, svm

    x = normal(60, 4)
    classifiers = [
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        ensemble.RandomForestClassifier(3),
        ensemble.GradientBoostingClassifier(n_estimators=3),
        ensemble.AdaBoostClassifier(n_estimators=3),
        svm.SVC(),
        svm.LinearSVC(),
        naive_bayes.GaussianNB(),
        neural_network.MLPClassifier(4, max_iter=5),
    ]
    for classifier in classifiers:
        for labels in (x[:, 0] > 0).astype(int), np.array(["a", "b", "c"])[x[:, :3].argmax(1)]:
            function = optimize(load(to_onnx(classifier.fit(x, labels), x[:1])))
            assert why_not_batchable(function) is None, classifier


@pytest.mark.models
@pytest.mark.parametrize("name", ["minilm", "distilbert", "resnet18", "resnet50", "vit", "mobilenet", "detr"])
def test_real_models(name):
    assert why_not_batchable(optimize(load(MODELS[name].path, weights=False))) is None


@pytest.mark.models
def test_a_dynamically_quantized_model_is_never_batched():
    assert "(DynamicQuantizeLinear)" in why_not_batchable(optimize(load(MODELS["minilm-int8"].path, weights=False)))
