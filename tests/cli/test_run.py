import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from foxfire_server.demo import MODEL, load_digits
from tests.support.graphs import parse_model

A, B = np.float32([[5, 1]]), np.float32([[2, 4]])
Y = {"y": {"type": "float32", "shape": [1, 2], "data": [3, 0]}}


def data_set(folder, **tensors):
    Path(folder).mkdir(parents=True)
    for stem, array in tensors.items():
        onnx.save_tensor(numpy_helper.from_array(array), f"{folder}/{stem}.pb")


@pytest.fixture
def files(foxfire):
    np.savez("named.npz", b=B, a=A)
    np.savez("unnamed.npz", A, B)
    np.save("a.npy", A)
    np.save("b.npy", B)
    onnx.save_tensor(numpy_helper.from_array(A, "a"), "a.pb")
    onnx.save_tensor(numpy_helper.from_array(B, "b"), "b.pb")
    data_set("test_data_set_0", input_0=A, input_1=B)


@pytest.mark.parametrize(
    "inputs",
    [
        "named.npz",
        "unnamed.npz",
        "a.npy b.npy",
        "b=b.npy a=a.npy",
        "b=b.npy a.npy",
        "b.npy a=a.npy",
        "b.pb a.pb",
        "test_data_set_0",
    ],
)
def test_every_kind_of_input_file(foxfire, difference, files, inputs):
    assert foxfire("run", difference, *inputs.split(), "--json").json == [{"outputs": Y}]


JSON_INPUTS = {
    "nested lists": b'{"a": [[5, 1]], "b": [[2.0, 4e0]]}',
    "shape and data": b'{"a": {"shape": [1, 2], "data": [5, 1]}, "b": [[2, 4]]}',
    "sizes with a point": b'{"a": {"shape": [1.0, 2.0], "data": [5, 1]}, "b": [[2, 4]]}',
    "saved on Windows": b'\xef\xbb\xbf{\r\n"a": [[5, 1]],\r\n"b": [[2, 4]]\r\n}\r\n',
    "redirected in PowerShell": '{"a": [[5, 1]], "b": [[2, 4]]}'.encode("utf-16"),
    "an Open Inference request": b'{"inputs": [{"name": "b", "datatype": "FP32", "shape": [1, 2], "data": [2, 4]},'
    b'{"name": "a", "datatype": "FP32", "shape": [1, 2], "data": [5, 1]}]}',
}


@pytest.mark.parametrize("text", JSON_INPUTS.values(), ids=JSON_INPUTS)
def test_json_inputs(foxfire, difference, text):
    Path("in.json").write_bytes(text)
    assert foxfire("run", difference, "in.json", "--json").json == [{"outputs": Y}]


BAD_INPUTS = {
    "wrong name": ("in.json", b'{"a": [[5, 1]], "c": [[2, 4]]}', "'c'"),
    "missing": ("in.json", b'{"a": [[5, 1]]}', "'b'"),
    "wrong shape": ("in.json", b'{"a": [[5, 1, 0]], "b": [[2, 4]]}', "[N,2]"),
    "wrong type": ("in.json", b'{"a": [["5", "1"]], "b": [[2, 4]]}', "float32"),
    "null": ("in.json", b'{"a": [[5, null]], "b": [[2, 4]]}', "'a'"),
    "ragged": ("in.json", b'{"a": [[5, 1], [2]], "b": [[2, 4]]}', "'a'"),
    "repeated": ("in.json", b'{"a": [[5, 1]], "a": [[2, 4]]}', "'a' is given twice"),
    "short data": ("in.json", b'{"a": {"shape": [1, 2], "data": [5]}}', "has 2 elements, but its data has 1"),
    "trailing comma": ("in.json", b'{"a": [[5, 1],]}', "line 1 column 15"),
    "copied with its fence": ("in.json", b'```json\n{"a": [[5, 1]]}\n```', "found '```json'"),
    "only white space": ("in.json", b"\r\n", "it is empty"),
    "deep": ("in.json", b"[" * 100_000, "recursion"),
    "empty": ("in.npy", b"", "not a NumPy file"),
    "cut off": ("in.npz", b"PK\x03\x04\x14", "cut off"),
    "not a tensor": ("in.pb", b"", "not a TensorProto"),
    "other format": ("in.txt", b"5,1", "expected .npz, .npy, .pb, .json"),
}


