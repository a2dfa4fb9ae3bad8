"""Foxfire and its peers behind one call, each with its default settings but for the number of threads."""

import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from foxfire.dtypes import Array
from foxfire_server.checking.comparison import relative_error

Feed = dict[str, Array]
Runner = Callable[[Feed], list[Any]]


def foxfire(model: Path, threads: int, backend: str = "cpu", precision: str = "exact") -> Runner:
    from foxfire import Session

    return partial(Session(model, backend=backend, threads=threads, precision=precision).run, None)


def onnxruntime(model: Path | bytes, threads: int) -> Runner:
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return partial(InferenceSession(model, options, providers=["CPUExecutionProvider"]).run, None)


def openvino(model: Path, threads: int, in_float32: bool = True) -> Runner:
    from openvino import Core

    # Left alone, it computes in bfloat16 on processors that have it.
    settings = {"INFERENCE_NUM_THREADS": threads} | ({"INFERENCE_PRECISION_HINT": "f32"} if in_float32 else {})
    request = Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).to_tuple())


def has_openvino() -> bool:
    """OpenVINO reports its use on import when its telemetry package is there, so it is then left out."""
    return bool(importlib.util.find_spec("openvino")) and not importlib.util.find_spec("openvino_telemetry")


class WrongAnswer(Exception):
    pass


def check_answer(what: str, got: object, expected: object, tolerance: float = 1e-4) -> float:
    """The error as a share of the largest expected value. A runner that is wrong is not worth timing."""
    error = relative_error(got, expected)
    if error > tolerance:
        raise WrongAnswer(f"{what} is off by {error:.2g} of the largest output; {tolerance:g} is allowed")
    return error
