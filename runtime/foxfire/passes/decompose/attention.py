"""Attention as MatMul, masks, Softmax and MatMul; and rotary embedding."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from foxfire.passes.decompose.parts import (
    Fused,
    decomposition,
    fixed,
    length_of,
    op,
    permuted,
    plus,
    positions,
    real,
    require,
    rows_at,
    times,
)
from foxfire.passes.decompose.quantized import scaled_product
from foxfire.passes.driver import Replacement

_HEADS_SECOND = (0, 2, 1, 3)
_PADDED_ATTRIBUTES = ("num_heads", "mask_filter_value", "scale", "unidirectional")
_HIDDEN = real(-np.inf)


def _split(x: ir.Value, heads: int, size: int) -> ir.Value:
    return permuted(op.Reshape(x, [0, 0, heads, size]), _HEADS_SECOND)


def _merged(x: ir.Value, hidden: int) -> ir.Value:
    return op.Reshape(permuted(x, _HEADS_SECOND), [0, 0, hidden])


def _by_head(fused: Fused, x: ir.Value, heads: int, bias: ir.Value | None = None) -> tuple[ir.Value, int, int]:
    """An input as [batch, head, position, size], with its heads and their size."""
    shape = fused.shape(x)
    if len(shape) == 4:
        return x, fixed(shape[1]), fixed(shape[3])
    return _split(plus(x, bias), heads, fixed(shape[2]) // heads), heads, fixed(shape[2]) // heads


def _with_past(past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None else op.Concat(past, new, axis=2)


def _causal(scores: ir.Value, q: ir.Value, k: ir.Value, past: ir.Value | None) -> ir.Value:
    latest = plus(op.Unsqueeze(positions(length_of(q, 2)), [1]), past and length_of(past, 2))
    return op.Where(op.LessOrEqual(positions(length_of(k, 2)), latest), scores, _HIDDEN)


def _attend(
    q: ir.Value, k: ir.Value, v: ir.Value, rank: int, mask: Callable[[ir.Value], ir.Value], may_hide_all: bool
) -> ir.Value:
    scores = mask(op.MatMul(q, permuted(k, [*range(rank - 2), rank - 1, rank - 2])))
    weights = op.Softmax(scores, axis=-1)
    if may_hide_all:  # A query that sees no key gets weights of zero, where Softmax gives NaN.
        weights = op.Where(op.Equal(op.ReduceMax(scores, [-1]), _HIDDEN), real(0), weights)
    return op.MatMul(weights, v)


@decomposition("Attention", domain="")
def attention(fused: Fused) -> Replacement:
    query, key, value, mask, past_key, past_value = fused.inputs(6)
    require(not fused.needs(3) and fused.attribute("softmax_precision") in (None, ir.DataType.FLOAT))
    require(max(fused.attribute("left_window_size", -1), fused.attribute("right_window_size", -1)) < 0)
    require(fused.attribute("qk_matmul_output_mode", 0) in range(4))
    q, heads, size = _by_head(fused, query, fused.attribute("q_num_heads"))
    (k, shared, _), (v, _, width) = (_by_head(fused, each, fused.attribute("kv_num_heads")) for each in (key, value))
    k, v, limit = _with_past(past_key, k), _with_past(past_value, v), fused.attribute("softcap", 0)
    is_boolean = mask is not None and fused.shapes[mask].dtype == ir.DataType.BOOL
    if mask is not None:
        require(is_boolean or fused.shapes[mask].dtype == ir.DataType.FLOAT)
        dims, keys = fused.shape(mask), fused.shape(key)[-2] + (fused.shape(past_key)[2] if past_key else 0)
        if dims and dims[-1] != keys:  # A short mask hides the last keys.
            missing = op.Max(op.Sub(length_of(k, 2), length_of(mask, -1)), 0)
            mask = op.Pad(
                mask, op.Mul(missing, [0] * (2 * len(dims) - 1) + [1]), np.array(False) if is_boolean else _HIDDEN
            )
        if heads != shared and len(dims) > 2:
            mask = op.Unsqueeze(mask, [-3]) if dims[-3] == 1 else _in_groups(mask, len(dims), shared, heads)

    def masked(scores: ir.Value) -> ir.Value:
        scores = times(scores, fused.attribute("scale", 1 / math.sqrt(size)))
        if limit > 0:
            scores = times(op.Tanh(op.Div(scores, real(limit))), limit)
        scores = op.Where(mask, scores, _HIDDEN) if is_boolean else plus(scores, mask)
        return _causal(scores, q, k, past_key) if fused.attribute("is_causal") else scores

    if heads == shared:
        y = _attend(q, k, v, 4, masked, mask is not None)
    else:  # Each group of query heads broadcasts over its one head of keys.
        y = _attend(
            _in_groups(q, 4, shared, heads), op.Unsqueeze(k, [2]), op.Unsqueeze(v, [2]), 5, masked, mask is not None
        )
        y = op.Reshape(y, op.Concat(op.Shape(q, end=3), [width], axis=0), allowzero=1)
    return [_merged(y, heads * width) if len(fused.shape(query)) == 3 else y, k, v]


def _in_groups(x: ir.Value, rank: int, groups: int, heads: int) -> ir.Value:
    target = op.Concat(op.Shape(x, end=rank - 3), [groups, heads // groups], op.Shape(x, start=rank - 2), axis=0)
    return op.Reshape(x, target, allowzero=1)


def _padding(fused: Fused, mask: ir.Value, k: ir.Value) -> ir.Value:
    """What to add to the scores for a mask of ones and zeros, of ends, or of ends and then starts."""
    dims, batch = fused.shape(mask), fused.shape(fused.node.outputs[0])[0]
    require(fused.shapes[mask].dtype == ir.DataType.INT32)
    if len(dims) > 1:
        counted = op.Unsqueeze(op.Greater(mask, np.array(0, np.int32)), [1, 2] if len(dims) == 2 else [1])
    else:
        require(dims[0] in (batch, 2 * batch))
        ends, places = op.Unsqueeze(op.Cast(mask, to=ir.DataType.INT64), [1, 2, 3]), positions(length_of(k, 2))
        if dims[0] == batch:
            counted = op.Less(places, ends)
        else:
            ends, starts = op.node("Split", ends, outputs=2, num_outputs=2).outputs
            counted = op.And(op.Less(places, ends), op.GreaterOrEqual(places, starts))
    return op.Where(counted, real(0), real(fused.attribute("mask_filter_value", -10000)))


def _attend_padded(
    fused: Fused,
    heads: list[ir.Value],
    size: int,
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: list[ir.Value | None],
) -> list[ir.Value]:
    """The result, and the keys and values with their past, of com.microsoft's forms."""
    q, (k, v) = heads[0], map(_with_past, past, heads[1:])

    def masked(scores: ir.Value) -> ir.Value:
        scores = plus(times(scores, fused.attribute("scale") or 1 / math.sqrt(size)), bias)
        scores = plus(scores, mask and _padding(fused, mask, k))
        return _causal(scores, q, k, past[0]) if fused.attribute("unidirectional") else scores

    may_hide_all = bias is not None or math.isinf(fused.attribute("mask_filter_value", 0))
    return [_merged(_attend(q, k, v, 4, masked, may_hide_all), fixed(fused.shape(fused.node.outputs[0])[2])), k, v]


