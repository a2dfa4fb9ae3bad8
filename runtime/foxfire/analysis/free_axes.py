"""The axes of a model's inputs whose sizes it leaves free."""

from typing import NamedTuple

from foxfire.dtypes import ValueSpec
from foxfire.graph.function import Function
from foxfire.graph.symbolic import Dim
from foxfire.operators.kit.facts import Shapes


class InputAxis(NamedTuple):
    input: str
    position: int


def declared_shape(spec: ValueSpec) -> tuple[int | str | None, ...] | None:
    """That of a tensor, or of the tensors in a sequence or an optional."""
    declared = spec.declared
    while declared.element is not None:
        declared = declared.element
    return declared.shape


def free_axes(function: Function) -> dict[InputAxis, str | None]:
    """Each with its declared name."""
    return {
        InputAxis(spec.name, index): dim
        for spec in function.inputs
        for index, dim in enumerate(declared_shape(spec) or ())
        if not isinstance(dim, int)
    }


def input_symbols(shapes: Shapes, function: Function) -> dict[Dim | None, InputAxis]:
    """The free axis that each symbol of the analysis stands for."""
    inputs = set(function.graph.inputs)
    return {
        each: InputAxis(str(value.name), index) for each, (value, index) in shapes.sources.items() if value in inputs
    }
