"""What a node is to the quantizer, by its operator's record."""

import onnx_ir as ir

from foxfire.graph.function import subgraphs
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait


def is_product(node: ir.Node) -> bool:
    """Its first two inputs are multiplied, and the second is as a rule the weights."""
    return (Trait.PRODUCT | Trait.QUANTIZABLE) in operator_of(node).traits


def is_matrix_product(node: ir.Node) -> bool:
    return is_product(node) and not operator_of(node).has(Trait.WINDOW)


def reads_table(node: ir.Node) -> bool:
    """Whether its first input may be a table of embeddings."""
    return (node.domain, node.op_type) == ("", "Gather")


def keeps_float32(node: ir.Node) -> bool:
    """Whether its float inputs are scales, counts or mere examples of a type, or go on into something else."""
    return operator_of(node).has(Trait.KEEPS_PRECISION, Trait.CONVERSION, Trait.ROUNDING) or bool(subgraphs(node))


def channel_axis(product: ir.Node, index: int, rank: int) -> int | None:
    """The axis of a product's operand that has a position for each of the result's channels, if one has."""
    rule = operator_of(product).channel_axis
    return None if rule is None else rule(product, index, rank)