@pytest.mark.parametrize(("name", "contents", "cause"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_bad_input_is_one_line_with_the_cause(foxfire, difference, name, contents, cause):
    Path(name).write_bytes(contents)
    (line,) = foxfire("run", difference, name, status=1).output.splitlines()
    assert cause in line


def test_pickled_arrays_are_not_loaded(foxfire, difference):
    np.save("a.npy", np.array([{}]), allow_pickle=True)
    assert "cannot read 'a.npy'" in foxfire("run", difference, "a.npy", status=1).stderr


def test_an_input_given_twice_is_refused(foxfire, difference, files):
    assert "'a' is given twice" in foxfire("run", difference, "named.npz", "a=a.npy", status=1).stderr


def test_intermediate_values(foxfire, difference, files, backend):
    (result,) = foxfire("run", difference, "named.npz", "-o", "gap", "-o", "y", "--device", backend, "--json").json
    assert {name: each["data"] for name, each in result["outputs"].items()} == {"gap": [3, -3], "y": [3, 0]}
    assert "'gaps'" in foxfire("run", difference, "named.npz", "-o", "gaps", status=1).stderr


def test_strings_sequences_and_maps(foxfire, model):
    path = model(
        """g (string[N] s, seq(float[2]) parts, map(int64, float) counts)
        => (string[N] t, seq(float[2]) q, float[1,2] v) {
        t = Identity(s) q = Identity(parts) v = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 9]>(counts) }"""
    )
    Path("in.json").write_text('{"s": ["ž", ""], "parts": [[1, 2], [3, 4]], "counts": {"9": 0.5}}', encoding="utf-8")
    outputs = foxfire("run", path, "in.json", "--json").json[0]["outputs"]
    assert outputs["t"]["data"] == ["ž", ""]
    assert [part["data"] for part in outputs["q"]] == [[1, 2], [3, 4]]
    assert outputs["v"]["data"] == [0, 0.5]
    assert "use --json" in foxfire("run", path, "in.json", "--save", "out.npz", status=1).stderr


def test_json_output_is_strict_and_can_be_read_back(foxfire, model):
    path = model("g (float[3] x) => (float[3] y) { y = Log(x) }")
    Path("in.json").write_text("[0, -1, 1]")
    printed = foxfire("run", path, "in.json", "--json").stdout
    y = json.loads(printed, parse_constant=pytest.fail)["outputs"]["y"]
    assert y["data"] == ["-Infinity", "NaN", 0]
    Path("in.json").write_text(json.dumps(y))
    negate = model("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    assert foxfire("run", negate, "in.json", "--json").json[0]["outputs"]["y"]["data"] == ["Infinity", "NaN", 0]


def test_made_up_inputs_are_announced(foxfire, difference):
    result = foxfire("run", difference, "--shape", "N=3")
    assert result.stderr == "Using made-up inputs: a float32[3,2], b float32[3,2]\n"
    assert "float32[3,2]" in result.stdout


def test_save_and_trace(foxfire):
    images, labels = load_digits("held_out")
    np.save("images.npy", images[:5])
    foxfire("run", MODEL, "images.npy", "--save", "out.npz", "--trace", "trace.json")
    assert np.load("out.npz")["logits"].argmax(1).tolist() == labels[:5].tolist()
    assert "/conv1/Conv" in str(json.loads(Path("trace.json").read_text())["traceEvents"])


def test_a_folder_is_replayed_and_compared(foxfire, difference):
    data_set("test_data_set_2", input_0=A, input_1=B, output_0=np.float32([[3, 0]]))
    assert foxfire("run", ".", "--json").json[0]["match"]
    data_set("test_data_set_10", input_0=A, input_1=B, output_0=np.float32([[4, 0]]))
    runs = foxfire("run", ".", "--json", status=1).json
    assert [(run["run"], run["errors"]["y"]) for run in runs] == [("test_data_set_2", 0), ("test_data_set_10", 0.25)]


def test_replay_goes_on_past_a_run_that_fails(foxfire, difference):
    data_set("test_data_set_0", input_0=A)
    data_set("test_data_set_1", input_0=A, input_1=B)
    failed, passed = foxfire("run", ".", "--json", status=1).json
    assert (failed["run"], "'b'" in failed["message"]) == ("test_data_set_0", True)
    assert passed["outputs"] == Y


def test_a_capture_of_a_newer_format_is_refused(foxfire, difference):
    Path("capture.json").write_text('{"version": 99}')
    assert "99" in foxfire("run", ".", status=1).stderr


def test_fast_precision_is_one_flag(foxfire):
    weights = np.random.default_rng(0).standard_normal((256, 64), np.float32)
    onnx.save(parse_model("g (float[N,256] x) => (y) { y = MatMul(x, w) }", w=weights), "wide.onnx")
    assert "precision=fast" not in foxfire("check", "wide.onnx").output
    assert "precision=fast rounds 1 of" in foxfire("check", "wide.onnx", "--precision", "fast").output
    (exact,) = foxfire("compare", "wide.onnx", "--json").json
    (fast,) = foxfire("compare", "wide.onnx", "--precision", "fast", "--json").json
    assert (exact["tolerance"], fast["tolerance"]) == (1e-4, 1e-2)
    assert exact["errors"]["y"] < 1e-5 < fast["errors"]["y"] < 1e-3
    elsewhere = foxfire("run", "wide.onnx", "--device", "interpreter", "--precision", "fast", status=1)
    assert "needs a cpu" in elsewhere.output
