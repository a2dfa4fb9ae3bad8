import gc
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import foxfire
from foxfire import FoxfireError, Session, Status
from foxfire.graph.loader import load
from foxfire.host.manager import shared_host
from tests.support.host import PATIENCE, endless_loop, layers, model_of, rows

PAIR = model_of(
    "g (float[N,2] a, float[N,2] b) => (float[N,2] sum, float[N,2] less) { sum = Add(a, b) less = Sub(a, b) }"
)
A, B = np.float32([[5, 7]]), np.float32([[1, 2]])


def test_outputs_come_in_the_order_asked_for(backend):
    session = Session(PAIR, backend)
    feed = {"b": B, "a": A}
    np.testing.assert_array_equal(session.run(None, feed), [[[6, 9]], [[4, 5]]])
    np.testing.assert_array_equal(session.run(["less", "sum", "less"], feed), [[[4, 5]], [[6, 9]], [[4, 5]]])
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("a", "tensor(float)", ["N", 2]),
        ("b", "tensor(float)", ["N", 2]),
    ]
    assert [each.name for each in session.get_outputs()] == ["sum", "less"]


BAD_REQUESTS = {
    "unknown input": (None, {"a": A, "c": B}, Status.INVALID_NAME, "no input 'c'; its inputs are 'a', 'b'"),
    "missing input": (None, {"a": A}, Status.UNIDENTIFIED_NAME, "input 'b' is missing"),
    "unknown output": (["nope\n"], {"a": A, "b": B}, Status.INVALID_NAME, r"no output 'nope\n'"),
    "a name for a list": ("sum", {"a": A, "b": B}, Status.INVALID_NAME, "such as ['sum']"),
    "a list for a dict": (None, [A, B], Status.INVALID_VALUE, "must be a dict"),
    "double": (None, {"a": A, "b": np.ones((1, 2))}, Status.MISMATCHING_DATATYPE, "float32[N,2], got float64[1,2]"),
    "same width": (None, {"a": A, "b": B.view(np.int32)}, Status.MISMATCHING_DATATYPE, "got int32[1,2]"),
    "none": (None, {"a": A, "b": None}, Status.MISMATCHING_DATATYPE, "got NoneType"),
    "text": (None, {"a": A, "b": [[1, "N/A"]]}, Status.MISMATCHING_DATATYPE, "'N/A' is not a number"),
    "digits": (None, {"a": A, "b": [["1", "2"]]}, Status.MISMATCHING_DATATYPE, "input 'b'"),
    "a gap": (None, {"a": A, "b": [[1, None]]}, Status.MISMATCHING_DATATYPE, "None is not a number"),
    "rank": (None, {"a": A, "b": B[0]}, Status.MISMATCHING_SHAPE, "input 'b': expected float32[N,2], got float32[2]"),
    "transposed": (None, {"a": A.T, "b": B}, Status.MISMATCHING_SHAPE, "got float32[2,1]"),
    "ragged": (None, {"a": A, "b": [[1, 2], [3]]}, Status.MISMATCHING_SHAPE, "rows differ in length"),
    "one name, two sizes": (
        None,
        {"a": rows(2, 2), "b": rows(3, 2)},
        Status.MISMATCHING_SHAPE,
        "dimension 'N' is 2 in input 'a' but 3 in 'b'",
    ),
    "a vast view": (None, {"a": A, "b": np.broadcast_to(B, (1 << 40, 2))}, Status.NO_SYSTEM_MEMORY, "max_tensor_bytes"),
}


