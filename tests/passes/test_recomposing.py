"""The rewrites of spelled-out operators apply where they should, and change no answer where they nearly apply."""

import numpy as np
import pytest

from foxfire.graph.loader import load
from foxfire.passes import optimize
from foxfire.passes.simplifying.recomposing import recompose
from tests.support.graphs import parse_model, run_model

NORM = """m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  q = Pow(d, two)  v = ReduceMean<axes=[-1]>(q)  e = Add(v, half)
    s = Sqrt(e)  n = Div(d, s)  t = Mul(row, n)  y = Add(t, row)"""
GELU = "a = Div(x, root)  e = Erf(a)  g = Add(e, one)  m = Mul(x, g)  y = Mul(m, half)"
LOG_SOFTMAX = """p = ReduceMax<axes=[1]>(x)  s = Sub(x, p)  e = Exp(s)  t = ReduceSum<axes=[1]>(e)  l = Log(t)
    y = Sub(s, l)"""
RESHAPE = """s = Shape(x)  d = Gather(s, first)  u = Unsqueeze<axes=[0]>(d)  c = Concat<axis=0>(u, rest)
    y = Reshape(x, c)"""
WEIGHTS = {name: np.float32(value) for name, value in {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5}.items()}
WEIGHTS |= {"row": np.float32([1, 2, 3]), "first": np.int64(0), "second": np.int64(1), "rest": np.int64([-1])}
CASES = {
    "LayerNormalization": (NORM, True),
    "a variance over another axis": (NORM.replace("[-1]>(q)", "[0]>(q)"), False),
    "another power": (NORM.replace("(d, two)", "(d, one)").replace("Sub(x, m)", "Sub(m, x)"), False),
    "a scale that broadcasts": (NORM.replace("(row, n)", "(two, n)"), False),
    "Gelu": (GELU, True),
    "Gelu halved first": (GELU.replace("(x, g)", "(half, x)").replace("(m, half)", "(m, g)"), True),
    "another divisor": (GELU.replace("root", "two"), False),
    "the gate of another value": (GELU.replace("(x, g)", "(a, g)"), False),
    "LogSoftmax": (LOG_SOFTMAX, True),
    "a sum that drops its axis": (LOG_SOFTMAX.replace("ReduceSum<", "ReduceSum<keepdims=0, "), False),
    "a maximum over another axis": (LOG_SOFTMAX.replace("Max<axes=[1]", "Max<axes=[0]"), False),
    "Reshape": (RESHAPE, True),
    "a dimension that moves": (RESHAPE.replace("(u, rest)", "(rest, u)"), False),
    "another dimension": (RESHAPE.replace("first", "second"), False),
}


@pytest.mark.parametrize(("nodes", "merges"), CASES.values(), ids=CASES)
def test_rewrite(nodes, merges):
    model = parse_model(f"g (float[N,M,3] x) => (y) {{ {nodes} }}", 11, **WEIGHTS)
    assert (len(recompose(optimize(load(model))).graph) == 1) == merges
    feed = {"x": np.random.default_rng(0).standard_normal((3, 3, 3), np.float32)}
    np.testing.assert_allclose(run_model(model, feed)[0], run_model(model, feed, "oracle")[0], atol=1e-5, strict=True)
