"""Decides which nodes share a step.

Going backwards, a node joins the group of its readers if they are all in one, so nothing is computed twice and a
group has one result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from foxfire.backends.cpu.lowering.site import Anchor, Fusible, Recipe, Site
from foxfire.backends.cpu.lowering.views import Shape
from foxfire.backends.cpu.program.items import typical
from foxfire.graph.symbolic import product

# Past this, a formula runs out of registers and is slow to compile.
_MAX_NODES = 48

# For each value, the nodes that use its data, and whether each could inline it. None is the graph's caller.
Readers = Mapping[ir.Value, Sequence[tuple[ir.Node | None, bool]]]


@dataclass(eq=False)
class Group:
    """`formulas` run from the last to the first, over `shape`.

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
        root = self.formulas[0] if self.formulas else self.anchor
        assert root is not None
        return root


def _is_as_large(shape: Shape, other: Shape) -> bool:
    return typical(product(shape)) == typical(product(other))


def _admit_formula(group: Group, shape: Shape, row: Shape | None) -> bool:
    if len(group.formulas) >= _MAX_NODES:
        return False
    if row is None:
        is_row_scalar = shape[-1:] == (1,) and _is_as_large(shape, group.shape[:-1])
        return _is_as_large(shape, group.shape) or is_row_scalar
    if group.anchor:
        return False
    if not group.reduces and group.shape == (*row[:-1], 1):
        group.shape = row
    fits = group.shape[-1:] == row[-1:] and _is_as_large(row, group.shape)
    group.reduces |= fits
    return fits


def fuse(sites: Mapping[ir.Node, Site], recipes: Mapping[ir.Node, Recipe], readers: Readers) -> dict[ir.Node, Group]:
    """The group of each node that has a formula or is an anchor. `recipes` are in the graph's order."""
    groups: dict[ir.Node | None, Group] = {}

    def is_plain_product(node: ir.Node | None) -> bool:
        recipe = None if node is None else recipes.get(node)
        return isinstance(recipe, Anchor) and recipe.is_plain_product

    def admit_anchor(group: Group, node: ir.Node) -> bool:
        shape, (result,) = sites[node].out_shape, group.root.outputs[:1]
        if not group.reduces:
            return shape == group.shape
        (mixer, _), *others = readers.get(result) or [(None, False)]
        if others or mixer is None or not is_plain_product(node) or not is_plain_product(mixer):
            return False
        heads = (*sites[mixer].out_shape[:-1], group.shape[-1])
        fits = sites[group.root].out_shape == group.shape and _is_as_large(shape, heads)
        if mixer.inputs[0] is result and fits:
            groups[mixer].weighing, group.is_weighing = group, True
        return group.is_weighing

    for node, recipe in reversed(list(recipes.items())):
        homes = {groups.get(reader) if inlines else None for reader, inlines in readers.get(node.outputs[0], ())}
        home = homes.pop() if len(homes) == 1 else None
        if isinstance(recipe, Fusible):
            shape = sites[node].out_shape
            if home is None or not _admit_formula(home, shape, recipe.row):
                home = Group([], recipe.row or shape, reduces=recipe.row is not None)
            home.formulas.append(node)
            groups[node] = home
        elif isinstance(recipe, Anchor):
            if home is None or home.anchor or not admit_anchor(home, node):
                home = Group([], sites[node].out_shape)
            home.anchor = node
            groups[node] = home
    return {node: group for node, group in groups.items() if node is not None}
