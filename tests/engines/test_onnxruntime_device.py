import sys

import numpy as np
import pytest
from onnx import helper

import foxfire
from foxfire import FoxfireError, Session, Status, Support
from tests.support.host import endless_loop, layers, model_of, rows


def test_it_takes_the_partitions_given_to_it(backend):
    model, feed = layers(3, 48), {"x": rows(5, 48)}
    devices = ["onnxruntime:ops=MatMul,provider=CPUExecutionProvider", backend]
    session = Session(model, devices=devices)
    assert {(node.op_type, node.device) for node in session.report.nodes} == {
        ("MatMul", "onnxruntime0"),
        ("Relu", f"{backend}0"),
    }
    assert foxfire.check(model, devices=devices) == session.report
    np.testing.assert_allclose(session.run(None, feed), Session(model, "interpreter").run(None, feed), atol=1e-5)


def test_what_it_lacks_goes_to_the_next_device():
    model = model_of("g (uint16[N] x) => (double[N] y) { [cast] h = Cast<to=11>(x) [acosh] y = Acosh(h) }")
    report = foxfire.check(model, "onnxruntime")
    assert [node.support for node in report.nodes] == [Support.NATIVE, Support.UNSUPPORTED]
    session = Session(model, devices=["onnxruntime", "interpreter"])
    assert [node.device for node in session.report.nodes] == ["onnxruntime0", "interpreter0"]
    np.testing.assert_allclose(session.run(None, {"x": [1, 2]})[0], np.arccosh([1, 2]))


def test_it_runs_operators_that_only_it_has():
    model = model_of("g (float[2,2] x) => (float[2,2] y) { h = com.microsoft.Inverse(x) y = com.microsoft.Inverse(h) }")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    x = np.float32([[2, 1], [0, 4]])
    np.testing.assert_allclose(Session(model, "onnxruntime").run(None, {"x": x})[0], x, atol=1e-6)


def test_branches_sequences_strings_and_defaults_pass_through_it():
    model = model_of(
        """g (bool c, float[2] x, float[2] d, string[1] s) => (seq(float[2]) pair, string[1] t) {
            y = If(c) <then_branch = a () => (float[2] p) { p = Add(x, d) },
                       else_branch = b () => (float[2] q) { q = Mul(x, d) }>
            pair = SequenceConstruct(x, y)
            t = Identity(s)
        }""",
        d=np.float32([10, 20]),
    )
    session = Session(model, "onnxruntime")
    pair, text = session.run(None, {"c": True, "x": [1, 2], "s": ["ž"]})
    assert (np.array(pair).tolist(), text.tolist()) == ([[1, 2], [11, 22]], ["ž"])
    assert session.run(["pair"], {"c": False, "x": [1, 2], "d": [3, 3], "s": [""]})[0][1].tolist() == [3, 6]


def test_its_results_share_no_memory_with_inputs_weights_or_later_runs():
    model = model_of("g (float[2] x) => (float[2] x, float[2] w, float[2] y) { y = Neg(x) }", w=np.float32([1, 2]))
    session, x = Session(model, "onnxruntime"), np.float32([3, 4])
    for result in session.run(None, {"x": x}):
        result[:] = 0
    np.testing.assert_array_equal(session.run(None, {"x": x}), [[3, 4], [1, 2], [-3, -4]])


def test_a_timeout_stops_it():
    with pytest.raises(FoxfireError, match="timeout") as caught:
        Session(endless_loop(), "onnxruntime").run(None, {"x": [1]}, timeout=0.1)
    assert caught.value.status == Status.DEADLINE_EXCEEDED


def test_a_missing_provider_or_package_is_named(monkeypatch):
    with pytest.raises(FoxfireError, match=r"no provider 'Abacus' here; it has .*CPUExecutionProvider"):
        Session(layers(1, 4), devices=["onnxruntime:provider=Abacus"])
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(FoxfireError, match="pip install onnxruntime") as caught:
        Session(layers(1, 4), devices=["onnxruntime"])
    assert caught.value.status == Status.BACKEND_UNAVAILABLE


@pytest.mark.parametrize(
    "body",
    [
        "n = MatMulInteger(x, w) y = Cast<to=1>(n)",
        "a = DequantizeLinear(x, one) b = DequantizeLinear(w, one, zero) y = MatMul(a, b)",
    ],
)
def test_large_codes_do_not_saturate(body):
    weights = {"w": np.full((64, 16), 127, np.int8), "one": np.float32(1), "zero": np.int8(0)}
    model = model_of(f"g (uint8[N,64] x) => (float[N,16] y) {{ {body} }}", **weights)
    (y,) = Session(model, "onnxruntime").run(None, {"x": np.full((4, 64), 255, np.uint8)})
    assert (y == 64 * 255 * 127).all()
