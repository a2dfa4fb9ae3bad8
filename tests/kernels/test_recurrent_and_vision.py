"""What ONNX's own cases leave out of the recurrent, signal, sampling and detection operators."""

import itertools

import numpy as np
import pytest

from foxfire import Status
from tests.support.graphs import refused, run_node
from tests.support.oracle import assert_node_matches, assert_same, integers, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
RECURRENT_CASES = {
    "RNN": ("RNN", {}),
    "RNN, clipped": ("RNN", {"clip": 0.7}),
    "GRU": ("GRU", {}),
    "GRU, linear before reset": ("GRU", {"linear_before_reset": 1, "clip": 1.5}),
    "LSTM": ("LSTM", {}),
    "LSTM, coupled gates": ("LSTM", {"input_forget": 1, "clip": 2.0}),
    "LSTM, other activations": (
        "LSTM",
        {
            "activations": ["HardSigmoid", "Softsign", "LeakyRelu"],
            "activation_alpha": [0.3, 0.1],
            "activation_beta": [0.4],
        },
    ),
}


def recurrent_inputs(op_type, directions, lengths):
    rows = GATES[op_type] * 3
    inputs = [normal(5, 4, 2), normal(directions, rows, 2), normal(directions, rows, 3), normal(directions, 2 * rows)]
    inputs += [np.array(lengths, np.int32), normal(directions, 4, 3)]
    return inputs + [normal(directions, 4, 3, seed=1), normal(directions, 9)] * (op_type == "LSTM")


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("op_type", "attributes"), RECURRENT_CASES.values(), ids=RECURRENT_CASES)
def test_sequences_of_different_lengths(op_type, attributes, direction):
    directions = 1 + (direction == "bidirectional")
    attributes = {name: each * directions if isinstance(each, list) else each for name, each in attributes.items()}
    attributes |= {"direction": direction, "hidden_size": 3}
    inputs = recurrent_inputs(op_type, directions, [5, 2, 0, 4])
    assert_node_matches(op_type, inputs, attributes, outputs=2 + (op_type == "LSTM"), tolerance=1e-4)


@pytest.mark.parametrize("op_type", GATES)
def test_first_opset_of_recurrent_operators(op_type):
    inputs = recurrent_inputs(op_type, 1, [5] * 4)
    old = run_node(op_type, inputs, {"hidden_size": 3, "output_sequence": 1}, opset=1, outputs=2)
    assert_same(old, run_node(op_type, inputs, {"hidden_size": 3}, backend="oracle", outputs=2), 1e-4)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_far_outside(mode, padding, rank):
    if (mode, rank) == ("cubic", 3):  # The oracle lacks it. With one plane, it is the same as in two dimensions.
        x, grid, attributes = normal(1, 2, 4, 5), normal(1, 3, 3, 2), {"mode": mode, "padding_mode": padding}
        flat = np.concatenate([grid, np.zeros((1, 3, 3, 1), np.float32)], -1)[:, None]
        (got,) = run_node("GridSample", [x[:, :, None], flat], attributes)
        assert_same([got[:, :, 0]], run_node("GridSample", [x, grid], attributes))
        return
    for align_corners in (0, 1):
        inputs = [normal(2, 3, *(4, 5, 3)[:rank]), 2 * normal(2, *(6, 3, 2)[:rank], rank)]
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
        assert_node_matches("GridSample", inputs, attributes, tolerance=1e-4)


def regions(count):
    corners = np.abs(normal(count, 4)) * 8
    return np.concatenate([corners[:, :2] - 3, corners[:, :2] + corners[:, 2:]], 1)


@pytest.mark.parametrize(("opset", "mode", "ratio"), list(itertools.product([10, 16], ["avg", "max"], [0, 2])))
def test_roi_align(opset, mode, ratio):
    attributes = {"mode": mode, "sampling_ratio": ratio, "output_height": 3, "output_width": 2, "spatial_scale": 0.7}
    assert_node_matches("RoiAlign", [normal(2, 3, 9, 11), regions(30), integers(2, 30)], attributes, opset=opset)


def test_max_roi_pool():
    rois = np.concatenate([integers(2, 30, 1, dtype=np.float32), regions(30)], 1)
    assert_node_matches("MaxRoiPool", [normal(2, 3, 9, 11), rois], {"pooled_shape": [3, 2], "spatial_scale": 0.7})


