"""Graphs as exporters and quantizers write them: what is spared, and that the answers stay."""

import numpy as np
import pytest

from foxfire.graph.loader import load
from foxfire.passes import optimize
from foxfire.passes.streamlining import streamline
from tests.support.cpu import Compiled, codes, normal, spoiled
from tests.support.graphs import parse_model

SIZES = [(2, 5, 7), (1, 1, 19), (0, 3, 3)]


def operators(model, weights=True):
    return [node.op_type for node in streamline(optimize(load(model, weights=weights))).graph]


# The pads, the Pad's value, more attributes, and whether the convolution takes the padding over.
PADS = {
    "uneven": ([0, 0, 2, 0, 0, 0, 1, 3], 0, "pads=[1,0,0,1]", True),
    "valid": ([0, 0, 1, 1, 0, 0, 1, 1], 0, 'auto_pad="VALID"', True),
    "same": ([0, 0, 1, 1, 0, 0, 1, 1], 0, 'auto_pad="SAME_UPPER"', False),
    "not zeros": ([0, 0, 1, 1, 0, 0, 1, 1], 1, "group=1", False),
    "cropping": ([0, 0, 2, -1, 0, 0, 1, 1], 0, "group=1", False),
    "of the batch": ([1, 0, 1, 1, 0, 0, 1, 1], 0, "group=1", False),
}


@pytest.mark.parametrize(("pads", "value", "attributes", "is_folded"), PADS.values(), ids=PADS)
def test_a_convolution_pads_for_itself(target, rng, pads, value, attributes, is_folded):
    text = f"""g (float[N,3,H,W] x) => (float[M,4,P,Q] y) {{
        padded = Pad(x, pads, value)  y = Conv<{attributes}>(padded, w) }}"""
    model = parse_model(text, pads=np.array(pads), value=np.float32(value), w=normal(rng, 4, 3, 3, 3))
    assert ("Pad" not in operators(model)) == is_folded
    compiled = Compiled(model, target)
    for batch, *image in SIZES[:2]:
        compiled.check({"x": normal(rng, batch, 3, *image)})


@pytest.mark.parametrize(("element", "dtype"), [("uint8", np.uint8), ("int8", np.int8)])
def test_codes_stay_codes(target, rng, element, dtype):
    """With scales that are powers of two, the interpreter's floats are exact too."""
    text = f"""g ({element}[N,20,H,W] x) => ({element}[N,40,H,W] y) {{
        a = DequantizeLinear(x, s, z)  b = Pad(a, pads)  c = QuantizeLinear(b, s, z)  d = DequantizeLinear(c, s, z)
        w = DequantizeLinear(filters, fine)  e = Conv<group=20>(d, w)
        f = QuantizeLinear(e, t, z)  g = DequantizeLinear(f, t, z)
        h = HardSigmoid<alpha=0.25>(g)  i = QuantizeLinear(h, fine, z)  j = DequantizeLinear(i, fine, z)
        k = Mul(g, j)  l = QuantizeLinear(k, s, z)  m = DequantizeLinear(l, s, z)
        n = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(m)  o = QuantizeLinear(n, s, z)  p = DequantizeLinear(o, s, z)
        q = Concat<axis=1>(p, a)  y = QuantizeLinear(q, t, z) }}"""
    scales = {"s": np.float32(1 / 16), "t": np.float32(1 / 8), "fine": np.float32(1 / 128), "z": dtype(100)}
    model = parse_model(text, pads=np.array([0, 0, 1, 1] * 2), filters=codes(rng, np.int8, 20, 1, 3, 3), **scales)
    assert "Pad" not in operators(model)
    graph = streamline(optimize(load(model))).graph
    assert {node.outputs[0].dtype.numpy().type for node in graph if node.op_type in ("MaxPool", "Concat")} == {dtype}
    compiled = Compiled(model, target)
    for batch, *image in SIZES:
        compiled.check({"x": codes(rng, dtype, batch, 20, *image)})


@pytest.mark.parametrize(("element", "dtype"), [("uint8", np.uint8), ("int8", np.int8)])
def test_a_formula_of_one_byte_is_the_same_from_a_table(target, element, dtype):
    text = f"""g ({element}[N] x) => ({element}[N] y) {{
        a = DequantizeLinear(x, s, z)  b = Tanh(a)  c = Mul(a, b)  y = QuantizeLinear(c, t, z) }}"""
    compiled = Compiled(parse_model(text, s=np.float32(0.021), t=np.float32(0.033), z=dtype(7)), target)
    for size in 0, 1, 256 + 7:
        compiled.check({"x": np.arange(size).astype(dtype)})


def test_a_byte_that_is_read_twice_is_one_argument_of_a_table(target):
    text = """g (uint8[N] x) => (uint8[N] y) {
        a = DequantizeLinear(x, s, z)  b = Sigmoid(a)  c = Mul(a, b)  q = QuantizeLinear(c, t, z)
        d = DequantizeLinear(q, t, z)  e = Tanh(d)  f = Add(e, a)  y = QuantizeLinear(f, s, z) }"""
    model = parse_model(text, s=np.float32(0.021), t=np.float32(0.033), z=np.uint8(7))
    Compiled(model, target).check({"x": np.arange(256, dtype=np.uint8)})


@pytest.mark.parametrize("follows", ["Conv(x, w)", "Relu(x)"])
def test_group_normalization_as_pytorch_spells_it(target, rng, follows):
    text = f"""g (float[N,18,H,W] x) => (float[N,18,H,W] y) {{
        image = {follows}  grouped = Reshape(image, groups)  normal = InstanceNormalization(grouped, scale, bias)
        shape = Shape(image)  y = Reshape(normal, shape) }}"""
    weights = {"w": normal(rng, 18, 18, 1, 1), "scale": normal(rng, 3), "bias": normal(rng, 3)}
    model = parse_model(text, groups=np.array([0, 3, -1]), **weights)
    assert operators(model)[1:] == ["GroupNormalization"]
    compiled = Compiled(model, target)
    for batch, *image in [*SIZES[:2], (1, 9, 11)]:
        compiled.check({"x": normal(rng, batch, 18, *image) + 3})
        compiled.check({"x": spoiled(rng, normal(rng, batch, 18, *image))})


def test_widened_weights_are_computed_once_only_for_their_statistics(rng):
    text = """g (float[N,40] x) => (float[N,40] y) {{
        wide = Cast<to=1>(w)  mean = ReduceMean(wide)  made = Sub(wide, {})  y = MatMul(x, made) }}"""
    weights = {"w": normal(rng, 40, 40, dtype=np.float16), "shift": np.float32(3)}
    assert operators(parse_model(text.format("shift"), **weights)) == ["Cast", "Sub", "MatMul"]
    model = parse_model(text.format("mean"), **weights)
    assert operators(model) == operators(model, weights=False) == ["MatMul"]
    Compiled(model).check({"x": normal(rng, 3, 40)})


def test_weights_that_the_graph_computes_are_computed_once(target, rng):
    text = """g (float[N,40] x) => (float[N,40] y) {
        mean = ReduceMean(w, axes)  centred = Sub(w, mean)  norm = ReduceL2(centred, axes)  unit = Div(centred, norm)
        normal = LayerNormalization(unit, gain)  mixed = MatMul(normal, w)  y = MatMul(x, mixed) }"""
    model = parse_model(text, w=normal(rng, 40, 40), gain=normal(rng, 40), axes=np.array([1]))
    assert operators(model) == operators(model, weights=False) == ["MatMul"]
    Compiled(model, target).check({"x": normal(rng, 3, 40)})
