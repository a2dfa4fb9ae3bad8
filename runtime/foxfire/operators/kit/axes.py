"""The axes along which an operator treats each position alone.

A Flow labels the axes of a node's inputs and outputs, as Einsum does. Position p of an output along a label depends
only on position p of the inputs along that label (or on position 0, where an input broadcasts), and in the same way
whatever p and the length are. An axis that the operator works along has no label, and an input is read whole along
the labels that it lacks.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.parameters import axes_of
from foxfire.operators.kit.site import Site
from foxfire.operators.traits import Role

Labels: TypeAlias = Sequence[Hashable]


class Flow(NamedTuple):
    """None is no label. Inputs, outputs and axes beyond the ends of the lists have none either."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]

    def label(self, index: int, axis: int) -> Hashable:
        labels = self.inputs[index] if index < len(self.inputs) else ()
        return labels[axis] if axis < len(labels) else None

    def output_label(self, index: int, axis: int) -> Hashable:
        labels = self.outputs[index] if index < len(self.outputs) else ()
        return labels[axis] if axis < len(labels) else None

    def input_axes(self, index: int, label: Hashable) -> list[int]:
        return _axes_with(self.inputs, index, label)

    def output_axes(self, index: int, label: Hashable) -> list[int]:
        return _axes_with(self.outputs, index, label)


def _axes_with(values: Sequence[Labels], index: int, label: Hashable) -> list[int]:
    labels = values[index] if index < len(values) and label is not None else ()
    return [axis for axis, each in enumerate(labels) if each == label]


class AxesSite(Site):
    """`dims` and `ranks` are those of each input, and `result` and `rank` those of the first output."""

    def __init__(self, node: ir.Node, roles: Sequence[Role], shapes: Shapes) -> None:
        super().__init__(node, roles)
        self.shapes = shapes
        self.dims = [() if value is None else shapes[value].shape or () for value in node.inputs]
        self.ranks = list(map(len, self.dims))
        self.result = shapes[node.outputs[0]].shape or ()
        self.rank = len(self.result)

    @property
    def axes(self) -> tuple[int, ...]:
        return axes_of(self.node, self.shapes)

    def flag(self, name: str, default: int = 0) -> int:
        return self.node.attributes.get_int(name, default)

    def all_but(self, axes: Collection[int], rank: int | None = None) -> list[int | None]:
        return [None if axis in axes else axis for axis in range(self.rank if rank is None else rank)]

    def shared(self, labels: Labels, inputs: int = 1) -> Flow:
        """Every output and the first inputs have these labels."""
        return Flow([labels] * inputs, [labels] * len(self.node.outputs))


# No axis is known to pass through.
OPAQUE = Flow((), ())


def aligned(labels: Labels, rank: int) -> Labels:
    """The labels of an operand that broadcasts against these."""
    return labels[max(len(labels) - rank, 0) :]


def every_axis(site: AxesSite) -> Flow:
    return site.shared(range(site.rank))


def other_axes(site: AxesSite) -> Flow:
    """All but those that the operator works along."""
    return OPAQUE if site.flag("block_size") else site.shared(site.all_but(site.axes))


def unreduced_axes(site: AxesSite) -> Flow:
    labels = site.all_but(site.axes, site.ranks[0])
    return Flow([labels], [labels if site.rank == len(labels) else [each for each in labels if each is not None]])


def axes_around_new(site: AxesSite) -> Flow:
    labels = site.all_but(site.axes)
    return Flow([[each for each in labels if each is not None]], [labels])


def unchanged_axes(site: AxesSite) -> Flow:
    return site.shared(site.all_but([axis for axis, dim in enumerate(site.result) if dim != site.dims[0][axis]]))


def first_axis(site: AxesSite) -> Flow:
    return site.shared([0]) if site.flag("axis", 1) == 1 else OPAQUE


def first_axis_of_all(site: AxesSite) -> Flow:
    return site.shared([0], len(site.ranks))


def all_but_last_axis(site: AxesSite) -> Flow:
    return site.shared(range(site.rank - 1))


def example_axis(site: AxesSite) -> Flow:
    """An input of one axis is a single example."""
    return site.shared([0]) if site.ranks[0] == 2 else OPAQUE