def test_deform_conv_with_groups():
    inputs = [normal(2, 6, 7, 8), normal(4, 3, 3, 2), 2 * normal(2, 36, 4, 7), normal(4), normal(2, 18, 4, 7)]
    attributes = {"group": 2, "offset_group": 3, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    assert_node_matches("DeformConv", inputs, attributes)


@pytest.mark.parametrize(("centred", "most", "overlap"), [(0, 1000, 0.3), (1, 150, 0.6), (0, 5, 0.0), (0, 0, 0.5)])
def test_suppression_of_many_boxes(centred, most, overlap):
    boxes = np.stack([regions(1400)[:700], regions(1400)[700:]])
    limits = [np.array([most]), np.array([overlap], np.float32), np.array([-0.5], np.float32)]
    assert_node_matches("NonMaxSuppression", [np.abs(boxes), normal(2, 3, 700), *limits], {"center_point_box": centred})


@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)])
@pytest.mark.parametrize("length", [5, 12])
def test_dft_of_another_length(parts, inverse, onesided, length):
    attributes = {"inverse": inverse, "onesided": onesided, "axis": 2}
    bins = length // 2 + 1 if inverse and onesided else 7
    assert_node_matches("DFT", [normal(2, 3, bins, parts), np.array(length)], attributes, opset=17, tolerance=1e-4)


def test_mel_weight_matrix():
    inputs = [np.array(40), np.array(400), np.array(16000), np.array(20, np.float32), np.array(7600, np.float32)]
    assert_node_matches("MelWeightMatrix", inputs)


IMAGE, BOX = normal(1, 1, 4, 4), np.array([[0, 0, 2, 2]], np.float32)
REFUSALS = {
    "a sequence longer than the input": ("RNN", recurrent_inputs("RNN", 1, [6, 1, 1, 1]), {}, Status.INVALID_VALUE),
    "weights for one direction": (
        *("GRU", recurrent_inputs("GRU", 1, [5] * 4), {"direction": "bidirectional"}),
        Status.MISMATCHING_SHAPE,
    ),
    "a region in an absent image": ("RoiAlign", [IMAGE, BOX, np.array([1])], {}, Status.INVALID_VALUE),
    "a region of NaN": ("RoiAlign", [IMAGE, BOX * np.nan, np.array([0])], {}, Status.INVALID_VALUE),
    "a vast region": ("RoiAlign", [IMAGE, BOX * 1e9, np.array([0])], {}, Status.NO_SYSTEM_MEMORY),
    "a vast grid": ("AffineGrid", [normal(1, 2, 3), np.array([1, 1, 2**20, 2**20])], {}, Status.NO_SYSTEM_MEMORY),
    "a vast transform": ("DFT", [normal(1, 4, 1), np.array(2**40)], {}, Status.NO_SYSTEM_MEMORY),
    "a vast window": ("HannWindow", [np.array(2**40)], {}, Status.NO_SYSTEM_MEMORY),
    "a step of zero": ("STFT", [normal(1, 8, 1), np.array(0), normal(4)], {}, Status.INVALID_VALUE),
    "an unknown mode": ("GridSample", [IMAGE, normal(1, 2, 2, 2)], {"mode": "area"}, Status.UNSUPPORTED_ATTRIBUTE),
    "a label beyond the classes": (
        "SoftmaxCrossEntropyLoss",
        [normal(2, 3), np.array([0, 3])],
        {},
        Status.INVALID_VALUE,
    ),
    "a position beyond the cache": (
        *("RotaryEmbedding", [normal(1, 1, 1, 4), normal(3, 2), normal(3, 2), np.array([[3]])], {}),
        Status.INVALID_VALUE,
    ),
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "status"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(backend, op_type, inputs, attributes, status):
    with refused(status, "'node'"):
        run_node(op_type, inputs, attributes, backend=backend, opset=23)


def test_the_spectrum_of_a_steady_signal_has_a_phase():
    window = (0.5 - 0.5 * np.cos(np.arange(20, dtype=np.float32) * np.float32(np.pi / 10))).astype(np.float32)
    steady = np.linspace(0.01, 1, 500, dtype=np.float32).repeat(20).reshape(-1, 20, 1)
    (spectrum,) = run_node("STFT", [steady, np.array(5), window])
    assert spectrum.any(-1).all()
