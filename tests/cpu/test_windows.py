"""Convolutions and pools against the interpreter."""

import numpy as np
import pytest

from foxfire import Status
from tests.support.cpu import Compiled, codes, normal, spoiled
from tests.support.graphs import node_model, parse_model, refused

# The weights' shape, and the attributes.
CONVOLUTIONS = {
    "few channels": ((17, 3, 5, 5), {"strides": [2, 2], "pads": [2, 1, 0, 3]}),
    "pointwise": ((70, 19, 1, 1), {"strides": [2, 1]}),
    "dilated": ((9, 17, 3, 2), {"dilations": [2, 3], "pads": [2, 2, 2, 2]}),
    "grouped": ((9, 17, 2, 3), {"group": 3, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    "depthwise": ((19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1], "strides": [1, 2]}),
    "depthwise and dilated": ((32, 1, 2, 5), {"group": 32, "pads": [1, 4, 0, 4], "dilations": [2, 2]}),
    "depthwise volume": ((5, 1, 2, 3, 2), {"group": 5, "pads": [1, 0, 1, 0, 1, 0]}),
    "depthwise and long": ((19, 1, 67), {"group": 19, "pads": [33, 33]}),
    "groups of two": ((22, 2, 3), {"group": 11, "pads": [1, 1]}),
    "groups of eight": ((24, 8, 3, 3), {"group": 3, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
    "depthwise with a multiplier": ((6, 1, 3), {"group": 3}),
    "long": ((5, 20, 41), {"pads": [20, 20]}),
    "volume": ((5, 16, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 0]}),
}
WINOGRAD = {
    "large tiles": ((70, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
    "small tiles": ((33, 512, 3, 3), {"pads": [0, 2, 1, 0]}),
    "few channels": ((17, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
    "odd groups": ((27, 19, 3, 3), {"group": 3, "pads": [1, 1, 1, 1]}),
    "five by five": ((9, 24, 5, 5), {"pads": [2, 2, 2, 2]}),
    "three taps": ((40, 48, 3), {"pads": [1, 1]}),
    "five taps": ((130, 32, 5), {}),
}


def compile_window(target, op_type, channels, rank, weights, attributes, dtype=np.float32, constant=True):
    """With fixed channels, and any batch and image size."""
    x = np.zeros((1, channels, *[9] * rank), dtype)
    model, feed = node_model(op_type, [x, *weights], attributes, constants=range(1, 9) if constant else ())
    for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        if axis != 1:
            dim.dim_param = f"d{axis}"
    return Compiled(model, target), feed


def images(rng, channels, rank):
    sizes = [(1, 5, 5, 5), (2, 7, 13, 6), (0, 6, 6, 6), (1, 41 if rank > 1 else 700, 23, 5)]
    return [normal(rng, batch, channels, *rest[:rank]) for batch, *rest in sizes]


@pytest.mark.parametrize(("shape", "attributes"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
@pytest.mark.parametrize("constant", [True, False], ids=["packed", "computed"])
def test_convolution(target, rng, shape, attributes, constant):
    channels, rank = shape[1] * attributes.get("group", 1), len(shape) - 2
    weights = [normal(rng, *shape), normal(rng, shape[0])]
    compiled, feed = compile_window(target, "Conv", channels, rank, weights, attributes, constant=constant)
    for x in images(rng, channels, rank):
        compiled.check(feed | {"in0": spoiled(rng, x)})


@pytest.mark.parametrize(("shape", "attributes"), WINOGRAD.values(), ids=WINOGRAD)
def test_winograd(target, rng, shape, attributes):
    channels, rank, weights = shape[1] * attributes.get("group", 1), len(shape) - 2, normal(rng, *shape)
    compiled, _ = compile_window(target, "Conv", channels, rank, [weights, normal(rng, shape[0])], attributes)
    assert compiled.assessment.weight_bytes > 1.15 * weights.nbytes
    for x in images(rng, channels, rank):
        compiled.check({"in0": x}, tolerance=3e-5)
    clean = images(rng, channels, rank)[1]
    feed = {"in0": np.stack([spoiled(rng, clean[0]), clean[1]])}
    (got,), (expected,) = compiled.run(feed), compiled.expected(feed)
    assert not np.isfinite(got[~np.isfinite(expected)]).any()
    np.testing.assert_array_equal(got[1], compiled.run({"in0": clean[1:]})[0][0])
    compiled.check(feed, tolerance=3e-5)


@pytest.mark.parametrize(("shape", "attributes"), WINOGRAD.values(), ids=WINOGRAD)
@pytest.mark.parametrize("value", [1, 1e30, np.inf, np.nan])
def test_winograd_lets_no_value_leave_its_windows(target, rng, shape, attributes, value):
    channels, rank = shape[1] * attributes.get("group", 1), len(shape) - 2
    compiled, _ = compile_window(
        target, "Conv", channels, rank, [normal(rng, *shape), np.zeros(shape[0], "f")], attributes
    )
    background = normal(rng, 4, channels, *[11] * rank) * np.float32(value != 1)
    x = background.copy()
    for image, place in enumerate((0, 4, 5, 10)):
        x[image, 3, *[place] * rank] = value
    (got,), (expected,), (without,) = (
        compiled.run({"in0": x}),
        *(compiled.expected({"in0": a}) for a in (x, background)),
    )
    is_outside = expected == without
    assert 0.5 < is_outside.mean() < 1
    np.testing.assert_allclose(got[is_outside], without[is_outside], rtol=0, atol=3e-5 * np.abs(without).max())
    np.testing.assert_allclose(got[~is_outside], expected[~is_outside], rtol=1e-5, atol=1e-5 if value == 1 else 1e25)


MADE_FILTERS = {
    "ones": lambda rng, shape: np.ones(shape),
    "integers": lambda rng, shape: rng.integers(-1000, 1000, shape),
    "large integers": lambda rng, shape: rng.integers(-70_000, 70_000, shape),
    "dyadic": lambda rng, shape: rng.integers(1, 200, shape) / 1024,
    "one tap": lambda rng, shape: np.eye(np.prod(shape[1:]))[: shape[0]].reshape(shape) * np.float32(0.3),
}


def test_equal_windows_compare_as_equal(target, rng):
    body = "c = Conv(x, w) r = Relu(c) p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r) y = Equal(r, p)"
    compiled = Compiled(
        parse_model(f"g (float[1,32,14,14] x) => (y) {{ {body} }}", w=normal(rng, 32, 32, 3, 3)), target
    )
    assert compiled.run({"x": np.ones((1, 32, 14, 14), np.float32)})[0].all()


@pytest.mark.parametrize("make", MADE_FILTERS.values(), ids=MADE_FILTERS)
@pytest.mark.parametrize("kernel", [(3, 3), (5,)])
def test_sums_over_counts_are_exact(target, rng, make, kernel):
    """The first filter is made, and the others are as if learnt."""
    weights, rank = normal(rng, 32, 32, *kernel), len(kernel)
    weights[:1] = make(rng, weights[:1].shape)
    counts = rng.integers(0, 5, (1, 32, *[12] * rank)).astype(np.float32)
    compiled, _ = compile_window(target, "Conv", 32, rank, [weights], {})
    windows = np.lib.stride_tricks.sliding_window_view(counts[0].astype(np.float64), weights.shape[1:])[0]
    expected = np.tensordot(windows, weights[0], rank + 1).astype(np.float32)
    np.testing.assert_array_equal(compiled.run({"in0": counts})[0][0, 0], expected)


@pytest.mark.parametrize(("shape", "attributes"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_integer_convolution_is_exact(target, rng, shape, attributes):
    channels, rank, (left, right) = (
        shape[1] * attributes.get("group", 1),
        len(shape) - 2,
        rng.choice(["int8", "uint8"], 2).tolist(),
    )
    w, zeros = codes(rng, right, *shape), (codes(rng, left), codes(rng, right, shape[0]))
    scales = np.float32(0.02), rng.random(shape[0], np.float32), np.float32(w[0].size)
    bias = codes(rng, np.int16, shape[0]).astype(np.int32)
    quantized = [scales[0], zeros[0], w, scales[1], zeros[1], scales[2], codes(rng, left), bias]
    for op_type, weights in (("ConvInteger", [w, *zeros]), ("QLinearConv", quantized)):
        compiled, _ = compile_window(target, op_type, channels, rank, weights, attributes, left)
        for x in images(rng, channels, rank):
            compiled.check({"in0": codes(rng, left, *x.shape)})


def test_convolutions_between_quantizers(target, rng):
    text = """g (float[N,5,H,W] x) => (float[N,18,H,W] y, float[N,18,H,W] v) {
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) w = DequantizeLinear<axis=0>(c, t)
        y = Conv<pads=[1,1,1,1]>(a, w, t) v = Conv<pads=[1,1,1,1]>(x, w) }"""
    weights = {"s": np.float32(0.03), "z": np.uint8(120), "c": codes(rng, np.int8, 18, 5, 3, 3), "t": normal(rng, 18)}
    compiled = Compiled(parse_model(text, **weights), target)
    for x in images(rng, 5, 2):
        compiled.check({"x": x})


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 4, 20])
def test_narrow_types_in_groups(target, rng, width):
    text = """g (float[N,20,H,W] x, float16[N,20,H,W] h)
        => (float[N,20,H,W] a, float[N,20,H,W] b, float16[N,20,H,W] c) {
        scaled = DequantizeLinear<axis=0>(codes, scales, zeros)  widened = Cast<to=1>(halves)
        a = Conv<%s>(x, scaled)  b = Conv<%s>(x, widened)  c = Conv<%s>(h, halves) }"""
    shape = (20, width, 3, 3)
    weights = {"codes": codes(rng, np.uint8, *shape), "zeros": codes(rng, np.uint8, 20), "scales": normal(rng, 20)}
    text = text.replace("%s", f"group={20 // width}, pads=[1,1,1,1]")
    model = parse_model(text, halves=normal(rng, *shape, dtype=np.float16), **weights)
    compiled = Compiled(model, target, emulated=() if target.converts_float16 else ("Cast", "Conv"))
    for x in images(rng, 20, 2)[:3]:
        compiled.check({"x": x, "h": x.astype(np.float16)}, tolerance=3e-5)


TRANSPOSED = {
    "upsampling": ((17, 19, 8), {"strides": [4], "pads": [2, 2]}),
    "grouped": ((6, 5, 3, 2), {"group": 2, "strides": [2, 3], "dilations": [2, 1], "output_padding": [1, 2]}),
    "side by side": ((5, 19, 2, 3), {"strides": [2, 3]}),
    "same": ((3, 1, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
}


@pytest.mark.parametrize(("shape", "attributes"), TRANSPOSED.values(), ids=TRANSPOSED)
def test_transposed_convolution(target, rng, shape, attributes):
    weights = [normal(rng, *shape), normal(rng, shape[1] * attributes.get("group", 1))]
    compiled, _ = compile_window(target, "ConvTranspose", shape[0], len(shape) - 2, weights, attributes)
    for x in images(rng, shape[0], len(shape) - 2):
        compiled.check({"in0": x})


POOLS = {
    "padded": {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
    "rounded up": {"kernel_shape": [2, 3], "strides": [3, 2], "ceil_mode": 1, "dilations": [2, 1]},
    "same": {"kernel_shape": [50], "strides": [3], "auto_pad": "SAME_UPPER"},
    "wide": {"kernel_shape": [9, 8], "strides": [2, 3], "dilations": [1, 2], "pads": [4, 7, 5, 6]},
}


@pytest.mark.parametrize(("op_type", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_a_window_far_larger_than_its_input_costs_only_the_input(target, rng, op_type, reduce):
    attributes = {"kernel_shape": [10**9] * 2, "strides": [10**9] * 2, "ceil_mode": 1}
    compiled, _ = compile_window(target, op_type, 19, 2, [], attributes)
    x = normal(rng, 2, 19, 7, 5)
    (got,) = compiled.run({"in0": x})
    np.testing.assert_allclose(got, reduce(x, (2, 3), keepdims=True), atol=1e-6, strict=True)


@pytest.mark.parametrize("attributes", POOLS.values(), ids=POOLS)
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_pools(target, rng, op_type, attributes):
    rank = len(attributes["kernel_shape"])
    extra = {"count_include_pad": int(rng.integers(2))} if op_type == "AveragePool" else {}
    compiled, _ = compile_window(target, op_type, 19, rank, [], attributes | extra)
    for x in images(rng, 19, rank):
        compiled.check({"in0": spoiled(rng, x)})


@pytest.mark.parametrize(
    ("op_type", "shape", "attributes"),
    [
        ("Conv", (17, 3, 5, 5), {}),
        ("Conv", (33, 32, 3, 3), {}),
        ("Conv", (19, 1, 3, 3), {"group": 19}),
        ("Conv", (6, 17, 1, 1), {"group": 2}),
        ("ConvTranspose", (5, 4, 2, 2), {}),
    ],
)
def test_channels_that_only_the_weights_fix(target, rng, op_type, shape, attributes):
    channels = shape[0] if op_type == "ConvTranspose" else shape[1] * attributes.get("group", 1)
    inputs = [normal(rng, 2, channels, 7, 9), normal(rng, *shape)]
    model, feed = node_model(op_type, inputs, attributes, constants=[1], dynamic=True)
    compiled = Compiled(model, target)
    compiled.check(feed)
    with refused(Status.MISMATCHING_SHAPE, "channels"):
        compiled.run({"in0": normal(rng, 2, channels - 1, 7, 9)})
