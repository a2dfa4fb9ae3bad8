"""Computes only the position that is read.

A classifier keeps token 0 of its last layer, and a decoder the last token. Such a Gather or Slice is a *pick*. The
nodes before it that treat each position alone are its *region*. The pick moves up to the region's inputs, and the
region then works on one position: its values keep their ranks, with 1 on that axis.
"""

from foxfire.passes.driver import Rewriter
from foxfire.passes.picks.premises import dependable_shapes
from foxfire.passes.picks.rebuilding import replacements
from foxfire.passes.picks.regions import RegionFinder, may_follow_product

__all__ = ["hoist_picks"]

_FIRST_OPSET = 11  # Gather takes negative indices.
# Each changes shapes, so the graph is analysed anew after it.
_MAX_HOISTS = 16


def hoist_picks(rewriter: Rewriter) -> None:
    """In the main graph only."""
    graph = rewriter.function.graph
    if graph.opset_imports.get("", 0) < _FIRST_OPSET:
        return
    finder, hoisted = None, 0
    for node in [node for node in graph if may_follow_product(node)]:
        finder = finder or RegionFinder(graph, dependable_shapes(rewriter))
        if (region := finder.region_before(node)) is None:
            continue
        rewriter.replace_together(replacements(region, finder.shapes, graph.opset_imports[""]))
        finder, hoisted = None, hoisted + 1
        if hoisted == _MAX_HOISTS:
            return
