"""foxfire.ort beside the real onnxruntime: the same calls give the same results and the same exceptions."""

import json
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest

from foxfire import ort

X = np.array([[1, -2], [3, 4]], np.float32)
FEED = {"a": X, "b": X * 10}


def model(graph, header=""):
    opsets = '["": 20, "ai.onnx.ml": 3, "acme": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}{header}> {graph}").SerializeToString()


PAIR = model("g (float[N,2] a, float[M,2] b) => (float[?,2] sum, float[N,2] neg) { sum = Add(a, b) neg = Neg(a) }")
DESCRIBED = model(
    "named (float[] x, float[1] k = {2}) => (float[] y) { y = Mul(x, k) }",
    ', producer_name: "maker", domain: "org", model_version: 7, doc_string: "about", metadata_props: ["key": "é"]',
)
LOOKUP = model("g (float[2] a, int64[1] i) => (float[1] y) { y = Gather(a, i) }")
ZIPPED = model(
    "g (float[N,2] a) => (seq(map(int64, float[])) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(a) }"
)
ENDLESS = model("""g (int64 n, float[1] x) => (float[1] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool go, float[1] v) => (bool on, float[1] w) {
        on = Identity(go) w = Sin(v)
    }>
}""")


def fields(thing, *names):
    return [getattr(thing, name) for name in names]


def changed(thing, **values):
    for name, value in values.items():
        setattr(thing, name, value)
    return thing


def signature(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[fields(each, "name", "type", "shape") for each in specs] for specs in lists]


