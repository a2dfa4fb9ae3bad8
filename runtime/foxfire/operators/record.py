"""All that Foxfire knows of an operator, and the table of these records.

A family's module calls `operator(...)` once for each of its operators. The analyses, the passes, the partitioner and
the quantizer ask `operator_of(node)`, so only a backend's native lowering lives elsewhere.
"""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias

import onnx_ir as ir

from foxfire.forking import import_module
from foxfire.graph.function import PRIVATE_DOMAIN, small_constant
from foxfire.operators.kit.axes import AxesSite, Flow
from foxfire.operators.kit.costs import CostSite
from foxfire.operators.kit.gradients import Definition, Derivative
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.traits import Role, Trait, given_inputs, role_at

FOXFIRE = "ai.foxfire"
MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
PREVIEW = "ai.onnx.preview"
# Of operators that only rewrites make.
PRIVATE = PRIVATE_DOMAIN
TRAINING = "ai.onnx.preview.training"

# It takes inputs by position (None where one is left out) and attributes by keyword: numbers, str, lists of them,
# arrays for tensors, and for a subgraph a callable from its inputs to the list of its outputs. A kernel with the
# keyword `output_count` is told how many outputs its node has. It returns one value or a tuple of them, and never
# writes to its inputs.
Kernel: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    """Only `kernels` is needed. Whatever else is left out is taken to be unknown, which is safe and slower."""

    op_type: str
    domain: str = ""
    # By the opset from which each holds.
    kernels: Mapping[int, Kernel] = field(default_factory=dict)
    # Whether a kernel takes the attributes alone, once, and returns the function of the inputs.
    factory: bool = False
    # Dataclasses whose fields are attributes. Each is built once for a node, and the kernel gets it by this keyword.
    attributes: Mapping[str, type] = field(default_factory=dict)
    inputs: Sequence[Role] = ()
    traits: Trait = Trait.NONE
    shape: Callable[[ShapeSite], None] | None = None
    # The axes along which it treats each position alone. Batching rests on them.
    batch_axes: Callable[[AxesSite], Flow] | None = None
    # Of a quantizable product: given an operand's index and rank, its axis with a position for each output channel.
    channel_axis: Callable[[ir.Node, int, int], int | None] | None = None
    # Its multiply-adds, where those outweigh writing the result.
    cost: Callable[[CostSite], int] | None = None
    gradient: Derivative | None = None
    # Stands in for `gradient`.
    definition: Definition | None = None

    def kernel(self, opset: int) -> Kernel | None:
        """The newest one that is not above `opset`."""
        return self.kernels.get(max((since for since in self.kernels if since <= opset), default=0))

    def has(self, *traits: Trait) -> bool:
        """Whether it has any of these."""
        return any(trait in self.traits for trait in traits)

    def role(self, index: int) -> Role:
        return role_at(self.inputs, index)


_OPERATORS: dict[tuple[str, str], Operator] = {}
_UNKNOWN = Operator("")
_Fields = ParamSpec("_Fields")


def _entering(build: Callable[_Fields, Operator]) -> Callable[_Fields, None]:
    def enter(*arguments: _Fields.args, **fields: _Fields.kwargs) -> None:
        record = build(*arguments, **fields)
        _OPERATORS[record.domain, record.op_type] = record

    return enter


# Takes the fields of an Operator, and enters it in the table.
operator = _entering(Operator)


@functools.cache
def _import_families() -> None:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        import_module(module.name)


def find_operator(domain: str, op_type: str) -> Operator:
    """An operator that Foxfire lacks gets a record with nothing in it."""
    _import_families()
    return _OPERATORS.get((domain, op_type), _UNKNOWN)


def all_operators() -> list[Operator]:
    _import_families()
    return list(_OPERATORS.values())


def operator_of(node: ir.Node) -> Operator:
    return find_operator(node.domain, node.op_type)


def inputs_with(node: ir.Node, *roles: Role) -> list[int]:
    """The indices of the node's inputs that have one of these roles."""
    return given_inputs(node, operator_of(node).inputs, *roles)


def keeps_coding(node: ir.Node) -> bool:
    """Whether its result holds elements of its first input alone, which then stand for what they did."""
    return operator_of(node).has(Trait.MOVEMENT, Trait.MAXIMUM) and inputs_with(node, Role.DATA) == [0]


def is_random(node: ir.Node) -> bool:
    record = operator_of(node)
    if Role.TRAINING_FLAG not in record.inputs:
        return record.has(Trait.RANDOM)
    flags = [small_constant(node.inputs[index]) for index in inputs_with(node, Role.TRAINING_FLAG)]
    return any(flag is None or flag.any() for flag in flags)


def is_repeatable(node: ir.Node, opset: int) -> bool:
    """Whether the same inputs always give the same results."""
    record = operator_of(node)
    return record.kernel(opset) is not None and not record.has(Trait.OPAQUE) and not is_random(node)


def is_matrix_product(node: ir.Node) -> bool:
    record = operator_of(node)
    return record.has(Trait.PRODUCT) and not record.has(Trait.WINDOW)


def never_fails(node: ir.Node) -> bool:
    """Whether it answers for any values of the right shapes. Only integers cannot be divided by zero."""
    dtype = node.outputs[0].dtype if (node.domain, node.op_type) == ("", "Div") else None
    return operator_of(node).has(Trait.INFALLIBLE) or (dtype is not None and dtype.is_floating_point())
