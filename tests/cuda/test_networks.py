"""Whole networks through a Session: small ones are run, and real ones are checked and compiled."""

import numpy as np
import pytest

import foxfire
from benchmarks.models import MODELS
from tests.cuda.support import assert_close, assert_compiles
from tests.support.encoders import encoder, fused_encoder, right_padded
from tests.support.graphs import parse_model, run_model

REAL = ["resnet50", "minilm", "distilbert", "vit"]


def residual_network():
    shapes = {"stem": (8, 3, 7, 7), "narrow": (4, 8, 1, 1), "depthwise": (4, 1, 3, 3), "grouped": (8, 2, 3, 3)}
    shapes |= {"shortcut": (8, 8, 1, 1), "head": (5, 8), "bias": (5,), "gain": (8,), "shift": (8,), "mean": (8,)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    text = """g (float[N,3,H,W] x) => (float[N,5] y) {
        a = Conv<strides=[2,2], pads=[3,3,3,3]>(x, stem) b = BatchNormalization(a, gain, shift, mean, variance)
        c = Relu(b) d = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)
        e = Conv(d, narrow) f = HardSwish(e) h = Conv<group=4, pads=[1,1,1,1], strides=[2,2]>(f, depthwise)
        i = Conv<group=2, pads=[1,1,1,1]>(h, grouped) j = Conv<strides=[2,2]>(d, shortcut) k = Add(i, j) l = Relu(k)
        m = GlobalAveragePool(l) n = Flatten(m) o = Gemm<transB=1>(n, head, bias) y = Softmax(o)
    }"""
    return parse_model(text, **weights, variance=rng.uniform(0.5, 2, 8).astype(np.float32))


def images(*shape):
    return {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}


SMALL = {
    "residual": (residual_network, [images(2, 3, 19, 23), images(1, 3, 8, 8)]),
    "encoder": (encoder, [right_padded([7, 3]), right_padded([1])]),
    "fused encoder": (lambda: fused_encoder("raw"), [right_padded([2, 5])]),
}


def not_native(report):
    return [(node.op_type, node.reason) for node in report.nodes if node.support is not foxfire.Support.NATIVE]


@pytest.mark.parametrize(
    "name", ["residual", *(pytest.param(name, marks=pytest.mark.slow) for name in list(SMALL)[1:])]
)
def test_a_small_network_matches_the_interpreter(name, device):
    make, feeds = SMALL[name]
    with foxfire.Session(make(), devices=[device]) as session:
        assert not not_native(session.report)
        for feed in [*feeds, feeds[0]]:  # A shape's second run is a replay of its graph.
            assert_close(session.run(None, feed)[0], run_model(make(), feed)[0], 1e-4)


@pytest.mark.models
@pytest.mark.parametrize("name", REAL)
def test_a_real_network_is_wholly_native(name, device):
    report = foxfire.check(MODELS[name].path, devices=[device])
    assert not not_native(report)
    assert report.status is foxfire.Status.SUCCESS
    assert len(report.partitions) == 1


@pytest.mark.models
@pytest.mark.parametrize("name", REAL)
def test_every_kernel_of_a_real_network_compiles(name):
    """For the card with the least shared memory. The kernels' own tests compile for all three."""
    assert_compiles(MODELS[name].path, capabilities=(89,))
