"""What the other layers take for granted of an operator's record."""

import inspect

import pytest

from foxfire.analysis.shapes import analyze
from foxfire.graph.loader import load
from foxfire.host.placing.sizing import Sizes
from foxfire.operators.record import all_operators
from foxfire.operators.traits import Role, Trait
from tests.support.graphs import node_model
from tests.support.oracle import normal


def named(chosen):
    return [f"{each.domain}.{each.op_type}" for each in all_operators() if chosen(each)]


def test_a_product_has_weights_and_a_cost():
    assert len(named(lambda each: each.has(Trait.PRODUCT))) > 20
    assert named(lambda each: each.has(Trait.PRODUCT) and not (Role.WEIGHTS in each.inputs and each.cost)) == []


def test_a_product_that_can_be_quantized_knows_its_channels():
    assert named(lambda each: (Trait.PRODUCT | Trait.QUANTIZABLE) in each.traits and not each.channel_axis) == []


def test_a_rule_for_batch_axes_has_a_shape_rule_to_rest_on():
    assert named(lambda each: each.batch_axes and not each.shape) == []


def test_no_record_lists_more_roles_than_its_kernel_has_inputs():
    def takes_fewer(record):
        parameters = inspect.signature(record.kernels[max(record.kernels)]).parameters.values()
        kinds = [each.kind for each in parameters]
        is_variadic = record.factory or inspect.Parameter.VAR_POSITIONAL in kinds
        return not is_variadic and kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) < len(record.inputs)

    assert named(takes_fewer) == []


# The inputs, the attributes, the elements written, and the multiply-adds.
COSTS = {
    "MatMul": ([normal(5, 2, 3), normal(3, 7)], {}, 70, 70 * 3),
    "Gemm": ([normal(3, 2), normal(3, 7)], {"transA": 1}, 14, 14 * 3),
    "Conv": ([normal(1, 4, 6, 6), normal(8, 2, 3, 3)], {"group": 2}, 128, 128 * 18),
    "ConvTranspose": ([normal(1, 4, 2, 2), normal(4, 3, 2, 2)], {"strides": [2, 2]}, 48, 16 * 12),
    "RNN": ([normal(5, 2, 3), normal(1, 4, 3), normal(1, 4, 4)], {"hidden_size": 4}, 40, 10 * 28),
    "Relu": ([normal(2, 3)], {}, 6, 0),
}


@pytest.mark.parametrize("op_type", COSTS)
def test_the_partitioner_weighs_a_node_by_its_record(op_type):
    inputs, attributes, written, multiply_adds = COSTS[op_type]
    function = load(node_model(op_type, inputs, attributes)[0])
    assert Sizes(function, analyze(function)).cost(function.graph[0]) == 16 * written + multiply_adds