@decomposition("Attention QAttention")
def self_attention(fused: Fused) -> Replacement:
    require(not any(map(fused.attribute, fused.attributes_but("qkv_hidden_sizes", *_PADDED_ATTRIBUTES))))
    if fused.node.op_type == "Attention":
        x, weights, bias, mask, past, attention_bias = fused.inputs(6)
        projected = plus(op.MatMul(x, weights), bias)
    else:
        x, weights, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = fused.inputs(9)
        projected, attention_bias = scaled_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias), None
    count = fused.attribute("num_heads")
    sizes = list(fused.attribute("qkv_hidden_sizes") or [fixed(fused.shape(weights)[1]) // 3] * 3)
    parts = op.node("Split", projected, sizes, outputs=3, axis=2).outputs
    heads = [_split(part, count, fixed(size // count)) for part, size in zip(parts, sizes, strict=True)]
    caches = [past and op.Gather(past, index) for index in range(2)]
    y, *present = _attend_padded(fused, heads, sizes[0] // count, mask, attention_bias, caches)
    return [y, op.Concat(*(op.Unsqueeze(each, [0]) for each in present), axis=0) if fused.needs(1) else None]


@decomposition("MultiHeadAttention")
def multi_head_attention(fused: Fused) -> Replacement:
    *parts, bias, mask, attention_bias, past_key, past_value = fused.inputs(8)
    require(not fused.needs(3) and not fused.attributes_but(*_PADDED_ATTRIBUTES))
    # A lone query sees every key, which a causal mask gives only if as many keys as queries are new.
    require(not fused.attribute("unidirectional") or fused.shape(parts[0])[-2] == fused.shape(parts[1])[-2])
    count = fused.attribute("num_heads")
    widths = [fixed(fused.shape(each)[-1]) * (count if len(fused.shape(each)) == 4 else 1) for each in parts]
    biases = op.node("Split", bias, widths, outputs=3).outputs if bias else [None] * 3
    heads = [_by_head(fused, each, count, own)[0] for each, own in zip(parts, biases, strict=True)]
    return _attend_padded(fused, heads, fixed(widths[0] // count), mask, attention_bias, [past_key, past_value])


def _rotated(fused: Fused, x: ir.Value, cos: ir.Value, sin: ir.Value, pairs: int, heads: int) -> ir.Value:
    """Turn pairs from the start of each head by the angles [batch, position, pair]."""
    is_flat = len(fused.shape(x)) == 3
    size = fixed(fused.shape(x)[-1]) // (heads if is_flat else 1)
    x = op.Reshape(x, [0, 0, heads, size]) if is_flat else x
    cos, sin = (op.Unsqueeze(each, [2 if is_flat else 1]) for each in (cos, sin))
    spans = (
        [(0, 2 * pairs, 2), (1, 2 * pairs, 2)]
        if fused.attribute("interleaved")
        else [(0, pairs, 1), (pairs, 2 * pairs, 1)]
    )
    a, b = (op.Slice(x, [start], [stop], [3], [step]) for start, stop, step in spans)
    parts = [op.Sub(op.Mul(cos, a), op.Mul(sin, b)), op.Add(op.Mul(sin, a), op.Mul(cos, b))]
    if fused.attribute("interleaved"):
        parts = [op.Reshape(op.Concat(*(op.Unsqueeze(each, [4]) for each in parts), axis=4), [0, 0, 0, 2 * pairs])]
    if 2 * pairs < size:
        parts.append(op.Slice(x, [2 * pairs], [size], [3]))
    y = op.Concat(*parts, axis=3) if len(parts) > 1 else parts[0]
    return op.Reshape(y, [0, 0, heads * size]) if is_flat else y


@decomposition("RotaryEmbedding", domain="")
def rotary_embedding(fused: Fused) -> Replacement:
    x, cos, sin, places = fused.inputs(4)
    pairs = fixed(fused.shape(cos)[-1])
    if places is not None:
        cos, sin = rows_at(fused, cos, places), rows_at(fused, sin, places)
    return _rotated(fused, x, cos, sin, pairs, fused.attribute("num_heads"))


@decomposition("RotaryEmbedding")
def rotary_embedding_from_offset(fused: Fused) -> Replacement:
    x, places, cos, sin = fused.inputs(4)
    pairs, steps = fixed(fused.shape(cos)[1]), positions(length_of(x, -2))
    require(fused.attribute("rotary_embedding_dim", 0) // 2 in (0, pairs))
    # A single number is the position of the first token.
    is_offset = op.Cast(op.Equal(op.Size(places), 1), to=ir.DataType.INT64)
    places = op.Cast(places if len(fused.shape(places)) == 2 else op.Reshape(places, [1, 1]), to=ir.DataType.INT64)
    places = op.Add(places, op.Mul(steps, is_offset))
    heads = fused.attribute("num_heads") or fixed(fused.shape(x)[-1]) // (2 * pairs)
    return _rotated(fused, x, rows_at(fused, cos, places), rows_at(fused, sin, places), pairs, heads)
