"""float16 passes from node to node as float32, so only what leaves a chain of arithmetic has to fit."""

import numpy as np
import pytest

import foxfire
from foxfire.graph.loader import load
from foxfire.passes import optimize
from tests.support.graphs import define, parse_model, run_model
from tests.support.oracle import assert_same, normal

# The squares reach 160,000, and float16 ends at 65,504.
X = np.float16([[400, -400, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, -300, 300]])
SIGNS = np.sign(X)
WEIGHTS = {
    "two": np.float16(2),
    "tiny": np.float16(1e-3),
    "last": [-1],
    "both": [-1, -2],
    "groups": [2, 2, 4],
    "same_again": np.eye(8, dtype=np.float16),
    "once": 1,
    "averaging": np.full((8, 1), 1 / 8, np.float16),
    "box": np.full((1, 2, 4), 1 / 8, np.float16),
    "stored": X,
    "yes": True,
}
ROOT = "e = Add(v, tiny) r = Sqrt(e) y = Div(x, r)"
RMS = f"q = Mul(x, x) v = ReduceMean(q, last) {ROOT}"
# A body, and the size of its results that are not zero.
NORMALISATIONS = {
    "LayerNorm": (f"m = ReduceMean(x, last) d = Sub(x, m) q = Pow(d, two) v = ReduceMean(q, last) {ROOT}", 2),
    "RMSNorm": (RMS, 2),
    "the mean square less the squared mean": (
        f"q = Mul(x, x) a = ReduceMean(q, last) m = ReduceMean(x, last) b = Mul(m, m) v = Sub(a, b) {ROOT}",
        2,
    ),
    "L2": (f"v = ReduceSumSquare(x, last) {ROOT}", 0.5**0.5),
    "squares that are reshaped into groups": (
        f"q = Pow(x, two) g = Reshape(q, groups) m = ReduceMean(g, both) v = Flatten(m) {ROOT}",
        2,
    ),
    "a mean by pooling": (
        "q = Mul(x, x) g = Reshape(q, groups) p = GlobalAveragePool(g) m = Flatten(p) v = ReduceMean(m, last) " + ROOT,
        2,
    ),
    "a mean by a product": (f"q = Mul(x, x) v = MatMul(q, averaging) {ROOT}", 2),
    "a mean by a convolution": (f"q = Mul(x, x) g = Reshape(q, groups) c = Conv(g, box) v = Flatten(c) {ROOT}", 2),
    "a mean taken in float32": (
        "q = Mul(x, x) w = Cast<to=1>(q) v = ReduceMean(w, last) s = Sqrt(v) r = Cast<to=10>(s) y = Div(x, r)",
        2,
    ),
    "through a cast to the same type": (f"q = Mul(x, x) c = Cast<to=10>(q) v = ReduceMean(c, last) {ROOT}", 2),
    "through CastLike": (f"q = Mul(x, x) c = CastLike(q, x) v = ReduceMean(c, last) {ROOT}", 2),
    "of a constant, which is folded": (f"q = Mul(stored, stored) v = ReduceMean(q, last) {ROOT}", 2),
    "after an operator without a schema": (
        f"t = com.microsoft.FusedMatMul(x, same_again) q = Mul(t, t) v = ReduceMean(q, last) {ROOT}",
        2,
    ),
    "in a loop's body": (
        f"z = Loop(once, yes, x) <body = b (i, go, s) => (go, y) {{ q = Mul(s, s) v = ReduceMean(q, last) {ROOT} }}>",
        2,
    ),
    "in a function": ("y = test.Normalise(x, last, tiny)", 2),
    "in a branch": (
        f"z = If(yes) <then_branch = t () => (y) {{ {RMS} }}, else_branch = f () => (n) {{ n = Neg(x) }}>",
        2,
    ),
}


def half_model(body, **weights):
    result = "z" if body.startswith("z") else "y"
    functions = define("Normalise (x, last, tiny) => (y)", RMS)
    return parse_model(f"g (float16[N,8] x) => ({result}) {{ {body} }} {functions}", **WEIGHTS | weights)


@pytest.mark.parametrize("where", ["cpu", "interpreter", "reference"])
@pytest.mark.parametrize(("body", "size"), NORMALISATIONS.values(), ids=NORMALISATIONS)
def test_a_spelled_out_normalisation_does_not_overflow(where, body, size):
    assert_same(run_model(half_model(body), {"x": X}, where), [SIGNS * size], 2e-3)


def test_nor_when_it_is_cut_between_devices():
    with foxfire.Session(half_model(RMS), devices=["cpu:ops=Mul", "interpreter"]) as session:
        assert len(session.report.partitions) == 2
        assert_same(session.run(None, {"x": X}), [SIGNS * 2], 2e-3)


def test_an_output_is_rounded_and_so_is_a_cast(backend):
    square = "q = Mul(x, x) y = Abs(q)"
    through_cast = "w = Cast<to=1>(x) q = Mul(w, w) h = Cast<to=10>(q) y = Div(h, two)"
    for body in square, through_cast:
        assert_same(run_model(half_model(body), {"x": X}, backend), [np.float16(np.where(X, np.inf, 0))])


def test_weights_stay_float16():
    weights = normal(512, 8, dtype=np.float16)
    model = half_model("t = Transpose(large) s = Mul(t, two) p = MatMul(x, s) y = Relu(p)", large=weights)
    function = optimize(load(model), round_float16=False)
    assert [node.op_type for node in function.graph] == ["Cast", "Cast", "MatMul", "Relu", "Cast"]
    assert sum(value.const_value.nbytes for value in function.graph.initializers.values()) == weights.nbytes
    assert foxfire.check(model).status == foxfire.Status.SUCCESS
