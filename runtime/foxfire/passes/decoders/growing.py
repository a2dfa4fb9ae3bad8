"""Makes every cache of a decoder one that starts empty and grows."""

from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs

# GroupQueryAttention's cache then has the size of its window from the start. What a token sees is the same without it.
_FIXED_SIZE = "sliding_window_cache"


def with_growing_caches(function: Function) -> Function:
    function = copy_function(function)
    for node in (node for graph in all_graphs(function.graph) for node in graph):
        if (node.domain, node.op_type) == ("com.microsoft", "GroupQueryAttention"):
            node.attributes.pop(_FIXED_SIZE, None)
    return function
