"""ONNX's own backend suite, through foxfire.onnx_backend. Nothing is downloaded: the real models are the light ones."""

import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from onnx.backend.test import BackendTest

from foxfire import onnx_backend
from tests.conformance.exceptions import EXCEPTIONS

pytestmark = pytest.mark.slow

# Each kind of case, and at least how many of them there are.
KINDS = {"Node": 2200, "Simple": 20, "Real": 9}
PARTS = [("Node", part, 8) for part in range(8)] + [("Simple", 0, 1), ("Real", 0, 1)]


class Suite(BackendTest):
    @classmethod
    def assert_similar_outputs(cls, ref_outputs, outputs, rtol, atol, model_dir=None):
        """ONNX's comparison, which by itself would accept a sequence that is too short."""
        assert len(outputs) == len(ref_outputs)
        for expected, got in zip(ref_outputs, outputs, strict=True):
            if isinstance(expected, list):
                assert isinstance(got, list)
                cls.assert_similar_outputs(expected, got, rtol, atol)
            elif expected is None:
                assert got is None
            else:
                super().assert_similar_outputs([expected], [got], rtol, atol)


def load_cases(backend):
    """For each kind, a function for each case by name."""
    module = SimpleNamespace(
        prepare=partial(onnx_backend.prepare, backend=backend), supports_device=onnx_backend.supports_device
    )
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # The cases overflow on purpose as they compute what to expect.
        classes = Suite(module).test_cases
    cases = {}
    for kind in KINDS:
        holder = classes[f"OnnxBackend{kind}ModelTest"]
        names = [name for name in dir(holder) if name.startswith("test_") and name.endswith("_cpu")]
        cases[kind] = {name.removeprefix("test_").removesuffix("_cpu"): getattr(holder(name), name) for name in names}
    return cases


@pytest.fixture(scope="module")
def cases(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNX_MODELS", str(tmp_path_factory.mktemp("onnx")))
        yield load_cases(backend)


def failure(name, run):
    """What is wrong with a case, if anything. An exception must still load and run; only its values may differ."""
    try:
        run()
    except Exception as error:
        excused = name in EXCEPTIONS and "Not equal to tolerance" in str(error)
        return None if excused else " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return None


@pytest.mark.parametrize(("kind", "part", "parts"), PARTS)
def test_cases_pass(cases, kind, part, parts):
    assert len(cases[kind]) >= KINDS[kind]
    chosen = list(cases[kind].items())[part::parts]
    failures = [f"{name}: {found}" for name, run in chosen if (found := failure(name, run))]
    assert not failures, "\n".join(failures)


def test_exceptions_are_few_and_name_real_cases(cases):
    assert len(EXCEPTIONS) <= 25
    assert EXCEPTIONS.keys() <= cases["Node"].keys()
