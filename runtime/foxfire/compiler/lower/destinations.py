"""Gives a step's result its memory: a buffer of its own, or its part of the Concat that reads it."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.fusion import Readers
from foxfire.compiler.lower.site import LoweringSite, Recipe
from foxfire.compiler.lower.values import Values
from foxfire.graph.symbolic import lower_bound, symbols_of
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.parameters import axes_of

# Finding a part's offset takes a pass over the others.
_MAX_PARTS = 64


class Destinations:
    def __init__(
        self,
        values: Values,
        sites: Mapping[ir.Node, LoweringSite],
        recipes: Mapping[ir.Node, Recipe],
        readers: Readers,
        shapes: Shapes,
    ) -> None:
        self._values, self._sites, self._recipes, self._readers, self._shapes = values, sites, recipes, readers, shapes

    def place(self, value: ir.Value, order: Sequence[int] | None) -> View:
        """`order` is the layout that the step would like."""
        values = self._values
        readers = (reader.node for reader in self._readers.get(value, ()) if reader.node in self._recipes)
        concat = next((node for node in readers if node and self._can_hold_parts(node, order)), None)
        if concat is None:
            values.views[value] = View.fresh(values.dtype(value), values.shape(value), order)
            return values.views[value]
        site, (axis,) = self._sites[concat], axes_of(concat, self._shapes)
        whole = values.views.setdefault(concat.outputs[0], View.fresh(site.out_dtype, site.out_shape, order))
        start = sum(site.shape(index)[axis] for index in range(concat.inputs.index(value)))
        values.views[value] = whole.slice(axis, start, values.shape(value)[axis])
        return values.views[value]

    def _can_hold_parts(self, node: ir.Node, order: Sequence[int] | None) -> bool:
        """A part is written before the Concat's own checks, so it must fit whether or not they will pass."""
        if (node.domain, node.op_type) != ("", "Concat") or len(node.inputs) > _MAX_PARTS or self._shapes.guards(node):
            return False
        site, (axis,) = self._sites[node], axes_of(node, self._shapes)
        sources = (self._shapes.sources[symbol][0] for symbol in symbols_of(*site.out_shape))
        whole = self._values.views.get(node.outputs[0])
        return (
            all(value.producer() is None for value in sources)
            and all(lower_bound(site.shape(index)[axis]) >= 0 for index in range(len(node.inputs)))
            and (whole is None or whole.strides == View.fresh(site.out_dtype, site.out_shape, order).strides)
        )
