import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from foxfire import Status
from foxfire.training import Trainer
from foxfire_server.demo import load_digits
from tests.support.graphs import parse_model, refused, run_model


def floats(*values):
    return np.array(values, np.float32)


def scaling(**settings):
    model = parse_model("g (float[N] x) => (float[N] y) { y = Mul(x, w) }", w=floats(2, 0, -1))
    return Trainer(model, settings.pop("loss", "squared_error"), backend="interpreter", **settings)


def test_two_steps_by_hand():
    trainer = scaling(learning_rate=0.5, momentum=0.5, l1_decay=1, l2_decay=2, batch_size=4)
    x, target = floats(1, 1, 2), floats(0, 1, 0)
    # The gradient is [2, -1, -4], and the decay [5, 1, -3], since the sign of 0 counts as 1.
    assert trainer.step({"x": x}, target) == 4.5 / 4
    np.testing.assert_array_equal(trainer.weights["w"], floats(1.125, 0, -0.125), strict=True)
    trainer.step({"x": x}, target)
    np.testing.assert_array_equal(trainer.weights["w"], [1.125 - 0.4375 - 4.375 / 8, 0, -0.125 + 0.4375 + 1.75 / 8])


def test_an_output_can_be_the_loss():
    loss, gradients = scaling(loss=None).gradients({"x": floats(1, 2, 3)})
    assert loss == -1
    np.testing.assert_array_equal(gradients["w"], [1, 2, 3])


def classifier(last="Identity"):
    text = f"g (float[N,2] x) => (float[N,2] y) {{ z = Add(x, b) y = {last}(z) }}"
    return Trainer(parse_model(text, b=floats(0, 0)), backend="interpreter")


@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_cross_entropy_takes_logits_or_probabilities(last):
    loss, gradients = classifier(last).gradients({"x": np.log(floats([1, 3], [1, 1]))}, np.array([1, 0]))
    assert loss == pytest.approx(-np.log(0.75 * 0.5))
    np.testing.assert_allclose(gradients["b"], [0.25 - 0.5, -0.25 + 0.5], rtol=1e-6)


def test_statistics_scalars_and_constant_nodes_are_not_trained():
    text = """g (float[N,2] x) => (float[N,2] y) {
        mask = Constant<value = float[2] {1, 0}>()
        n = BatchNormalization(x, scale, bias, mean, var)
        m = Mul(n, mask)
        y = Mul(m, factor)
    }"""
    ones = dict.fromkeys(("scale", "bias", "mean", "var"), floats(1, 1))
    model = parse_model(text, **ones, factor=np.float32(2))
    assert list(Trainer(model, backend="interpreter").weights) == ["scale", "bias"]
    assert list(Trainer(model, train=["factor"], backend="interpreter").weights) == ["factor"]


def test_a_weight_that_is_listed_as_an_input_is_trained_and_saved(tmp_path):
    model = parse_model("g (float[1] x, float[1] w) => (float[1] y) { y = Mul(x, w) }", w=floats(3))
    trainer = Trainer(model, "squared_error", learning_rate=1, backend="interpreter")
    trainer.step({"x": floats(1)}, floats(5))
    trainer.save(tmp_path / "trained.onnx")
    onnx.checker.check_model(tmp_path / "trained.onnx", full_check=True)
    assert run_model(tmp_path / "trained.onnx", {"x": floats(2)}, "oracle")[0] == 10
    assert run_model(trainer.to_model(), {"x": floats(2)})[0] == 10


TWO_ROWS = {"x": np.zeros((2, 2), np.float32)}
MISTAKES = {
    "loss": (lambda: scaling(loss="mse"), Status.INVALID_PROPERTY, "'mse'"),
    "setting": (lambda: scaling(batch_size=0), Status.INVALID_PROPERTY, "batch_size"),
    "weight": (lambda: scaling(train=["v"]), Status.INVALID_NAME, "'v'"),
    "output": (lambda: scaling(output="z"), Status.INVALID_NAME, "'z'"),
    "no target": (lambda: classifier().step(TWO_ROWS), Status.INVALID_VALUE, "target"),
    "large label": (lambda: classifier().step(TWO_ROWS, np.array([0, 2])), Status.INVALID_VALUE, "loss"),
    "negative label": (lambda: classifier().step(TWO_ROWS, np.array([0, -1])), Status.INVALID_VALUE, "loss"),
    "too few labels": (lambda: classifier().step(TWO_ROWS, np.array([0])), Status.MISMATCHING_SHAPE, "loss"),
    "short target": (lambda: scaling().step({"x": floats(1, 2, 3)}, floats(1)), Status.MISMATCHING_SHAPE, "target"),
}


