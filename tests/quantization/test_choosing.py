"""The measure of an output's error, and the mode that is chosen by it."""

import math

import numpy as np
import pytest

from foxfire import Status
from foxfire.quantization import Profile, choose, measure, profile, quantize
from foxfire.quantization.sampling.samples import token_mask
from foxfire.quantization.sampling.worst import WorstError, as_array
from tests.support.graphs import parse_model, refused, run_model
from tests.support.oracle import normal

X = normal(64, 64)
W = normal(64, 32)


def product(w=W, tail="y = Identity(h)"):
    return parse_model(f"g (float[N,64] x) => (y) {{ h = MatMul(x, w)  {tail} }}", w=w)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def scaled(array, index, factor):
    return changed(array, index, array[index] * factor)


SMALL_SAMPLE = scaled(X, 5, 1e-3)
# One feature is far the largest, and its weights are zero.
LARGE_FEATURE = scaled(X, (..., 0), 1e3), changed(W, 0, 0)
UNEVEN_WEIGHTS = scaled(X, (..., slice(32)), 1e3), scaled(W, slice(32), 1e-3)
CHOICES = {
    "even data": ((X, W), "static"),
    "few samples that agree": ((np.sign(X[:8]), W), "static"),
    "one sample": ((X[:1], W), "dynamic"),
    "few samples that disagree": ((scaled(X[:4], 0, 5), W), "dynamic"),
    "one small sample": ((SMALL_SAMPLE, W), "dynamic"),
    "one large feature": (LARGE_FEATURE, "weight-only"),
    "uneven weights": (UNEVEN_WEIGHTS, "weight-only in blocks of 32"),
}


@pytest.mark.parametrize(("case", "title"), CHOICES.values(), ids=CHOICES)
def test_the_fastest_mode_that_is_close_is_chosen(case, title):
    model, feed = product(case[1]), {"x": case[0]}
    choice = choose(model, feed)
    assert choice.chosen.title == title
    (got,), (expected,) = run_model(choice.model, feed), run_model(model, feed)
    assert (np.linalg.norm(got - expected, axis=1) < 0.2 * np.linalg.norm(expected, axis=1)).all()
    assert quantize(model, profile(model, feed)) == choice.model


def test_a_model_that_no_mode_suits_is_refused_unless_one_is_named():
    model, feed = product(tail="y = Sin(h)", w=W * 100), {"x": X}
    with refused(Status.INVALID_VALUE, "no 8-bit mode", "static: error", "dynamic: error", "blocks of 32: error"):
        quantize(model, profile(model, feed))
    assert measure(model, quantize(model, mode="dynamic"), feed).outputs[0].worst_error > 1


def test_samples_are_counted_along_their_own_axis():
    vector = parse_model("g (float[64] x) => (y) { y = MatMul(x, w) }", w=W)
    assert "too few samples" in choose(vector, {"x": X[0]}).trials[0].reason
    with_setting = parse_model("g (float[N,64] x, float k) => (y) { h = MatMul(x, w)  y = Mul(h, k) }", w=W)
    assert choose(with_setting, {"x": np.sign(X[:8]), "k": np.float32(2)}).chosen.mode == "static"


def test_labels_are_judged_too():
    model = product(tail="s = Sin(h)  y = ArgMax<axis=1>(s)", w=W * 100)
    with refused(Status.INVALID_VALUE, "no 8-bit mode"):
        choose(model, {"x": X})


@pytest.mark.parametrize(("case", "mode"), [((X, W), "static"), (LARGE_FEATURE, "weight-only")])
def test_a_stored_profile_is_judged_by_its_histograms(tmp_path, case, mode):
    model = product(case[1])
    profile(model, {"x": case[0]}).save(tmp_path / "p")
    chosen = choose(model, profile=Profile.load(tmp_path / "p")).chosen
    assert (chosen.mode, chosen.error) == (mode, None)


@pytest.mark.parametrize(
    ("samples", "cause"), [(None, "needs samples"), ({"x": X * np.nan}, "NaN"), ({"x": X[:0]}, "no samples")]
)
def test_nothing_is_chosen_without_a_measure(samples, cause):
    with refused(Status.INVALID_VALUE, cause):
        choose(product(), samples)


SIGNS = np.float32([1, -1] * 8)
MATRIX, TOKENS, LABELS = np.tile(SIGNS, (100, 1)), np.tile(SIGNS, (2, 100, 1)), np.zeros(100, np.int64)
SMALL_CHANNELS = scaled(MATRIX, (..., slice(2)), 1e-3)
ERRORS = {
    "none": (MATRIX, MATRIX, 0),
    "one sample": (MATRIX, scaled(MATRIX, 7, 1.5), 0.5),
    "one token": (TOKENS, scaled(TOKENS, (1, 7), 1.5), 0.5),
    "small channels that are lost": (SMALL_CHANNELS, changed(MATRIX, (..., slice(2)), 0), 0.25),
    "under a shared offset": (MATRIX + 10, MATRIX * 1.5 + 10, 0.5),
    "beside a mask": (changed(MATRIX, (..., slice(2)), -3e38), changed(MATRIX * 1.5, (..., slice(2)), -3e38), 0.5),
    "a number that is near zero by chance": (np.float32([1, -1, 1e-9]), np.float32([1, -1, 0.01]), 0.01),
    "a new NaN": (MATRIX, changed(MATRIX, (3, 3), np.nan), math.inf),
    "a lost NaN": (changed(MATRIX, (3, 3), np.nan), MATRIX, math.inf),
    "another shape": (MATRIX, MATRIX[1:], math.inf),
    "four labels in a hundred": (LABELS, changed(LABELS, slice(4), 1), 0.2),
    "strings": (np.array(["a"] * 4, object), np.array(["a"] * 3 + ["b"], object), 0.5),
    "maps": ([{"a": 1.0, "b": -1.0}] * 4, [{"a": 1.0, "b": -1.0}] * 3 + [{"a": 1.5, "b": -1.5}], 0.5),
}


@pytest.mark.parametrize(("expected", "got", "error"), ERRORS.values(), ids=ERRORS)
def test_the_worst_error_of_an_output(expected, got, error):
    worst = WorstError()
    worst.add(as_array(expected), as_array(got))
    assert worst.error() == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize(("name", "error"), [("attention_mask", 0), ("token_type_ids", 0.5)])
def test_padding_counts_only_towards_the_margin(name, error):
    worst, run = WorstError(), {name: changed(np.ones((2, 100), np.int64), (1, 99), 0)}
    worst.add(TOKENS, scaled(TOKENS, (1, 99), 1.5), token_mask(run))
    assert (worst.error(), worst.row_error()) == pytest.approx((error, 0.5))
