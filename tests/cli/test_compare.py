import math

import numpy as np
import pytest

from foxfire_server.checking.comparison import relative_error
from foxfire_server.demo import MODEL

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
    "empty": ([], [], 0),
}


@pytest.mark.parametrize(("got", "expected", "error"), ERRORS.values(), ids=ERRORS)
def test_relative_error(got, expected, error):
    assert relative_error(np.array(got), np.array(expected)) == error
