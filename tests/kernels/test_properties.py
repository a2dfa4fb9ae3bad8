"""Random attributes and shapes give ONNX Runtime's answer, whether inputs are constants, fixed in shape or not."""

import random

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as oracle_errors

from tests.kernels.random_nodes import FAMILIES
from tests.support.graphs import node_model, run_model

# The seeds of `make test`, and those that the slow tests add. Each case on `cpu` compiles its kernels.
QUICK = {"interpreter": range(50), "cpu": range(5)}
MORE = {"interpreter": range(50, 200), "cpu": range(5, 35)}
REFUSALS = (
    oracle_errors.Fail,
    oracle_errors.NotImplemented,
    oracle_errors.InvalidArgument,
    oracle_errors.RuntimeException,
)


def compare(family, seed, backend):
    """Whether ONNX Runtime could say what is right. It refuses some legal nodes."""
    rng = random.Random(f"{family.__name__} {seed}")
    op_type, inputs, attributes, opset, outputs = family(rng)
    constants = range(1, len(inputs)) if rng.random() < 0.7 else ()
    options = {"opset": opset, "outputs": outputs, "constants": constants, "dynamic": rng.random() < 0.5}
    model, feed = node_model(op_type, inputs, attributes, **options)
    try:
        expected = run_model(model, feed, "oracle")
    except REFUSALS:
        return False
    shown = [x if x is None else x.tolist() if x.size < 9 else f"{x.dtype}{list(x.shape)}" for x in inputs]
    try:
        for got, wanted in zip(run_model(model, feed, backend), expected, strict=True):
            atol = 1e-5 * np.abs(wanted).max(initial=0) if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, wanted, rtol=1e-5 if atol else 0, atol=atol, strict=True)
    except Exception as error:
        error.add_note(f"seed {seed}: {op_type} {attributes} of {shown}, {options}")
        raise
    return True


@pytest.mark.parametrize("seeds", [QUICK, pytest.param(MORE, marks=pytest.mark.slow)], ids=["quick", "more"])
@pytest.mark.parametrize("family", FAMILIES)
def test_answer_is_the_oracles(backend, family, seeds):
    compared = [compare(family, seed, backend) for seed in seeds[backend]]
    assert sum(compared) >= 0.8 * len(compared)
