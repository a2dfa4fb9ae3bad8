"""Valid models for the fuzzer to damage. Between them they reach each kind of native kernel and of rewrite."""

import numpy as np

from tests.support.graphs import define, parse_model


def _model(text, **weights):
    """A weight is a list of integers, an array, or the shape of a float tensor."""
    random = np.random.default_rng(0)
    shapes = {name: shape for name, shape in weights.items() if isinstance(shape, tuple)}
    return parse_model(text, **weights | {name: random.random(shape, np.float32) for name, shape in shapes.items()})


SEEDS = {
    "convolution": _model(
        """g (float[N,4,7,6] x) => (y) {
            c = Conv<pads = [1, 0, 1, 2], strides = [2, 1], dilations = [1, 1], group = 1>(x, w, b)
            n = BatchNormalization<epsilon = 0.1>(c, b, b, b, b)
            y = Relu(n)
        }""",
        w=(8, 4, 3, 3),
        b=(8,),
    ),
    "pooling": _model(
        """g (float[2,3,H,8] x) => (y) {
            m = MaxPool<kernel_shape = [2, 3], strides = [1, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
            a = AveragePool<kernel_shape = [2, 2], pads = [0, 1, 1, 0], count_include_pad = 1>(m)
            y = GlobalAveragePool(a)
        }"""
    ),
    "attention": _model(
        """g (float[B,S,40] x) => (y) {
            p = MatMul(x, w) h = Reshape(p, heads)
            q = Transpose<perm = [0, 2, 1, 3]>(h) k = Transpose<perm = [0, 2, 3, 1]>(h)
            s = MatMul(q, k) a = Softmax<axis = -1>(s) v = MatMul(a, q)
            y = LayerNormalization<axis = -1>(v, scale)
        }""",
        w=(40, 32),
        heads=[0, 0, 2, 16],
        scale=(16,),
    ),
    "indexing": _model(
        """g (int64[N] i) => (y, z) {
            e = Gather<axis = 0>(table, i) s = Slice(e, starts, ends, axes, steps)
            c = Concat<axis = 1>(s, e) y, t = Split<axis = 1>(c, sizes) z = Tile(t, sizes)
        }""",
        table=(5, 6),
        starts=[5],
        ends=[0],
        axes=[1],
        steps=[-2],
        sizes=[4, 5],
    ),
    "sizes from values": _model(
        """g (int64[2] n, int64 k) => (y, r) {
            m = Add(n, two) c = ConstantOfShape<value = int32[1] {7}>(m) p = Pad(c, pads)
            s = Shape(p) y = Expand(k, s) e = Mul(k, two) r = Range(k, e, two)
        }""",
        two=2,
        pads=[1, 0, 2, 1],
    ),
    "integers": _model(
        """g (int32[N,3] a, int32[3] b) => (y, z) {
            w = Cast<to = 7>(a) d = Div(w, divisors) m = Mod<fmod = 0>(d, divisors) y = ReduceSum(m, axes)
            c = Less(a, b) s = Where(c, a, b) z = ArgMax<axis = 1, keepdims = 0>(s)
        }""",
        divisors=[1, -1, 3],
        axes=[1],
    ),
    "quantized": _model(
        """g (float[N,40] x) => (y, z) {
            q, s, o = DynamicQuantizeLinear(x) y = MatMulInteger(q, codes, o)
            w = DequantizeLinear<axis = 1>(codes, scales) z = Gemm<alpha = 2.0, transA = 0>(x, w, scales)
        }""",
        codes=np.ones((40, 32), np.int8),
        scales=(32,),
    ),
    "resizing": _model(
        """g (float[1,2,3,W] x) => (y) {
            r = Resize<mode = "linear">(x, "", scales) y = ConvTranspose<strides = [2, 2], pads = [0, 1, 1, 0]>(r, w)
        }""",
        scales=np.float32([1, 1, 2, 1.5]),
        w=(2, 3, 2, 2),
    ),
    "control flow": _model(
        """g (float[3] x, bool c) => (y, steps) {
            y, steps = Loop(trips, "", x) <body = b (int64 i, bool go, float[3] v) => (go, w, i) {
                w = If(c) <then_branch = t () => (p) { p = test.Scale<by = 2.0>(v) }, else_branch = e () => (x) {}>
            }>
        }"""
        + define("Scale <by> (p) => (q)", "f = Constant<value_float: float = @by>() q = Mul(p, f)"),
        trips=3,
    ),
}
