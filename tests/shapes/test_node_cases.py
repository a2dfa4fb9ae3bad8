"""ONNX's own node cases, with dynamic dimensions, and again with one dimension changed."""

import random

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test import loader

from foxfire import FoxfireError
from foxfire.analysis.shapes import analyze
from foxfire.graph.loader import load
from tests.shapes.soundness import disagreements

pytestmark = pytest.mark.slow


def as_value(given):
    if isinstance(given, onnx.TensorProto):
        return numpy_helper.to_array(given)
    return np.asarray(given) if isinstance(given, np.generic) else given


def is_parameter(value):
    return isinstance(value, np.ndarray) and value.ndim < 2 and value.size <= 8


def variants(case):
    """The case with all dimensions dynamic, first with its short inputs made constants and then as it is."""
    feed = {info.name: as_value(x) for info, x in zip(case.model.graph.input, case.data_sets[0][0], strict=False)}
    for fixed in dict.fromkeys([tuple(name for name in list(feed)[1:] if is_parameter(feed[name])), ()]):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        for info in list(model.graph.input):
            if info.name in fixed:
                model.graph.input.remove(info)
                model.graph.initializer.append(numpy_helper.from_array(feed[info.name], info.name))
            elif not (is_parameter(feed[info.name]) and feed[info.name].dtype.kind == "i"):
                for dim in info.type.tensor_type.shape.dim:
                    dim.Clear()
        yield model, {name: value for name, value in feed.items() if name not in fixed}


def reshaped(function, feed, rng):
    """The feed with another size for one dynamic axis: in one input, or wherever that size is found."""
    axes = [
        (s.name, axis)
        for s in function.inputs
        if s.declared.kind == "tensor"
        for axis, d in enumerate(s.shape or ())
        if d is None
    ]
    if not axes:
        return feed
    name, axis = rng.choice(axes)
    old = feed[name].shape[axis]
    new = rng.choice([0, 1, 1, 2, max(old - 1, 0), old + 1, old + 1, 2 * old])
    chosen = [(name, axis)] if rng.random() < 0.6 else [(n, a) for n, a in axes if feed[n].shape[a] == old]
    feed = dict(feed)
    for name, axis in chosen:
        feed[name] = np.resize(feed[name], (*feed[name].shape[:axis], new, *feed[name].shape[axis + 1 :]))
    return feed


def test_the_analysis_agrees_with_the_interpreter():
    rng, faults, analysed, with_rule = random.Random(0), {}, 0, 0
    for case in loader.load_node_model_tests():
        if case.name.endswith("_expanded") or "_expanded_ver" in case.name:
            continue
        for index, (model, feed) in enumerate(variants(case)):
            try:
                function = load(model)
            except FoxfireError:
                continue
            shapes = analyze(function)
            analysed += not index
            with_rule += not index and all(map(shapes.has_rule, function.graph))
            for inputs in [feed, *(reshaped(function, feed, rng) for _ in range(6))]:
                faults.update((case.name, each) for each in disagreements(function, shapes, inputs))
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
    assert with_rule > 0.8 * analysed
