import numpy as np
import pytest
from onnx import helper

import foxfire
from foxfire import Status, onnx_backend
from tests.support.graphs import parse_model, refused, run_node

X = np.array([1, -2], np.float32)


def run(op_type, attributes=None, **options):
    return run_node(op_type, [X], attributes, domain="com.example", **options)


def test_a_users_operator_runs_between_others(backend):
    scratch = np.zeros(2, np.float32)

    @foxfire.register_operator("Shift", domain="test")
    def shift(x, *, by=1.0):
        return np.add(x, by, out=scratch), x.sum()

    text = (
        "g (float[2] x) => (y, s, b) { a = Neg(x) b, s = test.Shift<by = 10.0>(a) c, t = test.Shift(a) y = Add(b, c) }"
    )
    y, total, shifted = foxfire.Session(parse_model(text), backend).run(None, {"x": X})
    assert (y.tolist(), total.tolist(), shifted.tolist()) == ([9, 15], 1, [9, 12])


def test_the_newest_version_within_the_opset_is_taken():
    foxfire.register_operator("Versioned", domain="com.example", since=2)(lambda x: x * 2)
    foxfire.register_operator("Versioned", domain="com.example", since=4)(lambda x: x * 4)
    assert [run("Versioned", opset=opset)[0][0] for opset in (2, 3, 5)] == [2, 2, 4]
    with refused(Status.UNSUPPORTED_OPERATOR, "Versioned"):
        run("Versioned", opset=1)


def fail(x):
    raise RuntimeError("no\nluck")


FAULTS = {
    "RuntimeError: no luck": (fail, {}, Status.INVALID_VALUE),
    "read-only": (lambda x: x.fill(0), {}, Status.INVALID_VALUE),
    "got NoneType": (lambda x: None, {}, Status.MISMATCHING_DATATYPE),
    "'size' is not supported": (lambda x: x, {"size": 1}, Status.UNSUPPORTED_ATTRIBUTE),
    "do not fit": (lambda x, y: x, {}, Status.INVALID_MODEL),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_in_a_users_operator_names_the_node(cause):
    function, attributes, status = FAULTS[cause]
    foxfire.register_operator("Faulty", domain="com.example")(function)
    with refused(status, "node 'node' (Faulty)", cause):
        run("Faulty", attributes)


@pytest.mark.parametrize(("op_type", "domain"), [("Relu", ""), ("New", "ai.onnx.ml"), ("Engine", "ai.foxfire")])
def test_built_in_operators_cannot_be_replaced(op_type, domain):
    with refused(Status.INVALID_NAME, repr(domain)):
        foxfire.register_operator(op_type, domain=domain)


def test_the_onnx_backend_interface(backend):
    model = parse_model("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    prepared = onnx_backend.prepare(model, "CPU", backend=backend)
    assert prepared.run([X, 2 * X])[0].tolist() == prepared.run({"b": 2 * X, "a": X})["y"].tolist() == [-1, 2]
    assert onnx_backend.run_node(helper.make_node("Relu", ["x"], ["y"]), [X], backend=backend)[0].tolist() == [1, 0]
    assert onnx_backend.is_compatible(model, backend=backend)
    assert not onnx_backend.is_compatible(model, "CUDA")
    with refused(Status.BACKEND_UNAVAILABLE, "'CUDA'"):
        onnx_backend.prepare(model, "CUDA")
    with refused(Status.INVALID_SIZE, "3 values"):
        prepared.run([X, X, X])