@pytest.mark.parametrize(("mistake", "status", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_refused(mistake, status, cause):
    with refused(status, cause):
        mistake()


def test_a_step_that_diverges_leaves_the_weights_alone():
    trainer = scaling()
    with refused(Status.INVALID_VALUE, "not finite"):
        trainer.step({"x": floats(1, np.nan, 1)}, floats(0, 0, 0))
    np.testing.assert_array_equal(trainer.weights["w"], [2, 0, -1])


def _dense(rows, shape):
    """A fully connected layer whose result is reshaped to the NHWC `shape`, and given as NCHW in h."""
    return f"""f = Flatten(x) d = Gemm(f, w, b) s = Constant<value_ints = {[rows, *shape]}>()
        r = Reshape(d, s) h = Transpose<perm = [0, 3, 1, 2]>(r)"""


_SCORES = "t = Transpose<perm = [0, 2, 3, 1]>(p) z = Flatten(t) y = Softmax(z)"
# Glow's five training networks: input, weights, nodes, classes, (learning rate, momentum, decay) and steps.
NETWORKS = {
    "convolution": (
        (9, 8, 5, 4),
        {"w": (3, 4, 5, 3), "b": (3,), "v": (2, 1, 2, 2), "c": (2,)},
        f"""i = Transpose<perm = [0, 3, 1, 2]>(x) a = Conv<strides = [2, 1], pads = [2, 1, 2, 1]>(i, w, b)
        n = Transpose<perm = [0, 2, 3, 1]>(a) s = Constant<value_ints = [9, 1, 6, 10]>() h = Reshape(n, s)
        p = Conv<strides = [2, 2]>(h, v, c) {_SCORES}""",
        30,
        (0.03, 0.3, 0.01),
        8,
    ),
    "local response": (
        (5, 4, 7, 3),
        {"w": (84, 180), "b": (180,)},
        f"{_dense(5, (2, 2, 45))} p = LRN<size = 5, alpha = 2.0, beta = 0.5, bias = 1.0>(h) {_SCORES}",
        180,
        (0.06, 0.1, 0.01),
        8,
    ),
    "average pool": (
        (5, 7, 6, 3),
        {"w": (126, 72), "b": (72,)},
        f"{_dense(5, (6, 4, 3))} p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(h) {_SCORES}",
        18,
        (0.01, 0.4, 0.01),
        10,
    ),
    "max pool": (
        (4, 8, 7, 2),
        {"w": (112, 84), "b": (84,)},
        f"""{_dense(4, (6, 7, 2))}
        p = MaxPool<kernel_shape = [5, 5], strides = [3, 3], pads = [4, 4, 4, 4]>(h) {_SCORES}""",
        32,
        (0.03, 0.3, 0.003),
        7,
    ),
    "softmax": ((8, 23), {"w": (23, 23), "b": (23,)}, "z = Gemm(x, w, b) y = Softmax(z)", 23, (0.003, 0.7, 0.001), 30),
}


@pytest.mark.parametrize(("shape", "weights", "nodes", "classes", "settings", "steps"), NETWORKS.values(), ids=NETWORKS)
def test_the_backends_train_alike(shape, weights, nodes, classes, settings, steps):
    random = np.random.default_rng(0)
    initial = {name: random.uniform(-0.2, 0.2, dims).astype(np.float32) for name, dims in weights.items()}
    model = parse_model(f"g (float{list(shape)} x) => (float[{shape[0]},{classes}] y) {{ {nodes} }}", **initial)
    feed, labels = {"x": random.uniform(-1, 1, shape).astype(np.float32)}, random.integers(classes, size=shape[0])
    results = []
    for backend in ("interpreter", "cpu"):
        trainer = Trainer(model, backend=backend)
        trainer.learning_rate, trainer.momentum, trainer.l2_decay = settings
        losses = [trainer.step(feed, labels) for _ in range(steps)]
        assert losses[-1] < 0.9 * losses[0]
        results.append([*run_model(trainer.to_model(), feed, backend), *trainer.weights.values()])
    for expected, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.slow
def test_the_example_trains_the_demo_classifier_from_random_weights(tmp_path, monkeypatch):
    path = tmp_path / "digits.onnx"
    monkeypatch.setattr(sys, "argv", ["train_digits.py", str(path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_digits.py"))
    onnx.checker.check_model(path, full_check=True)
    images, labels = load_digits("held_out")
    (logits,) = run_model(path, {"image": images}, "oracle")
    assert np.mean(logits.argmax(1) == labels) >= 0.95
