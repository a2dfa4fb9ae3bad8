"""Convolutions against the interpreter."""

import numpy as np
import pytest

from foxfire.compiler.run.machine import UnplannedError
from tests.cpu.test_windows import CONVOLUTIONS, TRANSPOSED
from tests.cuda.support import Compiled, assert_compiles
from tests.support.cpu import normal, spoiled
from tests.support.graphs import node_model, parse_model

CASES = CONVOLUTIONS | {
    "plain pointwise groups": ((38, 19, 1, 1), {"group": 2}),
    "patches": ((21, 3, 4, 4), {"strides": [4, 4]}),
    "one channel": ((1, 1, 3, 3), {"pads": [1, 1, 1, 1]}),
}
QUICK = ("few channels", "dilated", "depthwise", "plain pointwise groups")


def window_model(rng, op_type, shape, attributes, dtype=np.float32, constant=True):
    """With fixed channels, and any batch and image size. It also gives a function from those to a feed."""
    sides = shape[1] * attributes.get("group", 1), shape[0]
    channels, filters = sides if op_type == "Conv" else sides[::-1]
    inputs = [np.zeros((1, channels, *[9] * (len(shape) - 2))), normal(rng, *shape), normal(rng, filters)]
    model, feed = node_model(op_type, [x.astype(dtype) for x in inputs], attributes, constants=(1, 2) * constant)
    for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
        if axis != 1:
            dim.dim_param = f"d{axis}"

    def feed_of(batch, *sizes):
        return feed | {"in0": spoiled(rng, normal(rng, batch, channels, *sizes[: len(shape) - 2], dtype=dtype))}

    return model, feed_of


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_convolution(rng, name):
    model, feed_of = window_model(rng, "Conv", *CASES[name])
    compiled = Compiled(model)
    for sizes in [(0, 6, 6, 6), (2, 7, 5, 3)]:
        compiled.check(feed_of(*sizes))


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_computed_float16_weights(rng, name):
    model, feed_of = window_model(rng, "Conv", *CASES[name], np.float16, constant=False)
    Compiled(model).check(feed_of(1, 7, 6))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(67, 37, 3, 3), (67, 3, 3, 3)], ids=["by tap", "across taps"])
def test_every_tile(rng, shape):
    model, feed_of = window_model(rng, "Conv", shape, {"pads": [1, 0, 1, 2]})
    Compiled(model).check_every_tile(feed_of(1, 5, 7))


def block(rng, channels, image="B,3,H,W"):
    """Of a mobile network: a stem, a depthwise layer and a residual one, and a transposed layer after it."""
    text = f"""g (float[{image}] x) => (float[?,?,?,?] y) {{
        stem = Conv<pads=[1,1,1,1], strides=[2,2]>(x, few, bias) a = Relu(stem)
        apart = Conv<pads=[1,1,1,1], group={channels}>(a, each, bias) b = Sigmoid(apart)
        dense = Conv<pads=[1,1,1,1]>(b, full) added = Add(dense, a) c = Relu(added)
        y = ConvTranspose<strides=[2,2]>(c, up) }}"""
    shapes = {"few": (3, 3, 3), "bias": (), "each": (1, 3, 3), "full": (channels, 3, 3), "up": (2, 3, 3)}
    return parse_model(text, **{name: normal(rng, channels, *shape) for name, shape in shapes.items()})


def test_epilogues_are_fused_and_channels_stay_last(rng):
    compiled = Compiled(block(rng, 17))
    kernels = [step.call.kernel.name for step in compiled.steps]
    assert kernels == ["product", "depthwise", "product", "product", "transposed", "elementwise"]
    compiled.check({"x": normal(rng, 1, 3, 7, 9)})


def test_few_channels_that_lie_last_are_read_so(rng):
    text = "g (float[B,H,W,5] x) => (y) { image = Transpose<perm=[0,3,1,2]>(x) y = Conv<pads=[0,1,2,0]>(image, w) }"
    Compiled(parse_model(text, w=normal(rng, 7, 5, 3, 2))).check({"x": spoiled(rng, normal(rng, 2, 5, 4, 5))})


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "attributes"), TRANSPOSED.values(), ids=TRANSPOSED)
@pytest.mark.parametrize("constant", [True, False], ids=["packed", "computed"])
def test_transposed_convolution(rng, shape, attributes, constant):
    model, feed_of = window_model(rng, "ConvTranspose", shape, attributes, constant=constant)
    compiled = Compiled(model)
    for sizes in [(0, 6, 6), (1, 1, 1), (2, 5, 3)]:
        compiled.check(feed_of(*sizes))


def test_coordinates_past_int32_are_refused(rng):
    far = 2**31 - 2
    model, feed_of = window_model(rng, "Conv", (2, 2, 1), {"pads": [far, far], "strides": [far]})
    with pytest.raises(UnplannedError, match="too large"):
        Compiled(model).run(feed_of(1, 5))


@pytest.mark.slow
def test_the_kernels_compile_for_every_card(rng):
    """A small image leaves few tiles. The whole networks have the others."""
    assert_compiles(block(rng, 128, "1,3,8,8"))
