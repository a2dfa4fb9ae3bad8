"""ONNX's own cases of the native operators, with dynamic dimensions that are then emptied, shrunk and grown."""

import random

import numpy as np
import pytest
from onnx.backend.test import loader

from foxfire import FoxfireError, Session
from foxfire.backends.cpu import native_operators
from foxfire.graph.loader import load
from tests.shapes.test_node_cases import reshaped, variants

pytestmark = pytest.mark.slow


def outcome(session, feed):
    try:
        return session.run(None, feed)
    except FoxfireError as error:
        return error


def agree(got, expected):
    if not isinstance(expected, np.ndarray):
        return True
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    return expected.dtype != np.float32 or np.allclose(got, expected, 1e-3, 1e-4, equal_nan=True)


def test_cpu_answers_whatever_the_interpreter_does():
    rng, native, faults, compared = random.Random(0), native_operators(), [], 0
    for case in loader.load_node_model_tests():
        nodes = case.model.graph.node
        if len(nodes) > 1 or (nodes[0].domain, nodes[0].op_type) not in native or "training" in case.name:
            continue
        model, feed = next(variants(case))
        try:
            function, interpreter = load(model), Session(model, "interpreter")
        except FoxfireError:
            continue
        compiled = Session(model, threads=1)
        for inputs in (reshaped(function, feed, rng) for _ in range(8)):
            if isinstance(expected := outcome(interpreter, inputs), FoxfireError):
                continue
            got, compared = outcome(compiled, inputs), compared + 1
            if isinstance(got, FoxfireError) or not all(map(agree, got, expected)):
                faults.append(f"{case.name} {[np.shape(each) for each in inputs.values()]}: {got!s:.200}")
    assert not faults, "\n".join(faults)
    assert compared > 2000
