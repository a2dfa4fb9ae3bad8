import itertools
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from foxfire import Status
from foxfire.quantization import Profile, measure, profile, quantize
from foxfire.quantization.edits.codings import SCHEMAS, coding_for
from foxfire.quantization.sampling.histograms import Histogram, least_divergent_range
from foxfire_server.checking.comparison import relative_error
from foxfire_server.demo import MODEL, load_digits
from tests.support.graphs import make_model, parse_model, refused, run_model
from tests.support.oracle import integers, normal

DIGITS = {"image": load_digits("train")[0][:256]}
DENSE = parse_model(
    "g (float[N,6] x) => (float[N,2] y) { [first] h = Gemm(x, w, b) r = Relu(h) [second] y = MatMul(r, v) }",
    w=normal(6, 4) * np.float32([1, 10, 0.1, 1]),
    b=normal(4),
    v=normal(4, 2),
)
ROWS = {"x": normal(64, 6)}


@pytest.fixture(scope="module")
def digits_profile():
    return profile(MODEL, DIGITS)


def stored(model):
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}


def accuracy(model, backend):
    images, labels = load_digits("held_out")
    return np.mean(run_model(model, {"image": images}, backend)[0].argmax(1) == labels)


CODINGS = {
    "asymmetric": ("asymmetric", -1, 4.1, 0.02, -78),
    "the range is widened to zero": ("asymmetric", 2, 5.1, 0.02, -128),
    "a centred range": ("asymmetric", -2.55, 2.55, 0.02, 0),
    "nothing but zeros": ("symmetric", 0, 0, 0.1, 0),
    "symmetric, by the high end": ("symmetric", -1, 2.54, 0.02, 0),
    "symmetric, by the low end": ("symmetric", -2.56, 1, 0.02, 0),
    "unsigned": ("symmetric-unsigned", 0, 5.1, 0.02, -128),
    "unsigned, with negatives": ("symmetric-unsigned", -1, 2.54, 0.02, 0),
    "a power of two": ("symmetric-power2", -1, 2.54, 1 / 32, 0),
}


@pytest.mark.parametrize(("schema", "low", "high", "scale", "zero_point"), CODINGS.values(), ids=CODINGS)
def test_a_range_becomes_a_coding(schema, low, high, scale, zero_point):
    coding = coding_for(low, high, np.dtype(np.int8), schema)
    assert (coding.scale, coding.zero_point) == (pytest.approx(scale), zero_point)


def test_a_histogram_keeps_its_counts_as_its_range_grows():
    first = Histogram.of(np.float32([1, 2, 2, 0, 4]), 4)
    assert (first.low, first.high, first.counts.tolist()) == (0, 4, [0, 1, 2, 1])
    assert Histogram.of(np.float32([8]), 4, first).counts.tolist() == [1, 3, 0, 1]


@pytest.mark.parametrize("symmetric", [False, True])
def test_kl_cuts_off_an_outlier_but_not_an_even_spread(symmetric):
    low, high = least_divergent_range(Histogram.of(np.append(normal(100_000), [-40, 40]), 2048), symmetric)
    assert -20 < low < -3 and 3 < high < 20
    low, high = least_divergent_range(Histogram.of(np.linspace(-1, 1, 100_000), 2048), symmetric)
    assert low < -0.95 and high > 0.95


OPTIONS = [
    *({"schema": schema, "calibration": each} for schema, each in itertools.product(SCHEMAS, ("min-max", "kl"))),
    *({"granularity": each} for each in ("row", "tensor")),
    *({"bias": each} for each in ("int16", "int8", "float")),
    {"granularity": "tensor", "calibration": "kl", "calibrate_weights": True},
    {"precision": "int16"},
    {"precision": "int16", "bias": "int16"},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: " ".join(map(str, options.values())))
def test_the_demo_classifier_loses_under_one_point_in_every_runtime(digits_profile, options):
    model = quantize(MODEL, digits_profile, **options)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    weights = [array for array in stored(model).values() if array.ndim > 1]
    assert {array.dtype.name for array in weights} == {options.get("precision", "int8")}
    for backend in ("cpu", "interpreter", "oracle"):
        assert accuracy(model, backend) > accuracy(MODEL, "interpreter") - 0.01


@pytest.mark.parametrize(("granularity", "scales"), [("channel", (4,)), ("row", (4,)), ("tensor", ())])
def test_weights_are_within_half_a_step(granularity, scales):
    arrays = stored(quantize(DENSE, profile(DENSE, ROWS), granularity=granularity))
    codes, scale, zero_point = (arrays[f"w/{name}"] for name in ("quantized", "scale", "zero_point"))
    assert scale.shape == scales
    assert (np.abs((codes.astype(int) - zero_point) * scale - stored(DENSE)["w"]) <= 0.501 * scale).all()
    np.testing.assert_allclose(arrays["b/scale"], arrays["x/scale"] * scale)


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize(("channels", "overflows"), [(3, False), (8, True)])
def test_two_products_with_an_image_fit_16_bits(schema, channels, overflows):
    model = parse_model(f"g (float[N,{channels},5,5] x) => (y) {{ y = Conv(x, w) }}", w=abs(normal(4, channels, 3, 3)))
    images = {"x": normal(8, channels, 5, 5)}
    small = quantize(model, profile(model, images), schema=schema)
    assert (2 * 255 * np.abs(stored(small)["w/quantized"].astype(int)).max() > 32767) == overflows
    assert measure(model, small, images).outputs[0].cosine > 0.999


