import math

import numpy as np
import pytest

from foxfire import Status
from foxfire.graph.loader import load
from foxfire.passes.driver import rule
from foxfire.passes.simplifying import no_ops, recomposing
from foxfire_server.checking.comparison import relative_error
from foxfire_server.checking.divergence import verify
from foxfire_server.demo import MODEL
from tests.support.graphs import parse_model, refused, run_model

CHAIN = """g ({type}[N,4] x) => ({type}[N,4] y) {{
    a = Tanh(x) b = LeakyRelu<alpha = {alpha}>(a) c = Mul(b, a) y = Add(c, b) }}"""


def test_backends_agree_on_the_demo_model(foxfire):
    (result,) = foxfire("compare", MODEL, "--shape", "batch=5", "--json").json
    assert (result["match"], result["tolerance"], result["first_divergence"]) == (True, 1e-4, None)


def test_the_first_node_to_diverge_is_named(foxfire, model):
    original = model(CHAIN.format(type="float", alpha=0.1), "original.onnx")
    changed = model(CHAIN.format(type="float", alpha=0.5))
    arguments = ["compare", changed, "--reference-model", original, "--shape", "N=8"]
    assert foxfire(*arguments, "--json", status=1).json[0]["first_divergence"]["node"] == "make_b"
    assert "make_b" in foxfire(*arguments, status=1).stdout


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_faulty_rewrite_is_seen(foxfire, model, monkeypatch, device):
    path = model(CHAIN.format(type="float", alpha=0.1))
    monkeypatch.setattr(no_ops, "skip_identity", rule("LeakyRelu")(lambda node, _: node.inputs[0]))
    (result,) = foxfire("compare", path, "--device", device, "--shape", "N=8", "--json", status=1).json
    assert result["first_divergence"]["node"] == "make_b"
    feed = {"x": np.float32([[-1, 1, -2, 2]])}
    with refused(Status.INTERNAL_ERROR, "output 'y' is off"):
        verify(load(path), feed, {"y": run_model(path, feed, device)[0]})


def test_the_reference_is_not_recomposed(monkeypatch):
    gelu = parse_model(
        """g (float[2] x) => (y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        a = Div(x, root) e = Erf(a) g = Add(e, one) m = Mul(x, g) y = Mul(m, half) }"""
    )
    monkeypatch.setattr(recomposing, "_recompose_gelu", rule("Erf")(lambda node, _: node.inputs[0]))
    feed = {"x": np.float32([1, -1])}
    np.testing.assert_allclose(run_model(gelu, feed, "reference")[0], [0.841345, -0.158655], atol=1e-6)
    assert run_model(gelu, feed, "interpreter")[0][0] > 0.85


def test_two_precisions(foxfire, model):
    single = model(CHAIN.format(type="float", alpha=0.1), "single.onnx")
    arguments = ["compare", model(CHAIN.format(type="float16", alpha=0.1)), "--reference-model", single, "--json"]
    assert 0 < foxfire(*arguments).json[0]["errors"]["y"] < 0.01
    assert foxfire(*arguments, "--tolerance", 1e-6, status=1).json[0]["first_divergence"]["node"] == "make_a"


def test_models_with_other_outputs_are_refused(foxfire, model):
    other = model("g (float[N,4] x) => (float[N,4] z) { z = Tanh(x) }", "other.onnx")
    result = foxfire("compare", model(CHAIN.format(type="float", alpha=0.1)), "--reference-model", other, status=1)
    assert "['y'] against ['z']" in result.stderr


ERRORS = {
    "a share of the largest value": ([1.0, -9.0], [2.0, -10.0], 0.1),
    "NaN in the same place": ([math.nan, 1.0], [math.nan, 1.0], 0),
    "NaN on one side": ([math.nan], [1.0], math.inf),
    "infinities of either sign": ([math.inf], [-math.inf], math.inf),
    "another shape": ([[1.0]], [1.0], math.inf),
    "another type": ([1], [1.0], math.inf),
    "another string": (["a"], ["b"], math.inf),
    "a large id that is off by one": ([2**60 + 1], [2**60], math.inf),
    "a 32-bit id": (np.uint32([70001]), np.uint32([70000]), math.inf),
    "a code of a float": (np.uint8([99]), np.uint8([100]), 0.01),
    "empty": ([], [], 0),
}


@pytest.mark.parametrize(("got", "expected", "error"), ERRORS.values(), ids=ERRORS)
def test_relative_error(got, expected, error):
    assert relative_error(np.array(got), np.array(expected)) == error
