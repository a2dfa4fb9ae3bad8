"""Builds a region again, to work on one position."""

import numpy as np
import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.symbolic import exact_div
from foxfire.operators.kit.facts import Shapes
from foxfire.passes.driver import Replacement, with_inputs
from foxfire.passes.picks.regions import Member, Region, shape_readers


def replacements(region: Region, shapes: Shapes, opset: int) -> dict[ir.Node, Replacement]:
    """For the region's nodes, for those that read their shapes, and for the pick."""
    op, pick = Builder(opset), region.pick
    inside = {member.node.outputs[0] for member in region.members}
    picked: dict[tuple[ir.Value, int], ir.Value] = {}

    def at_position(value: ir.Value, axis: int) -> ir.Value:
        if value in inside:
            return value
        if (value, axis) not in picked:
            picked[value, axis] = op.Gather(value, [pick.position], axis=axis)
            picked[value, axis].name = "Gather"  # Stored quantization profiles know the value by this name.
        return picked[value, axis]

    result: dict[ir.Node, Replacement] = {}
    for member in region.members:
        inputs = list(member.node.inputs)
        for index, value in enumerate(inputs):
            if value is not None and index in member.inputs:
                inputs[index] = at_position(value, member.inputs[index].axis)
        if member.node.op_type == "Reshape":
            inputs[1] = _shrunken_target(member, shapes, op)
        result[member.node] = with_inputs(member.node, inputs)
        for reader in shape_readers(member.node.outputs[0]):
            result[reader] = _whole_shape(reader, member, region, shapes, op)
    only_position = np.zeros((1,) * pick.index_rank, np.int64)
    result[pick.node] = op.Gather(pick.node.inputs[0], only_position, axis=pick.source.axis)
    return result


def _on_picked_axis(member: Member, shapes: Shapes) -> np.ndarray:
    return np.arange(len(shapes[member.node.outputs[0]].shape or ())) == member.result.axis


def _shrunken_target(reshape: Member, shapes: Shapes, op: Builder) -> ir.Value | None:
    target, shape = reshape.node.inputs[1], shapes[reshape.node.outputs[0]].shape or ()
    size = exact_div(shape[reshape.result.axis], reshape.result.length)
    if not isinstance(size, int):  # The entry is then -1 or 0, and stays right.
        return target
    return op.Where(_on_picked_axis(reshape, shapes), [size], target)


def _whole_shape(reader: ir.Node, member: Member, region: Region, shapes: Shapes, op: Builder) -> ir.Value:
    """What a Shape node gave while its input had all the positions."""
    length: list[int] | ir.Value
    if isinstance(member.result.length, int):
        length = [member.result.length]
    else:
        witness, axis = region.witnesses[member.result.length]
        length = op.Gather(op.Shape(witness), [axis])
    part = slice(reader.attributes.get_int("start"), reader.attributes.get_int("end"))
    return op.Where(_on_picked_axis(member, shapes)[part], length, with_inputs(reader, reader.inputs).outputs[0])
