"""Seeded graphs that compute with their own sizes, through every pass, against ONNX Runtime without its rewrites."""

import random

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import foxfire
from foxfire.graph.loader import load
from tests.shapes.random_models import WIDTH, SizedModel, interpret, picked
from tests.support.graphs import oracle_session

DECLARATIONS = [("N,S", "N,S"), ("N,S", "M,T"), ("N,S", "M,T"), ("N,3", "M,3"), ("2,S", "2,T"), ("2,3", "2,3")]
EXAMPLE = {"N": 2, "M": 2, "S": 3, "T": 3}


def random_model(rng):
    """Its outputs are the last value, up to two picks, and perhaps the shapes of other values."""
    model = SizedModel(rng, 0, rng.choice(DECLARATIONS))
    if rng.random() < 0.5:  # A pick is moved only to before a product.
        model.grow(lambda x: model.node("MatMul", x, model.normal(WIDTH, WIDTH)))
    for _ in range(rng.randrange(2, 8)):
        model.grow(model.step)
    names = list(model.shapes)
    outputs = [picked(model, name) for name in (model.last, rng.choice(names)) if rng.random() < 0.6] or [model.last]
    outputs += [model.dims(name, rng.choice([0, 0, 1, -2])) for name in names[2:] if rng.random() < 0.25]
    return model.proto(*outputs), model.declared


def random_feed(rng, declared):
    sizes = {name: rng.choice([0, 1, 1, 2, 3, 4, usual, usual]) for name, usual in EXAMPLE.items()}
    sizes |= {own: sizes[other] for own, other in ("MN", "TS") if rng.random() < 0.6}
    numbers = np.random.default_rng(rng.getrandbits(32))
    shapes = {name: [int(sizes.get(dim, dim)) for dim in dims.split(",")] for name, dims in declared.items()}
    return {name: numbers.standard_normal((*shape, WIDTH), np.float32) for name, shape in shapes.items()}


def answer_of(oracle, feed):
    try:
        return oracle.run(None, feed)
    except (Fail, InvalidArgument, RuntimeException):
        return None


def assert_close(results, expected, case):
    for got, wanted in zip(results, expected, strict=True):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-3 * largest, strict=True, err_msg=case)


def compare(seed, backend):
    """Wherever ONNX Runtime or the graph as written answers, the backend gives the same. Counts the former."""
    rng = random.Random(seed)
    model, declared = random_model(rng)
    try:
        oracle = oracle_session(model)
    except Fail:  # Its shape inference refuses some graphs that can run.
        return 0
    written, compared = load(model), 0
    with foxfire.Session(model, backend, 1) as session:
        for feed in [random_feed(rng, declared) for _ in range(8)]:
            case = f"seed {seed}, shapes {[each.shape for each in feed.values()]}"
            answers = {"as written": interpret(written, feed), "ONNX Runtime": answer_of(oracle, feed)}
            if answers["as written"] is None and not all(each.size for each in feed.values()):
                continue  # ONNX Runtime lets some misfits pass if they are empty, and then leaves memory unwritten.
            for source, expected in answers.items():
                if expected is not None:
                    assert_close(session.run(None, feed), expected, f"{case}, against {source}")
            compared += answers["ONNX Runtime"] is not None
    return compared


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("interpreter", range(40)),
        ("cpu", range(40, 48)),
        pytest.param("interpreter", range(100, 700), marks=pytest.mark.slow),
        pytest.param("cpu", range(700, 850), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_random_graphs(backend, seeds):
    assert sum(compare(seed, backend) for seed in seeds) > 3 * len(seeds)
