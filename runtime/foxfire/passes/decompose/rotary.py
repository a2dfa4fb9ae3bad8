"""Rotary positions, as arithmetic on the halves of each head."""

import onnx_ir as ir

from foxfire.passes.decompose.parts import Fused, decomposition, fixed, length_of, op, positions, require, rows_at
from foxfire.passes.driver import Replacement


def rotated(x: ir.Value, cos: ir.Value, sin: ir.Value, size: int, pairs: int, interleaved: int) -> ir.Value:
    """Turn pairs from the start of each head, which is the last of four axes."""
    spans = [(0, 2 * pairs, 2), (1, 2 * pairs, 2)] if interleaved else [(0, pairs, 1), (pairs, 2 * pairs, 1)]
    a, b = (op.Slice(x, [start], [stop], [3], [step]) for start, stop, step in spans)
    parts = [op.Sub(op.Mul(cos, a), op.Mul(sin, b)), op.Add(op.Mul(sin, a), op.Mul(cos, b))]
    if interleaved:
        parts = [op.Reshape(op.Concat(*(op.Unsqueeze(each, [4]) for each in parts), axis=4), [0, 0, 0, 2 * pairs])]
    if 2 * pairs < size:
        parts.append(op.Slice(x, [2 * pairs], [size], [3]))
    return op.Concat(*parts, axis=3) if len(parts) > 1 else parts[0]


def _rotated_input(fused: Fused, x: ir.Value, cos: ir.Value, sin: ir.Value, pairs: int, heads: int) -> ir.Value:
    """By the angles [batch, position, pair]."""
    is_flat = len(fused.shape(x)) == 3
    size = fixed(fused.shape(x)[-1]) // (heads if is_flat else 1)
    x = op.Reshape(x, [0, 0, heads, size]) if is_flat else x
    cos, sin = (op.Unsqueeze(each, [2 if is_flat else 1]) for each in (cos, sin))
    y = rotated(x, cos, sin, size, pairs, fused.attribute("interleaved", 0))
    return op.Reshape(y, [0, 0, heads * size]) if is_flat else y


@decomposition("RotaryEmbedding", domain="", takes_float16=True)
def rotary_embedding(fused: Fused) -> Replacement:
    x, cos, sin, places = fused.inputs(4)
    pairs = fixed(fused.shape(cos)[-1])
    if places is not None:
        cos, sin = rows_at(fused, cos, places), rows_at(fused, sin, places)
    return _rotated_input(fused, x, cos, sin, pairs, fused.attribute("num_heads"))


def token_positions(given: ir.Value, length: ir.Value) -> ir.Value:
    """[batch, position], from that or from a single number, which is the position of the first token."""
    is_offset = op.Cast(op.Equal(op.Size(given), 1), to=ir.DataType.INT64)
    return op.Add(op.Cast(given, to=ir.DataType.INT64), op.Mul(positions(length), is_offset))


@decomposition("RotaryEmbedding", takes_float16=True)
def rotary_embedding_from_offset(fused: Fused) -> Replacement:
    x, places, cos, sin = fused.inputs(4)
    pairs = fixed(fused.shape(cos)[1])
    require(fused.attribute("rotary_embedding_dim", 0) // 2 in (0, pairs))
    places = token_positions(places if len(fused.shape(places)) == 2 else op.Reshape(places, [1, 1]), length_of(x, -2))
    heads = fused.attribute("num_heads") or fixed(fused.shape(x)[-1]) // (2 * pairs)
    return _rotated_input(fused, x, rows_at(fused, cos, places), rows_at(fused, sin, places), pairs, heads)
