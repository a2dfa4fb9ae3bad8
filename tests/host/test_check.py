import numpy as np
import pytest
from onnx import helper

import foxfire
from foxfire import FoxfireError, Session, Status, Support
from foxfire.graph.weights import without_weights
from tests.support.host import layers, model_of


def lines(report):
    return {node.name: (node.support, node.device) for node in report.nodes}


def test_every_original_node_is_reported(backend):
    model = model_of(
        """g (float[N,2] x) => (float[N,2] y) {
            [folded] c = Neg(w)
            [one] a = Mul(x, c)
            [twin] b = Mul(x, c)
            [dead] d = test.Unknown(x)
            [sum] y = Add(a, b)
        }""",
        w=np.float32([1, 2]),
    )
    report = foxfire.check(model, backend)
    placed, gone = (Support.NATIVE, f"{backend}0"), (Support.NATIVE, None)
    assert report.status == Status.SUCCESS
    assert lines(report) == {"folded": gone, "one": placed, "twin": placed, "dead": gone, "sum": placed}
    assert [node.reason.split()[0] for node in report.nodes if node.reason] == ["folded", "dead:"]


def test_every_fault_is_reported_and_a_load_refuses_with_the_first(backend):
    model = model_of("""g (float[2,3] x) => (float[2,3] y, float[2,3] z) {
        [fine] a = Relu(x)
        [mystery] y = test.Mystery(a)
        [impossible] z = MatMul(a, a)
    }""")
    report = foxfire.check(model, backend)
    assert [node.status for node in report.nodes] == [
        Status.SUCCESS,
        Status.UNSUPPORTED_OPERATOR,
        Status.MISMATCHING_SHAPE,
    ]
    with pytest.raises(FoxfireError, match=r"node 'mystery' \(Mystery\): unknown operator.*2 nodes") as caught:
        Session(model, backend)
    assert (caught.value.status, caught.value.message) == (report.status, report.message)


@pytest.mark.parametrize(("model", "status"), [(b"", Status.INVALID_SIZE), (b"<html>", Status.INVALID_PROTOBUF)])
def test_a_file_that_is_no_model_gives_a_report(model, status):
    report = foxfire.check(model, "interpreter")
    assert (report.status, report.ok, report.nodes) == (status, False, ())


def test_a_check_without_weights_agrees_with_the_load(backend):
    model, devices = layers(6, 128), [f"{backend}:memory=300KiB"] * 3
    report = foxfire.check(without_weights(model.SerializeToString()), devices=devices)
    assert report == Session(model, devices=devices).report
    assert len(report.partitions) > 1
    assert report.memory_bytes >= 6 * 128 * 128 * 4


EMULATED = model_of("g (float[N] x) => (float[N] y) { [relu] h = Relu(x) [gate] y = test.Gate(h) }")
FALLBACKS = {
    "in place": (["cpu"], Status.FALLBACK, (Support.EMULATED, "cpu0")),
    "to another device": (["cpu:fallback=off", "interpreter"], Status.SUCCESS, (Support.NATIVE, "interpreter0")),
    "none": (["cpu:fallback=off"], Status.UNSUPPORTED_OPERATOR, (Support.UNSUPPORTED, None)),
    "by list": (["cpu:ops=Relu", "interpreter"], Status.SUCCESS, (Support.NATIVE, "interpreter0")),
    "by list, with none": (["cpu:ops=Relu"], Status.UNSUPPORTED_OPERATOR, (Support.UNSUPPORTED, None)),
}


@pytest.mark.parametrize(("devices", "status", "line"), FALLBACKS.values(), ids=FALLBACKS)
def test_fallback_to_the_interpreter_on_cpu(gate, devices, status, line):
    report = foxfire.check(EMULATED, devices=devices)
    assert (report.status, lines(report)) == (status, {"relu": (Support.NATIVE, "cpu0"), "gate": line})
    assert bool(report.nodes[1].reason) == (line[0] != Support.NATIVE)


def test_a_node_that_a_cut_leaves_without_its_shape_moves_off_a_cpu_that_may_not_emulate():
    model = model_of("""g (float[N,6] x, float[N,2,3] like) => (float[N,2,3] y) {
        [shape] s = Shape(like)
        [reshape] y = Reshape(x, s)
    }""")
    assert foxfire.check(model, devices=["cpu:fallback=off"]).status == Status.SUCCESS
    assert foxfire.check(model, devices=["cpu:ops=Reshape", "interpreter"]).status == Status.FALLBACK
    report = foxfire.check(model, devices=["cpu:ops=Reshape,fallback=off", "interpreter"])
    assert (report.status, lines(report)["reshape"]) == (Status.SUCCESS, (Support.NATIVE, "interpreter0"))


def test_a_device_takes_a_branch_only_with_all_that_is_in_it():
    model = model_of("""g (bool c, float[1] x) => (float[1] y) {
        y = If(c) <then_branch = a () => (float[1] p) { p = Neg(x) }, else_branch = b () => (float[1] q) { q = Abs(x) }>
    }""")
    assert "does not take Abs" in foxfire.check(model, devices=["interpreter:ops=If+Neg"]).message
    assert foxfire.check(model, devices=["interpreter:ops=If+Neg+Abs"]).ok


@pytest.mark.parametrize("ops", ["Both", "Neg+Abs"])
def test_a_function_is_reported_as_its_call(ops):
    model = model_of("g (float[1] x) => (float[1] y) { [call] y = test.Both(x) }")
    body = [helper.make_node("Abs", ["a"], ["b"]), helper.make_node("Neg", ["b"], ["c"])]
    model.functions.append(helper.make_function("test", "Both", ["a"], ["c"], body, model.opset_import[:1]))
    assert lines(foxfire.check(model, devices=[f"interpreter:ops={ops}"])) == {"call": (Support.NATIVE, "interpreter0")}
