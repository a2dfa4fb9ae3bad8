"""What exporters put between the new keys or values and attention: a cache's Concat, and repeat_kv."""

import dataclasses

import onnx_ir as ir

from foxfire.operators.attention.heads import likely_heads
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.parameters import axes_of
from foxfire.passes.attention.found import FoundAttention, by_head, known_size, operands, shape_of
from foxfire.passes.driver import producer


def _unrepeated(x: ir.Value, shapes: Shapes) -> ir.Value:
    """Without repeat_kv, which gives each head of keys once for every head of queries that shares it."""
    joined = producer(x, "Reshape")
    spread = joined and producer(joined.inputs[0], "Expand")
    widened = spread and producer(spread.inputs[0], "Unsqueeze")
    if not (spread and widened and shapes.has_rule(widened) and axes_of(widened, shapes) == (2,)):
        return x
    source = operands(widened)[0]
    given, (batch, heads, length, size) = by_head(source, shapes), by_head(x, shapes)
    kv_heads, repeats = map(likely_heads, shape_of(spread.outputs[0], shapes, 5)[1:3])
    # Exporters take the batch and the length from the source's own shape, which the analysis cannot always follow.
    differ = any(isinstance(gap, int) and gap for gap in (batch - given[0], length - given[2]))
    differ = differ or (given[0] == 1 and batch != 1)
    return source if (kv_heads, kv_heads * repeats, size) == (given[1], heads, given[3]) and not differ else x


def _past_and_new(x: ir.Value) -> tuple[ir.Value | None, ir.Value]:
    node = producer(x, "Concat")
    if node is None or len(node.inputs) != 2 or node.attributes.get_int("axis") not in (2, -2):
        return None, x
    past, new = operands(node)
    return past, new


def without_past(found: FoundAttention, shapes: Shapes) -> FoundAttention:
    """From one whose key and value, both by head, may be all that a cache's Concat gives, and repeated too."""
    present = keys, values = _unrepeated(found.key, shapes), _unrepeated(found.value, shapes)
    if by_head(keys, shapes)[1] != by_head(values, shapes)[1]:
        return found
    found = dataclasses.replace(found, kv_heads=known_size(by_head(keys, shapes)[1]), key=keys, value=values)
    (past_key, key), (past_value, value) = map(_past_and_new, present)
    if past_key is None or past_value is None:
        return found
    return dataclasses.replace(found, key=key, value=value, past=(past_key, past_value), present=present)
