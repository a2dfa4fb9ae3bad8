"""Decides which nodes share a step.

The graph is walked backwards. A node joins the group of its readers if they are all in one and could all inline it,
so nothing is computed twice and a group has one result. A group is a formula, after at most one anchor.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from foxfire.compiler.ir.buffers import typical
from foxfire.compiler.ir.views import Shape
from foxfire.compiler.lower.site import Anchor, Fusible, LoweringSite, Recipe
from foxfire.graph.symbolic import product

# Past this, a formula runs out of registers and is slow to compile.
_MAX_NODES = 48


class Reader(NamedTuple):
    """A node that uses a value's data, or None for the graph's caller."""

    node: ir.Node | None
    can_inline: bool = False


Readers = Mapping[ir.Value, Sequence[Reader]]


@dataclass(eq=False)
class Group:
    """`formulas` run from the last to the first, over `shape`, whose last axis they may reduce.

    In attention, the anchor's left operand is the group `weighing`, whose own anchor is the first product.
    """

    formulas: list[ir.Node]
    shape: Shape
    reduces: bool = False
    anchor: ir.Node | None = None
    weighing: "Group | None" = None
    is_weighing: bool = False

    @property
    def nodes(self) -> list[ir.Node]:
        """The main one first."""
        own = [self.anchor] if self.anchor else []
        return [*(self.weighing.nodes if self.weighing else []), *own, *reversed(self.formulas)]

    @property
    def root(self) -> ir.Node:
        """The node whose result is the group's."""
        root = self.formulas[0] if self.formulas else self.anchor
        assert root is not None
        return root


def fuse(
    sites: Mapping[ir.Node, LoweringSite], recipes: Mapping[ir.Node, Recipe], readers: Readers
) -> dict[ir.Node, Group]:
    """The group of each node that has a formula or is an anchor. `recipes` are in the graph's order."""
    fuser = _Fuser(sites, recipes, readers)
    for node, recipe in reversed(list(recipes.items())):
        if isinstance(recipe, Fusible):
            fuser.add_formula(node, recipe.row)
        elif isinstance(recipe, Anchor):
            fuser.add_anchor(node)
    return fuser.groups


def _is_as_large(shape: Shape, other: Shape) -> bool:
    return typical(product(shape)) == typical(product(other))


def _takes_elements(group: Group, shape: Shape) -> bool:
    """Whether a formula of this shape would be computed once in the group: for each element, or for each row."""
    is_one_for_each_row = shape[-1:] == (1,) and _is_as_large(shape, group.shape[:-1])
    return is_one_for_each_row or _is_as_large(shape, group.shape)


def _take_reduction(group: Group, row: Shape) -> bool:
    """Make the group reduce the last axis of `row`, if it can. An anchor never has a whole row at hand."""
    if group.anchor is not None:
        return False
    if not group.reduces and group.shape == (*row[:-1], 1):  # So far it has only worked on the reduction's result.
        group.shape = row
    if group.shape[-1:] != row[-1:] or not _is_as_large(row, group.shape):
        return False
    group.reduces = True
    return True


class _Fuser:
    def __init__(
        self, sites: Mapping[ir.Node, LoweringSite], recipes: Mapping[ir.Node, Recipe], readers: Readers
    ) -> None:
        self._sites, self._recipes, self._readers = sites, recipes, readers
        self.groups: dict[ir.Node, Group] = {}

    def add_formula(self, node: ir.Node, row: Shape | None) -> None:
        shape, group = self._sites[node].out_shape, self._group_of_readers(node)
        if group is None or not self._take_formula(group, shape, row):
            group = Group([], row or shape, reduces=row is not None)
        group.formulas.append(node)
        self.groups[node] = group

    def add_anchor(self, node: ir.Node) -> None:
        group = self._group_of_readers(node)
        if group is None or not self._take_anchor(group, node):
            group = Group([], self._sites[node].out_shape)
        group.anchor = node
        self.groups[node] = group

    def _group_of_readers(self, node: ir.Node) -> Group | None:
        """The one group that all of a node's readers are in, if each of them can inline it."""
        groups = set()
        for reader in self._readers.get(node.outputs[0], ()):
            if reader.node is None or not reader.can_inline:
                return None
            groups.add(self.groups[reader.node])
        return groups.pop() if len(groups) == 1 else None

    @staticmethod
    def _take_formula(group: Group, shape: Shape, row: Shape | None) -> bool:
        if len(group.formulas) >= _MAX_NODES:
            return False
        return _takes_elements(group, shape) if row is None else _take_reduction(group, row)

    def _take_anchor(self, group: Group, node: ir.Node) -> bool:
        if group.anchor is not None:
            return False
        if not group.reduces:
            return self._sites[node].out_shape == group.shape
        # Only attention has whole rows of a product at hand.
        second = self._second_product(node, group)
        if second is None:
            return False
        self.groups[second].weighing = group
        group.is_weighing = True
        return True

    def _second_product(self, first: ir.Node, group: Group) -> ir.Node | None:
        """The product that alone reads the group's result, as its left operand, if the three make attention."""
        weights = group.root.outputs[0]
        readers = self._readers.get(weights, ())
        second = readers[0].node if len(readers) == 1 else None
        if second is None or not (self._is_plain_product(first) and self._is_plain_product(second)):
            return None
        if second.inputs[0] is not weights or self._sites[group.root].out_shape != group.shape:
            return None
        # The step computes scores for each row of the second product, which must not be more than the first has.
        scores = (*self._sites[second].out_shape[:-1], group.shape[-1])
        return second if _is_as_large(self._sites[first].out_shape, scores) else None

    def _is_plain_product(self, node: ir.Node) -> bool:
        recipe = self._recipes.get(node)
        return isinstance(recipe, Anchor) and recipe.is_plain_product
