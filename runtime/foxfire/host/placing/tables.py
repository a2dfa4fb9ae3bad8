"""Finds the embedding tables of a graph, and the nodes that belong with each."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from foxfire.limits import SMALL_TENSOR_ELEMENTS
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait


def table_of(node: ir.Node) -> ir.Value | None:
    """The large constant that a node looks rows up in, if it is such a node."""
    table = node.inputs[0] if node.inputs and operator_of(node).has(Trait.LOOKUP) else None
    if table is not None and (producer := table.producer()) is not None and operator_of(producer).has(Trait.CONVERSION):
        table = producer.inputs[0]
    if table is None or table.const_value is None or table.const_value.size <= SMALL_TENSOR_ELEMENTS:
        return None
    return table


def lookup_groups(nodes: Sequence[ir.Node]) -> dict[ir.Node, list[ir.Node]]:
    """For the first lookup in each table, a sorted group of nodes.

    It holds the table's lookups, what pools their rows, so that little crosses the cut, and what feeds only the
    group, so that it waits for no other device.
    """
    firsts: dict[ir.Value, ir.Node] = {}
    group_of: dict[ir.Node, ir.Node] = {}
    for node in nodes:
        if (table := table_of(node)) is not None:
            group_of[node] = firsts.setdefault(table, node)
            users = node.outputs[0].consumers()
            if len(users) == 1 and operator_of(users[0]).has(Trait.REDUCTION):
                group_of[users[0]] = group_of[node]
    for node in reversed(nodes):
        served = {group_of.get(user) for user in node.successors()}
        if len(served) == 1 and (group := served.pop()) is not None:
            group_of.setdefault(node, group)
    groups = defaultdict(list)
    for node in nodes:
        if node in group_of:
            groups[group_of[node]].append(node)
    return groups
