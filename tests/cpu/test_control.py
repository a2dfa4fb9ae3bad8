"""If, Loop and Scan as steps that jump, against the interpreter."""

import signal
import threading

import numpy as np
import pytest

import foxfire
from foxfire import Status
from tests.support.cpu import Compiled, normal
from tests.support.graphs import parse_model, refused

CELL = """g (float[T, 5] x, float[B, 19] first, int64 n, bool go) => (float[B, 19] last, float[T, B, 19] all) {
    steps = Shape<end = 1>(x)
    scaled = Mul(x, x)
    last, all = Loop<body = b (int64 i, bool c, float[B, 19] h) => (bool again, float[B, 19] next, float[B, 19] row) {
        item = Gather(scaled, i)  a = MatMul(item, w)  b = MatMul(h, u)  sum = Add(a, b)
        next = Tanh(sum)  row = Softmax(sum)  again = Identity(c)
    }>(steps, , first)
}"""
UNTIL = """g (float[T, 5] x, float[B, 19] first, int64 n, bool go) => (float[B, 19] a, float[B, 19] b, int64 count) {
    other = Exp(first)  zero = Constant<value = int64 {0}>()  limit = Constant<value = int64 {4}>()
    a, b, count = Loop<body = f (int64 i, bool c, p, q, k) => (bool again, p2, q2, k2) {
        p2 = Identity(q)  q2 = Identity(p)  k2 = Identity(i)  again = Less(i, limit)
    }>(n, go, first, other, zero)
}"""
BRANCHES = """g (float[T, 5] x, float[B, 19] first, int64 n, bool go) => (y, z, t) {
    turned = Transpose(first)
    y, z = If<
        then_branch = p () => (y1, z1) { m = MatMul(x, w)  y1 = Relu(m)  z1 = MatMul(u, turned) },
        else_branch = q () => (y2, z2) { m = MatMul(x, w)  y2 = MatMul(m, u)  z2 = Neg(turned) }
    >(go)
    t = MatMul(first, u)
}"""
NESTED = """g (float[T, 5] x, float[B, 19] first, int64 n, bool go) => (float[B, 19] last) {
    two = Constant<value = int64 {2}>()
    last = Loop<body = outer (int64 i, bool c, h) => (bool again, next) {
        again = Identity(c)  is_early = Less(i, two)
        next = If<
            then_branch = p () => (r) { r = Sin(h) },
            else_branch = q () => (s) {
                s = Loop<body = inner (int64 j, bool d, k) => (bool more, turned) {
                    more = Identity(d)  m = MatMul(k, u)  turned = Tanh(m)
                }>(i, , h)
            }
        >(is_early)
    }>(n, , first)
}"""
SCAN = """g (float[T, 5] x, float[B, 19] first, int64 n, bool go) => (last, rows, float[5, T] items) {
    turned = Transpose(x)
    last, rows, items = Scan<
        num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [0, 1],
        scan_output_axes = [1, -1], scan_output_directions = [1, 0],
        body = b (h, p, q) => (next, float[19, B] row, float[5] item) {
            item = Sub(p, q)  m = MatMul(item, w)  next = Add(h, m)  row = Transpose(h)
        }
    >(first, x, turned)
}"""
MODELS = {"cell": CELL, "until": UNTIL, "branches": BRANCHES, "nested": NESTED, "scan": SCAN}


def model_of(rng, text):
    weights = {"w": normal(rng, 5, 19), "u": normal(rng, 19, 19) / 5}
    return parse_model(text, **weights)


def feeds(rng):
    for steps, batch, trips, go in (
        (1, 1, 0, True),
        (7, 3, 3, True),
        (2, 9, 9, True),
        (5, 2, 5, False),
        (0, 2, -1, False),
    ):
        yield {"x": normal(rng, steps, 5), "first": normal(rng, batch, 19), "n": np.array(trips), "go": np.array(go)}


@pytest.mark.parametrize("name", MODELS)
def test_bodies_run_natively(target, rng, name):
    model = Compiled(model_of(rng, MODELS[name]), target)
    for feed in feeds(rng):
        model.check(feed, 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_buffers_that_share_an_arena_and_outputs_asked_for_alone(rng, name):
    model = Compiled(model_of(rng, MODELS[name]))
    for feed in feeds(rng):
        model.check(feed, 1e-4)
        for output, together in zip(model.names, model.run(feed), strict=True):
            np.testing.assert_array_equal(model.run(feed, names=[output])[0], together)


GUARDED = """g (float[N] x, float[M] y, int64 n) => (z) {
    z = Loop<body = b (int64 i, bool c, h) => (bool again, next) {
        again = Identity(c)  joined = MatMul(h, y)  next = Add(h, joined)
    }>(n, , x)
}"""


def test_a_body_that_never_runs_refuses_nothing():
    model, feed = Compiled(parse_model(GUARDED)), {"x": np.float32([1, 2]), "y": np.float32([1, 2, 3])}
    assert model.run(feed | {"n": np.array(0)})[0].tolist() == [1, 2]
    with refused(Status.MISMATCHING_SHAPE, "MatMul"):
        model.run(feed | {"n": np.array(1)})


COUNTING = """g (int64 n, int64 first) => (int64 total) {
    total = Loop<body = b (int64 i, bool c, sum) => (bool again, next) {
        again = Identity(c)  next = Add(sum, i)
    }>(n, , first)
}"""


def test_a_long_loop_is_exact_and_can_be_stopped_after_brief_runs():
    with foxfire.Session(parse_model(COUNTING)) as session:

        def count(trips, **options):
            return session.run(None, {"n": np.array(trips), "first": np.array(0)}, **options)[0]

        assert all(node.support is foxfire.Support.NATIVE for node in session.report.nodes)
        assert count(3_000_000) == sum(range(3_000_000))
        assert [count(4), count(4)] == [6, 6]
        before, main = signal.signal(signal.SIGINT, signal.default_int_handler), threading.get_ident()
        try:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGINT]).start()
                count(1 << 62)
        finally:
            signal.signal(signal.SIGINT, before)
        with refused(Status.DEADLINE_EXCEEDED):
            count(1 << 62, timeout=0.05)
        assert count(5) == 10
