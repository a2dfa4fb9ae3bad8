"""Compares Foxfire's answers with ONNX Runtime's, on seeded inputs."""

import numpy as np

from tests.support.graphs import node_model, run_model


def normal(*shape, dtype=np.float32, seed=None):
    """The same numbers for the same shape and seed."""
    return np.random.default_rng([seed or 0, *shape]).standard_normal(shape).astype(dtype)


def integers(stop, *shape, dtype=np.int64):
    return np.random.default_rng([stop, *shape]).integers(0, stop, shape).astype(dtype)


def assert_same(got, expected, tolerance=1e-5):
    """Floats agree within `tolerance` of the largest expected value, and anything else exactly."""
    if isinstance(expected, list):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(np.array(list(got.values()), float), np.array(list(expected.values()), float), tolerance)
    elif expected.dtype.kind == "f":
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def assert_model_matches(model, feed, backend="interpreter", tolerance=1e-5):
    assert_same(run_model(model, feed, backend), run_model(model, feed, "oracle"), tolerance)


def assert_node_matches(op_type, inputs, attributes=None, *, backend="interpreter", tolerance=1e-5, **options):
    assert_model_matches(*node_model(op_type, inputs, attributes, **options), backend, tolerance)
