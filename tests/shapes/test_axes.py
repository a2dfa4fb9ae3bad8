"""Each operator's rule for its axes, against its kernel. A wrong one would mix the rows of two requests."""

import functools

import numpy as np
import pytest

from foxfire.analysis.axes import flow
from foxfire.analysis.shapes import analyze
from foxfire.graph.loader import load
from foxfire.operators.record import PRIVATE, all_operators
from tests.shapes.axis_cases import GROUPS
from tests.shapes.random_models import interpret
from tests.support.graphs import node_model
from tests.support.oracle import assert_same

# Their other inputs spell out the length of an axis, so they cannot be given a shorter one.
SPELL_LENGTHS = {"Expand", "Resize"}


def function_of(case, inputs):
    options = {"domain": case.domain, "opset": case.opset, "outputs": case.outputs, "constants": range(len(inputs))}
    return load(node_model(case.op_type, inputs, case.attributes, **options)[0])


def at(positions, array, axes):
    for axis in axes:
        array = array if array.shape[axis] == 1 else array.take(positions, axis)
    return array


def sweep(case):
    """Gives the node other positions along each label, and counts the labels that were tried."""
    function = function_of(case, case.inputs)
    axes, whole = flow(function.graph[0], analyze(function)), interpret(function, {})
    assert whole is not None
    lengths = {
        label: length
        for labels, result in zip(axes.outputs, whole, strict=False)
        for label, length in zip(labels, result.shape, strict=False)
        if label is not None and length > 1
    }
    tried = 0
    for label, length in lengths.items():
        shuffled, alone = [length - 1, length - 1, *range(length - 2)], [1]
        input_axes = [axes.input_axes(index, label) for index in range(len(case.inputs))]
        if not any(input_axes):
            continue
        for positions in [shuffled] if case.op_type in SPELL_LENGTHS else [shuffled, alone]:
            inputs = [at(positions, each, own) for each, own in zip(case.inputs, input_axes, strict=True)]
            results = interpret(function_of(case, inputs), {})
            assert results is not None, f"label {label!r} at {positions}"
            for index, result in enumerate(results):
                if own := axes.output_axes(index, label):
                    assert_same(result, at(positions, whole[index], own))
        tried += 1
    return tried


@functools.cache
def swept_in(group):
    swept, faults = set(), []
    for case in group():
        try:
            if sweep(case):
                swept.add((case.domain, case.op_type))
        except AssertionError as error:
            faults.append(f"{case.op_type} {[np.shape(each) for each in case.inputs]} {case.attributes}: {error}")
    return swept, faults


@pytest.mark.parametrize("group", GROUPS)
def test_a_position_along_a_label_depends_on_that_position_alone(group):
    assert not swept_in(group)[1]


def test_every_operator_with_a_rule_is_swept():
    swept = {operator for group in GROUPS for operator in swept_in(group)[0]}
    with_rule = {(each.domain, each.op_type) for each in all_operators() if each.batch_axes and each.domain != PRIVATE}
    assert sorted(with_rule - swept) == []