def metadata(session):
    return fields(session.get_modelmeta(), *(name for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"))


def with_fixed_batch(rt):
    options = rt.SessionOptions()
    options.add_free_dimension_override_by_name("N", 3)
    return rt.InferenceSession(PAIR, options)


def tuned(rt):
    options = changed(rt.SessionOptions(), intra_op_num_threads=1, execution_mode=rt.ExecutionMode.ORT_PARALLEL)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = ["CUDAExecutionProvider", ("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = rt.InferenceSession(PAIR, sess_options=options, providers=providers)
    entry = session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning")
    return session.get_providers(), session.get_provider_options(), entry, session.run(["neg"], FEED)


def bound(rt, rows=2):
    session, a, target = rt.InferenceSession(PAIR), X.copy(), np.zeros((rows, 2), np.float32)
    binding, b = session.io_binding(), rt.OrtValue.ortvalue_from_numpy(X.copy())
    binding.bind_input("a", "cpu", 0, np.float32, a.shape, a.ctypes.data)
    binding.bind_ortvalue_input("b", b)
    binding.bind_output("neg")
    binding.bind_output("sum", "cpu", 0, onnx.TensorProto.FLOAT, target.shape, target.ctypes.data)
    a += 1
    b.update_inplace(X * 5)
    session.run_with_iobinding(binding)
    described = [(each.shape(), each.data_type(), each.device_name()) for each in binding.get_outputs()]
    return target, binding.copy_outputs_to_cpu(), described


def called_back(rt):
    session, answers = rt.InferenceSession(PAIR, changed(rt.SessionOptions(), intra_op_num_threads=2)), queue.Queue()
    session.run_async(["sum"], FEED, lambda outputs, *rest: answers.put((outputs[0].copy(), *rest)), "mine")
    return answers.get(timeout=60)


def defaults(options):
    names = [
        name
        for name in dir(getattr(onnxruntime, type(options).__name__))
        if name in dir(getattr(ort, type(options).__name__))
    ]
    values = {name: getattr(options, name) for name in names if name[0] != "_"}
    return {name: getattr(value, "name", value) for name, value in values.items() if not callable(value)}


ANSWERS = {
    "all outputs": lambda rt: rt.InferenceSession(PAIR).run(None, FEED),
    "outputs in order": lambda rt: rt.InferenceSession(PAIR).run(["neg", "sum"], FEED, rt.RunOptions()),
    "lists": lambda rt: rt.InferenceSession(PAIR).run([], {"a": [[1, 2]], "b": [[3.5, 4]]}),
    "maps": lambda rt: json.dumps(rt.InferenceSession(ZIPPED).run(None, {"a": X})),
    "signature": lambda rt: [signature(rt.InferenceSession(each)) for each in (PAIR, DESCRIBED, ZIPPED)],
    "metadata": lambda rt: [metadata(rt.InferenceSession(each)) for each in (PAIR, DESCRIBED)],
    "fixed dimension": lambda rt: signature(with_fixed_batch(rt))[0],
    "options and providers": tuned,
    "defaults": lambda rt: [defaults(rt.SessionOptions()), defaults(rt.RunOptions()), rt.get_device()],
    "enums": lambda rt: [
        {name: int(member) for name, member in each.__members__.items()}
        for each in (rt.GraphOptimizationLevel, rt.ExecutionMode, rt.ExecutionOrder)
    ],
    "binding": bound,
    "callback": called_back,
}
FAULTS = {
    "missing input": lambda rt: rt.InferenceSession(PAIR).run(None, {"a": X}),
    "unknown input": lambda rt: rt.InferenceSession(PAIR).run(None, FEED | {"c": X}),
    "unknown output": lambda rt: rt.InferenceSession(PAIR).run(["c"], FEED),
    "type": lambda rt: rt.InferenceSession(PAIR).run(None, FEED | {"b": X.astype(float)}),
    "rank": lambda rt: rt.InferenceSession(PAIR).run(None, FEED | {"b": X[0]}),
    "broadcast": lambda rt: rt.InferenceSession(PAIR).run(None, FEED | {"b": X[[0, 0, 0]]}),
    "index": lambda rt: rt.InferenceSession(LOOKUP).run(None, {"a": X[0], "i": np.array([5])}),
    "fixed dimension": lambda rt: with_fixed_batch(rt).run(None, FEED),
    "terminated": lambda rt: rt.InferenceSession(PAIR).run(None, FEED, changed(rt.RunOptions(), terminate=True)),
    "no file": lambda rt: rt.InferenceSession("absent.onnx"),
    "not a model": lambda rt: rt.InferenceSession(b"\x00\x01 something else"),
    "not a path": lambda rt: rt.InferenceSession(5),
    "unknown operator": lambda rt: rt.InferenceSession(model("g (float a) => (float y) { y = acme.Warp(a) }")),
    "misspelt option": lambda rt: changed(rt.SessionOptions(), intra_op_threads=1),
    "no such entry": lambda rt: rt.SessionOptions().get_session_config_entry("absent"),
    "buffer of another shape": lambda rt: bound(rt, rows=3),
}
UNHONOURED = {
    "denormals": lambda: ort.SessionOptions().add_session_config_entry("session.set_denormal_as_zero", "1"),
    "gelu": lambda: ort.SessionOptions().add_session_config_entry("optimization.enable_gelu_approximation", "1"),
    "initializer": lambda: ort.SessionOptions().add_initializer("k", ort.OrtValue.ortvalue_from_numpy(X)),
    "library": lambda: ort.SessionOptions().register_custom_ops_library("operators.so"),
    "saving": lambda: ort.InferenceSession(PAIR, changed(ort.SessionOptions(), optimized_model_filepath="o.onnx")),
    "seed": lambda: ort.set_seed(1),
    "gpu memory": lambda: ort.OrtValue.ortvalue_from_numpy(X, "cuda"),
}


@pytest.mark.parametrize("case", ANSWERS.values(), ids=ANSWERS)
def test_the_same_answer(case):
    np.testing.assert_equal(case(ort), case(onnxruntime))


@pytest.mark.parametrize("case", FAULTS.values(), ids=FAULTS)
def test_the_same_exception(case):
    with pytest.raises(Exception) as theirs:
        case(onnxruntime)
    with pytest.raises(getattr(ort, theirs.typename, theirs.type)):
        case(ort)


@pytest.mark.parametrize("case", UNHONOURED.values(), ids=UNHONOURED)
def test_what_cannot_be_honoured_is_an_error(case):
    with pytest.raises(ort.NotImplemented, match="cannot honour"):
        case()


def test_terminate_stops_a_run_in_progress():
    session, options = ort.InferenceSession(ENDLESS), ort.RunOptions()

    def stop():
        while not any(run.started_ns for run in options.runs.copy()):
            time.sleep(0.01)
        options.terminate = True

    threading.Thread(target=stop, daemon=True).start()
    with pytest.raises(ort.Fail, match="terminate flag"):
        session.run(None, {"n": np.array(2**62), "x": X[0, :1]}, options)
    options.terminate = False
    assert session.run(None, {"n": np.array(0), "x": X[0, :1]}, options) == [1]


def test_profiling_writes_a_trace(tmp_path):
    options = changed(ort.SessionOptions(), enable_profiling=True, profile_file_prefix=str(tmp_path / "run"))
    session = ort.InferenceSession(PAIR, options)
    session.run(None, FEED)
    assert "Neg" in Path(session.end_profiling()).read_text()


INSTALLED = """
import sys
import foxfire.ort

foxfire.ort.install()
foxfire.ort.install()
import onnxruntime
import onnxruntime.capi.onnxruntime_pybind11_state as state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

assert onnxruntime is foxfire.ort and InvalidArgument is state.InvalidArgument is foxfire.ort.InvalidArgument
model, feed = sys.stdin.buffer.read(), {"a": [5, 6], "i": [1]}
assert onnxruntime.InferenceSession(model).run(None, feed) == [6]
is_loaded = lambda: any(kind.__module__.startswith("onnxruntime.") for kind in Exception.__subclasses__())
assert not is_loaded()
assert foxfire.Session(model, "onnxruntime").run(None, feed) == [6]
assert is_loaded() and sys.modules["onnxruntime"] is foxfire.ort
"""


def test_install_takes_the_name_and_leaves_the_device_the_real_package():
    subprocess.run([sys.executable, "-c", INSTALLED], input=LOOKUP, check=True)
