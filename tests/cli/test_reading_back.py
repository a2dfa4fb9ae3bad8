"""Whatever `foxfire run` writes, it reads as an input."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16, float8_e5m2, int4
from onnx import helper, numpy_helper

NOT_FINITE = [[np.nan, np.inf], [-np.inf, 0.1]]
TENSORS = {
    "not finite": np.float32(NOT_FINITE),
    "a scalar": np.array(np.nan),
    "float16": np.float16(NOT_FINITE),
    "bfloat16": np.array(NOT_FINITE, bfloat16),
    "float8": np.array(NOT_FINITE, float8_e5m2),
    "int4": np.array([-8, 7], int4),
    "large integers": np.uint64([2**63 + 1, 1]),
    "truth values": np.array([True, False]),
    "complex": np.complex64([[1 + 2j, complex(np.inf, np.nan)]]),
    "strings that spell numbers": np.array(["NaN", "Infinity"], object),
    "empty": np.zeros((0, 3), np.float32),
}
QUICKLY = ["--device", "interpreter"]


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_a_tensor(foxfire, tensor):
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)
    onnx.save(helper.make_model(helper.make_graph([], "same", [x], [x])), "same.onnx")
    onnx.save_tensor(numpy_helper.from_array(tensor), "x.pb")
    printed = foxfire("run", "same.onnx", "x.pb", "--save", "x.npz", "--json", *QUICKLY).stdout
    Path("x.json").write_text(printed)
    for file in ("x.json", "x.npz"):
        assert foxfire("run", "same.onnx", file, "--json", *QUICKLY).stdout == printed


@pytest.mark.parametrize(
    "text",
    [
        '["NaN", "-Infinity", 1]',
        '{"x": ["NaN", "-Infinity", 1]}',
        "[NaN, -Infinity, 1]",
        '{"outputs": {"y": {"type": "float32", "shape": [3], "data": ["NaN", "-Infinity", 1]}}}',
    ],
)
def test_numbers_that_are_not_finite_in_every_form(foxfire, model, text):
    Path("in.json").write_text(text)
    (result,) = foxfire("run", model("g (float[3] x) => (float[3] y) { y = Neg(x) }"), "in.json", "--json").json
    assert result["outputs"]["y"]["data"] == ["NaN", "Infinity", -1]


def test_sequences_and_maps(foxfire, model):
    path = model("g (seq(float[1]) parts, map(int64, float) odds) => (seq(float[1]) parts, map(int64, float) odds) {}")
    Path("in.json").write_text('{"parts": [["NaN"]], "odds": {"7": "Infinity"}}')
    printed = foxfire("run", path, "in.json", "--json", *QUICKLY).stdout
    assert json.loads(printed)["outputs"]["odds"] == {"7": "Infinity"}
    Path("out.json").write_text(printed)
    assert foxfire("run", path, "out.json", "--json", *QUICKLY).stdout == printed


def test_float32_is_not_rounded_to_fit_a_narrower_input(foxfire, model):
    np.save("x.npy", np.float32([0.1]))
    path = model("g (bfloat16[1] x) => (bfloat16[1] y) { y = Identity(x) }")
    assert "got float32[1]" in foxfire("run", path, "x.npy", *QUICKLY, status=1).stderr