@pytest.mark.parametrize(("outputs", "feed", "status", "words"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
def test_a_bad_request_gets_one_line_and_the_session_carries_on(backend, outputs, feed, status, words):
    session = Session(PAIR, backend)
    with pytest.raises(FoxfireError) as caught:
        session.run(outputs, feed)
    assert caught.value.status == status
    assert words in str(caught.value)
    assert "\n" not in str(caught.value)
    np.testing.assert_array_equal(session.run(["sum"], {"a": A, "b": B})[0], [[6, 9]])


SAME_VALUES = {
    "python numbers": [[1, 2.0]],
    "big-endian": B.astype(">f4"),
    "strided": np.float32([[1, 9, 2, 9]])[:, ::2],
    "unaligned": np.frombuffer(b"\0" + B.tobytes(), np.float32, offset=1).reshape(1, 2),
    "a subclass": np.ma.array(B),
}


@pytest.mark.parametrize("b", SAME_VALUES.values(), ids=SAME_VALUES)
def test_any_form_of_the_right_values_is_accepted(backend, b):
    (got,) = Session(PAIR, backend).run(["sum"], {"a": A, "b": b})
    np.testing.assert_array_equal(got, np.float32([[6, 9]]), strict=True)


@pytest.mark.parametrize("values", [[1.5], [300], [-1], [2**70], [float("nan")]])
def test_python_numbers_that_do_not_fit_are_refused(values):
    session = Session(model_of("g (uint8[N] x) => (uint8[N] y) { y = Identity(x) }"), "interpreter")
    with pytest.raises(FoxfireError) as caught:
        session.run(None, {"x": values})
    assert caught.value.status == Status.MISMATCHING_DATATYPE


@pytest.mark.parametrize("x", [["ž", ""], np.array(["ž", ""]), np.array(["ž".encode(), b""], object)])
def test_strings_are_bound_as_text(x):
    session = Session(model_of("g (string[N] x) => (string[N] y) { y = Identity(x) }"), "interpreter")
    assert session.run(None, {"x": x})[0].tolist() == ["ž", ""]


def test_an_input_with_a_default_may_be_left_out(backend):
    model = model_of("g (float[1,2] a, float[1,2] b) => (float[1,2] y) { y = Add(a, b) }", b=B)
    session = Session(model, backend)
    assert [each.name for each in session.get_inputs()] == ["a"]
    assert [each.name for each in session.get_overridable_initializers()] == ["b"]
    np.testing.assert_array_equal(session.run(None, {"a": A})[0], [[6, 9]])
    np.testing.assert_array_equal(session.run(None, {"a": A, "b": A})[0], [[10, 14]])


def test_concurrent_copies_of_a_request_give_identical_bytes(backend):
    devices = [f"{backend}:threads=1,runs=2", f"{backend}:threads=2"]
    with Session(layers(3, 96), devices=devices, plan="replicated") as session, ThreadPoolExecutor(16) as pool:
        results = pool.map(lambda _: session.run(None, {"x": rows(5, 96)})[0].tobytes(), range(200))
        assert len(set(results)) == 1


def test_a_closed_session_refuses_and_a_dropped_one_gives_its_memory_back(backend):
    (device,) = shared_host(backend).devices
    gc.collect()
    before = device.used_bytes
    closed, dropped = Session(layers(1, 64), backend), Session(layers(1, 64), backend)
    assert device.used_bytes >= before + 2 * 64 * 64 * 4
    closed.close()
    closed.close()
    del dropped
    assert device.used_bytes == before
    with pytest.raises(FoxfireError, match="has been released") as caught:
        closed.run(None, {"x": rows(1, 64)})
    assert caught.value.status == Status.INVALID_GRAPH


def test_a_network_keeps_nothing_of_its_graph(backend, new_host):
    function = load(layers(2, 64))
    remains = weakref.ref(function)
    network = new_host(backend).add(function, name="m")
    del function
    gc.collect()
    assert remains() is None
    assert network.run({"x": rows(1, 64)})["y"].shape == (1, 64)


def test_a_timeout_ends_an_endless_loop(backend):
    session = Session(endless_loop(), backend)
    with pytest.raises(FoxfireError, match=r"timeout of 0\.05 s") as caught:
        session.run(None, {"x": [1]}, timeout=0.05)
    assert caught.value.status == Status.DEADLINE_EXCEEDED


def test_an_operator_may_run_another_session_on_its_own_device(operator):
    inner = Session(PAIR, "interpreter")
    operator("Twice", lambda x: inner.run(["sum"], {"a": x, "b": x}, timeout=PATIENCE)[0])
    outer = Session(model_of("g (float[N,2] x) => (float[N,2] y) { y = test.Twice(x) }"), "interpreter")
    np.testing.assert_array_equal(outer.run(None, {"x": A})[0], [[10, 14]])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_though_the_parent_was_busy(backend, gate, new_host):
    host = new_host(backend)
    network = host.add(load(layers(2, 64)), name="m")
    expected = network.submit({"x": rows(64, 64)}).result()["y"]
    busy = gate.occupy(gate.add_to(host))

    def child():
        assert busy.error.status == Status.CANCELLED
        np.testing.assert_array_equal(network.submit({"x": rows(64, 64)}).result()["y"], expected)
        with pytest.raises(FoxfireError, match="timeout"):
            host.add(load(endless_loop()), name="endless").run({"x": [1]}, timeout=0.01)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(PATIENCE)
    process.kill()
    assert process.exitcode == 0
    assert not busy.done


def test_importing_foxfire_imports_no_onnx():
    code = "import sys, foxfire; foxfire.Status, foxfire.Report, foxfire.Trace; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(hasattr(foxfire, name) for name in foxfire.__all__)
