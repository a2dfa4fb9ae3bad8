"""Each dialect of attention as the private BatchedAttention, with its cache and its rotary positions around it."""

import onnx_ir as ir

from foxfire.passes.attention import FoundAttention, attention_at
from foxfire.passes.attention.found import UnrecognisedError, private
from foxfire.passes.attention.fused import after_projection
from foxfire.passes.decompose.parts import (
    Fused,
    KeptError,
    decomposition,
    fixed,
    length_of,
    op,
    positions,
    require,
    rows_at,
)
from foxfire.passes.decompose.quantized import scaled_product
from foxfire.passes.decompose.rotary import rotated, token_positions
from foxfire.passes.driver import Replacement, Rewriter, producer, rule


def _found(fused: Fused) -> FoundAttention:
    if (found := attention_at(fused.node, fused.shapes)) is None:
        raise KeptError
    return found


def _attend(
    found: FoundAttention, parts: list[ir.Value], starts: ir.Value | None, ends: ir.Value | None, *masks: ir.Value
) -> ir.Value:
    attributes = found.scoring | {"blind_gives_nan": int(found.blind_gives_nan)}
    return found.as_result(private.BatchedAttention(*parts, starts, ends, found.sinks, *masks, **attributes))


def _after_past(found: FoundAttention) -> list[ir.Value]:
    """The result, and the keys and values with their past."""
    query, *parts = found.by_head()
    starts, ends = None, found.key_lengths
    if found.past is not None:
        parts = [op.Concat(past, new, axis=2) for past, new in zip(found.past, parts, strict=True)]
        if found.present is not None and found.present[0].producer() is not found.result.producer():
            parts = list(found.present)  # The graph has these Concats already.
        starts = op.Shape(found.past[0], start=2, end=3) if max(found.left, found.right) >= 0 else None
    elif ends is not None:
        starts = op.Sub(ends, length_of(query, 2))
    return [_attend(found, [query, *parts], starts, ends, *found.masks), *parts]


@decomposition("Attention", domain="", takes_float16=True, trusts_shapes=True)
@decomposition("MultiHeadAttention", takes_float16=True)
def attention(fused: Fused) -> Replacement:
    return _after_past(_found(fused))


def _with_stacked_cache(fused: Fused, found: FoundAttention) -> Replacement:
    y, *present = _after_past(found)
    return [y, op.Concat(*(op.Unsqueeze(each, [0]) for each in present), axis=0) if fused.needs(1) else None]


@decomposition("Attention", takes_float16=True)
def self_attention(fused: Fused) -> Replacement:
    return _with_stacked_cache(fused, _found(fused))


@decomposition("QAttention")
def quantized_attention(fused: Fused) -> Replacement:
    x, weights, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = fused.inputs(9)
    projected = scaled_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    try:
        return _with_stacked_cache(fused, after_projection(fused.node, fused.shapes, projected, mask, past, None))
    except UnrecognisedError:
        raise KeptError from None


@decomposition("GroupQueryAttention", needs_rule=False, takes_float16=True)
def group_query_attention(fused: Fused) -> Replacement:
    found, (query, *_, last_keys, total) = _found(fused), fused.inputs(16)[:7]
    require(all(fused.shapes[each].dtype == ir.DataType.FLOAT for each in found.past or ()))
    require(fused.shapes[total].shape in [(), (1,)] and all(len(fused.shape(bias)) == 4 for bias in found.masks))
    if fused.shapes[total].contents is None:
        total = op.Shape(private.TotalAsShape(total), end=1)
    length, total = length_of(query, 1), op.Cast(op.Reshape(total, [1]), to=ir.DataType.INT64)
    last_keys = op.Cast(op.Reshape(last_keys, [-1]), to=ir.DataType.INT64)
    # A first prompt has no past, and its sequences are padded on the right.
    ends, is_first = op.Add(last_keys, 1), op.Equal(length, total)
    starts = op.Where(is_first, 0, op.Sub(ends, length))
    q, k, v = found.by_head()
    if found.cos is not None and found.sin is not None:
        angle_count, pairs = map(fixed, fused.shape(found.cos))
        places = _rotary_places(fused, found.positions, starts, ends, length, is_first, angle_count)
        cos, sin = (op.Unsqueeze(rows_at(fused, table, places), [1]) for table in (found.cos, found.sin))
        q, k = (rotated(each, cos, sin, found.size, pairs, found.interleaved) for each in (q, k))
    pasts = found.past or (None, None)
    caches = [private.AppendCache(past, new, last_keys, total, length) for past, new in zip(pasts, (k, v), strict=True)]
    seen = [op.Slice(each, [0], total, [2]) for each in caches] if found.masks else caches
    biases = [op.Slice(bias, [0], total, [3]) for bias in found.masks]
    return [_attend(found, [q, *seen], starts, ends, *biases), *caches]


def _rotary_places(
    fused: Fused,
    given: ir.Value | None,
    starts: ir.Value,
    ends: ir.Value,
    length: ir.Value,
    is_first: ir.Value,
    angle_count: int,
) -> ir.Value:
    places = op.Add(op.Unsqueeze(starts, [1]), positions(length))
    is_padding = op.GreaterOrEqual(places, op.Unsqueeze(ends, [1]))
    if given is not None:  # Of a first prompt only the first position is read.
        require(len(fused.shape(given)) == 2)
        from_first = token_positions(op.Slice(given, [0, 0], [1, 1]), length)
        each_own = token_positions(op.Slice(given, [0], op.Unsqueeze(length, [0]), [1]), length)
        places = op.Where(is_first, from_first, each_own)
    # Padding may stand beyond the last angle, and what it gives is never read.
    return op.Where(op.And(is_padding, op.GreaterOrEqual(places, angle_count)), 0, places)


def repeats_heads(node: ir.Node) -> bool:
    """Whether it may be the second product of attention whose keys and values are copied for each head."""
    joined = producer(node.inputs[1], "Reshape") if (node.domain, node.op_type) == ("", "MatMul") else None
    return joined is not None and producer(joined.inputs[0], "Expand") is not None


@rule("MatMul")
def share_heads(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Spelled-out attention with grouped heads. Any other is one step already, as chained products."""
    shapes = rewriter.shapes
    found = attention_at(node, shapes) if repeats_heads(node) else None
    if found is None or found.hides_by_filling or found.heads == found.kv_heads:
        return None
    # MatMul and Add would broadcast a single row or query, which the private operator does not.
    query, *keys, result = (shapes[each].shape for each in (found.query, found.key, found.value, found.result))
    if not (query and result and all(each and (each[0] == 1) == (result[0] == 1) for each in (query, *keys))):
        return None
    return _after_past(found)[0] if (query[2] == 1) == (result[2] == 1) else None