def test_a_large_bias_beside_tiny_weights_is_kept():
    model = parse_model("g (float[N,6] x) => (y) { y = Gemm(x, w, b) }", w=normal(6, 4) * 1e-9, b=normal(4) * 100)
    assert relative_error(run_model(quantize(model, profile(model, ROWS)), ROWS), run_model(model, ROWS)) < 1e-4


@pytest.mark.parametrize(("excluded", "floats"), [("first", {"w"}), ("MatMul", {"v"})])
def test_a_node_is_left_alone_by_name_or_operator(excluded, floats):
    assert stored(quantize(DENSE, profile(DENSE, ROWS), exclude=[excluded])).keys() & {"w", "v"} == floats


@pytest.mark.parametrize("granularity", ["channel", "row", "tensor"])
def test_a_table_is_gathered_as_codes(backend, granularity):
    model = parse_model("g (int64[N,3] i) => (y) { y = Gather(table, i) }", table=normal(100, 16))
    feed = {"i": integers(100, 5, 3)}
    small = quantize(model, profile(model, feed), granularity=granularity)
    assert stored(small)["table/quantized"].dtype == np.int8 and "table" not in stored(small)
    assert relative_error(run_model(small, feed, backend), run_model(model, feed)) < 1 / 100


@pytest.mark.parametrize("kind", ["ui8fused", "ui8fusedfp16", "ui4fused", "ui4fusedfp16"])
def test_the_table_of_a_lookup_is_fused(backend, kind):
    feed = {"ids": integers(50, 6), "lengths": np.int32([2, 0, 4])}
    lookup = onnx.helper.make_node("SparseLengthsSum", ["table", *feed], ["y"], domain="ai.foxfire")
    model = make_model([lookup], feed, ["y"], {"table": normal(50, 32)})
    small = quantize(model, profile(model, feed), tables=kind)
    bits, trailer = int(kind[2]), 4 if kind.endswith("fp16") else 8
    assert [array.shape for array in stored(small).values()] == [(50, 4 * bits + trailer)]
    assert relative_error(run_model(small, feed, backend), run_model(model, feed)) < 2 / 2**bits


def test_the_report_measures_layers_and_outputs():
    small = quantize(DENSE, profile(DENSE, ROWS))
    found = measure(DENSE, small, ROWS)
    (got,), (expected,), (output,) = run_model(small, ROWS), run_model(DENSE, ROWS), found.outputs
    assert output.relative_error == pytest.approx(np.linalg.norm(got - expected) / np.linalg.norm(expected), 1e-3)
    assert output.max_error == pytest.approx(np.abs(got - expected).max(), 1e-3)
    assert 0.999 < output.cosine < 1
    assert [each.op_type for each in found.layers] == ["Gemm", "Relu", "MatMul"]


def test_a_saved_profile_gives_the_same_model(tmp_path, digits_profile):
    digits_profile.save(tmp_path / "profile.json")
    again = Profile.load(tmp_path / "profile.json")
    assert quantize(MODEL, again, calibration="kl") == quantize(MODEL, digits_profile, calibration="kl")


# Users have files like this one, so it must load in every release.
VERSION_1 = {
    "format": "foxfire-quantization-profile",
    "version": 1,
    "model": "sha256:7693fc4ba721541e5c5618b0c3adf26b19267a4ccfe65ad0867e70a562ff4fb3",
    "values": {"x": {"min": -1.0, "max": 4.1, "histogram": [3, 1]}, "y": None},
}
PRODUCT = parse_model("g (float[N,1] x) => (y) { y = MatMul(x, w) }", w=np.float32([[2]]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_of_version_1(tmp_path, encoding):
    (tmp_path / "p").write_text(json.dumps(VERSION_1, indent=2), encoding, newline="\r\n")
    assert stored(quantize(PRODUCT, Profile.load(tmp_path / "p")))["x/zero_point"] == -78


BAD_PROFILES = {
    "version 2": ({"version": 2}, Status.UNSUPPORTED_VERSION),
    "its format": ({"format": "other"}, Status.INVALID_VALUE),
    "in that order": ({"values": {"x": {"min": 2, "max": 1, "histogram": [1]}}}, Status.INVALID_VALUE),
    "another model": ({"model": "sha256:0"}, Status.INVALID_VALUE),
    "no range for 'x'": ({"values": {}}, Status.INVALID_VALUE),
}


@pytest.mark.parametrize("cause", BAD_PROFILES)
def test_a_bad_profile_is_refused(tmp_path, cause):
    change, status = BAD_PROFILES[cause]
    (tmp_path / "p").write_text(json.dumps(VERSION_1 | change))
    with refused(status, cause):
        quantize(PRODUCT, Profile.load(tmp_path / "p"))


MISTAKES = {
    "NaN or infinite": (lambda: quantize(DENSE, profile(DENSE, {"x": ROWS["x"] * np.inf})), Status.INVALID_VALUE),
    "no samples": (lambda: profile(DENSE, []), Status.INVALID_VALUE),
    "'x'": (lambda: profile(DENSE, {"x": normal(3, 5)}), Status.MISMATCHING_SHAPE),
    "255 bins": (lambda: quantize(DENSE, profile(DENSE, ROWS, bins=10), calibration="kl"), Status.INVALID_PROPERTY),
    "schema must be": (lambda: quantize(DENSE, profile(DENSE, ROWS), schema="even"), Status.INVALID_PROPERTY),
    "'third'": (lambda: quantize(DENSE, profile(DENSE, ROWS), exclude=["third"]), Status.INVALID_NAME),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_refused(cause):
    mistake, status = MISTAKES[cause]
    with refused(status, cause):
        mistake()
