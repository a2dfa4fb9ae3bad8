"""The dialects in which attention is one node."""

import dataclasses
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.operators.attention.batched import FIRST_MASK
from foxfire.operators.attention.heads import likely_heads
from foxfire.operators.kit.facts import Shapes
from foxfire.passes.attention.caches import without_past
from foxfire.passes.attention.found import FoundAttention, known_size, op, recognise, shape_of, split_heads
from foxfire.passes.driver import is_used

_PADDED_ATTRIBUTES = {"num_heads", "mask_filter_value", "scale", "unidirectional"}
_NORM_ATTRIBUTES = {"q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon"}
_GROUP_ATTRIBUTES = {"num_heads", "kv_num_heads", "causal", "local_window_size", "scale", "smooth_softmax", "softcap"}


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def _inputs(node: ir.Node, count: int) -> list[Any]:
    """None for each that is left out. It may have no more."""
    recognise(not any(node.inputs[count:]))
    return [*node.inputs, *[None] * count][:count]


def _pair(key: ir.Value | None, value: ir.Value | None) -> tuple[ir.Value, ir.Value] | None:
    recognise((key is None) == (value is None))
    return None if key is None or value is None else (key, value)


def _present(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """No dialect's fourth output, the scores, can be had."""
    recognise(not any(map(is_used, node.outputs[3:])))
    return (node.outputs[1], node.outputs[2]) if len(node.outputs) > 2 else None


def _quotient(whole: int, parts: int | None) -> int:
    recognise(whole % known_size(parts) == 0)
    return known_size(whole // known_size(parts))


def _heads_and_size(x: ir.Value, shapes: Shapes, heads: int | None) -> tuple[int, int]:
    shape = shape_of(x, shapes, 3, 4)
    if len(shape) == 4:
        return known_size(likely_heads(shape[1])), known_size(shape[3])
    return known_size(heads), _quotient(known_size(shape[2]), heads)


def _plain(node: ir.Node, shapes: Shapes, heads: int | None, kv_heads: int | None) -> FoundAttention:
    """Of a node whose first inputs are the query, key and value."""
    query, key, value = parts = _inputs(node, max(len(node.inputs), 3))[:3]
    ranks = [len(shape_of(each, shapes, 3, 4)) for each in parts]
    (heads, size), value_form = _heads_and_size(query, shapes, heads), _heads_and_size(value, shapes, kv_heads)
    recognise(_heads_and_size(key, shapes, kv_heads) == (value_form[0], size) and heads % value_form[0] == 0)
    return FoundAttention(
        result=node.outputs[0],
        query=query,
        key=key,
        value=value,
        ranks=(ranks[0], ranks[1], ranks[2]),
        heads=heads,
        kv_heads=value_form[0],
        size=size,
        value_size=value_form[1],
        scale=1 / math.sqrt(size),
        present=_present(node),
    )


def _projected(node: ir.Node, projected: ir.Value, heads: int, kv_heads: int, sizes: tuple[int, int]) -> FoundAttention:
    """Of a node whose query, key and value lie side by side. `sizes` are those of a head's key and value."""
    size, value_size = sizes
    widths = [heads * size, kv_heads * size, kv_heads * value_size]
    query, key, value = op.node("Split", projected, widths, outputs=3, axis=2).outputs
    return FoundAttention(
        result=node.outputs[0],
        query=query,
        key=key,
        value=value,
        ranks=(3, 3, 3),
        heads=heads,
        kv_heads=kv_heads,
        size=size,
        value_size=value_size,
        scale=1 / math.sqrt(size),
    )


def _length(x: ir.Value, axis: int) -> ir.Value:
    return op.Gather(op.Shape(x), axis)


def _key_count(found: FoundAttention) -> ir.Value:
    new = _length(found.key, -2)
    return new if found.past is None else op.Add(_length(found.past[0], 2), new)


def _with_outer_cache(found: FoundAttention, node: ir.Node, shapes: Shapes) -> FoundAttention:
    """A window counts from the node's own past, so with one a Concat before the node means something else."""
    has_own_cache = found.past or found.key_lengths or any(map(is_used, node.outputs[1:]))
    is_plain = not has_own_cache and max(found.left, found.right) < 0 and found.ranks[1:] == (4, 4)
    return without_past(found, shapes) if is_plain else found


def standard(node: ir.Node, shapes: Shapes) -> FoundAttention:
    given = _attributes(node)
    _, key, _, mask, past_key, past_value, key_lengths = _inputs(node, 7)
    recognise(given.get("softmax_precision") in (None, ir.DataType.FLOAT))
    recognise(given.get("qk_matmul_output_mode", 0) in range(4) and not (key_lengths and past_key))
    found = _plain(node, shapes, given.get("q_num_heads"), given.get("kv_num_heads"))
    found = dataclasses.replace(
        found,
        scale=given.get("scale", found.scale),
        softcap=given.get("softcap", 0.0),
        left=given.get("left_window_size", -1),
        right=0 if given.get("is_causal") else given.get("right_window_size", -1),
        past=_pair(past_key, past_value),
        key_lengths=key_lengths,
    )
    found = _with_outer_cache(found, node, shapes)
    if mask is None:
        return found
    dims, dtype = shape_of(mask, shapes, 0, 1, 2, 3, 4), shapes[mask].dtype
    recognise(dtype in (ir.DataType.BOOL, shapes[key].dtype))
    key_count = shape_of(key, shapes)[-2] + (shape_of(past_key, shapes, 4)[2] if past_key else 0)
    if dims and dims[-1] != key_count:  # A short mask hides the last keys.
        missing = op.Max(op.Sub(_key_count(found), _length(mask, -1)), 0)
        hidden = np.array(False) if dtype == ir.DataType.BOOL else op.CastLike(np.array(-np.inf), mask)
        mask = op.Pad(mask, op.Mul(missing, [0] * (2 * len(dims) - 1) + [1]), hidden)
    return dataclasses.replace(found, masks=(mask,))


def batched(node: ir.Node, shapes: Shapes) -> FoundAttention:
    """Of the private operator, where it has no past."""
    _, _, _, starts, ends, sinks, *masks = _inputs(node, max(len(node.inputs), FIRST_MASK))
    recognise(starts is None and ends is None)
    found = _plain(node, shapes, None, None)
    return dataclasses.replace(found, sinks=sinks, masks=tuple(filter(None, masks)), **_attributes(node))


def _unpadded(found: FoundAttention, mask: ir.Value, shapes: Shapes) -> ir.Value:
    """Which keys count, from ones and zeros, from their ends, or from their ends and then their starts."""
    dims, batch = shape_of(mask, shapes, 1, 2, 3), shape_of(found.result, shapes)[0]
    recognise(shapes[mask].dtype == ir.DataType.INT32)
    if len(dims) > 1:
        return op.Unsqueeze(op.Greater(mask, np.array(0, np.int32)), [1, 2] if len(dims) == 2 else [1])
    recognise(dims[0] in (batch, 2 * batch))
    ends, places = op.Unsqueeze(op.Cast(mask, to=ir.DataType.INT64), [1, 2, 3]), op.Range(0, _key_count(found), 1)
    if dims[0] == batch:
        return op.Less(places, ends)
    ends, starts = op.node("Split", ends, outputs=2, num_outputs=2).outputs
    return op.And(op.Less(places, ends), op.GreaterOrEqual(places, starts))


def _padded(
    found: FoundAttention, node: ir.Node, shapes: Shapes, mask: ir.Value | None, bias: ir.Value | None
) -> FoundAttention:
    """With what com.microsoft's Attention and MultiHeadAttention share."""
    given, masks = _attributes(node), [bias] if bias else []
    if mask is not None:
        kept, filtered = np.array(0, np.float32), np.array(given.get("mask_filter_value", -10000), np.float32)
        masks.append(op.Where(_unpadded(found, mask, shapes), kept, filtered))
    right = 0 if given.get("unidirectional") else -1
    return dataclasses.replace(found, scale=given.get("scale") or found.scale, right=right, masks=tuple(masks))


def multi_head(node: ir.Node, shapes: Shapes) -> FoundAttention:
    given = _attributes(node)
    query, key, value, bias, mask, attention_bias, past_key, past_value = _inputs(node, 8)
    recognise(given.keys() <= _PADDED_ATTRIBUTES)
    found = _plain(node, shapes, given.get("num_heads"), given.get("num_heads"))
    recognise(found.heads == found.kv_heads == given.get("num_heads"))
    # A lone query sees every key, which a causal mask gives only if as many keys as queries are new.
    recognise(not given.get("unidirectional") or shape_of(query, shapes)[-2] == shape_of(key, shapes)[-2])
    if bias is not None:  # What is already split into heads comes from a cache, and has had its bias.
        widths = [found.heads * size for size in (found.size, found.size, found.value_size)]
        parts = zip((query, key, value), op.node("Split", bias, widths, outputs=3).outputs, found.ranks, strict=True)
        query, key, value = (x if rank == 4 else op.Add(x, own) for x, own, rank in parts)
    past = _pair(past_key, past_value)
    found = dataclasses.replace(found, query=query, key=key, value=value, past=past, result_rank=3)
    return _with_outer_cache(_padded(found, node, shapes, mask, attention_bias), node, shapes)


def after_projection(
    node: ir.Node,
    shapes: Shapes,
    projected: ir.Value,
    mask: ir.Value | None,
    past: ir.Value | None,
    bias: ir.Value | None,
) -> FoundAttention:
    """Of com.microsoft's Attention or QAttention, whose one cache stacks the keys and values. It has no `present`."""
    given = _attributes(node)
    recognise(not any(given[name] for name in given.keys() - _PADDED_ATTRIBUTES - {"qkv_hidden_sizes"}))
    heads, width = known_size(given.get("num_heads")), known_size(shape_of(node.inputs[1], shapes, 2)[1])
    widths = given.get("qkv_hidden_sizes") or [_quotient(width, 3)] * 3
    recognise(len(widths) == 3 and widths[0] == widths[1] and sum(widths) == width)
    found = _projected(node, projected, heads, heads, (_quotient(widths[0], heads), _quotient(widths[2], heads)))
    if past is not None:
        found = dataclasses.replace(found, past=(op.Gather(past, 0), op.Gather(past, 1)))
    return _padded(found, node, shapes, mask, bias)


def self_attention(node: ir.Node, shapes: Shapes) -> FoundAttention:
    x, weights, bias, mask, past, attention_bias = _inputs(node, 6)
    projected = op.MatMul(x, weights)
    return after_projection(node, shapes, op.Add(projected, bias) if bias else projected, mask, past, attention_bias)


def group_query(node: ir.Node, shapes: Shapes) -> FoundAttention:
    given = _attributes(node)
    query, key, value, past_key, past_value, last_keys, total, *rest = _inputs(node, 16)
    cos, sin, positions, bias, sinks, _, _, q_norm, k_norm = rest
    others = given.keys() - _GROUP_ATTRIBUTES - _NORM_ATTRIBUTES - {"do_rotary", "rotary_interleaved"}
    recognise(all(given[name] in (0, "NONE") for name in others) and last_keys and total)
    heads, kv_heads = known_size(given.get("num_heads")), known_size(given.get("kv_num_heads"))
    _, length, width = shape_of(query, shapes, 3)
    if key is None or value is None:
        size = _quotient(known_size(width), heads + 2 * kv_heads)
        recognise(heads % kv_heads == 0)
        found = _projected(node, query, heads, kv_heads, (size, size))
    else:
        found, key_length = _plain(node, shapes, heads, kv_heads), shape_of(key, shapes, 3)[1]
        recognise(key_length == length or not isinstance(key_length, int))  # With no keys, it reads another's cache.
    if q_norm is not None and k_norm is not None:
        found = _with_norms(found, q_norm, k_norm, given)
    if given.get("do_rotary"):
        recognise(shape_of(cos, shapes, 2) == shape_of(sin, shapes, 2))
        recognise(2 * known_size(shape_of(cos, shapes)[1]) <= found.size)
        interleaved = given.get("rotary_interleaved", 0)
        found = dataclasses.replace(found, cos=cos, sin=sin, positions=positions, interleaved=interleaved)
    if sinks is None and given.get("smooth_softmax") == 1:
        sinks = op.Identity(np.zeros(heads, np.float32))
    return dataclasses.replace(
        found,
        scale=given.get("scale") or found.scale,
        softcap=given.get("softcap", 0.0),
        left=max(given.get("local_window_size", -1) - 1, -1),
        right=0 if given.get("causal", 1) else -1,
        past=_pair(past_key, past_value),
        present=_present(node),
        masks=(bias,) if bias else (),
        sinks=sinks,
        last_keys=last_keys,
        total_length=total,
    )


def _with_norms(found: FoundAttention, q_norm: ir.Value, k_norm: ir.Value, given: dict[str, Any]) -> FoundAttention:
    def normalized(x: ir.Value, heads: int, weights: ir.Value, epsilon: float | None) -> ir.Value:
        epsilon = epsilon or given.get("qk_norm_epsilon", 1e-6)
        return op.RMSNormalization(split_heads(x, heads, found.size), weights, epsilon=epsilon)

    query = normalized(found.query, found.heads, q_norm, given.get("q_norm_epsilon"))
    key = normalized(found.key, found.kv_heads, k_norm, given.get("k_norm_epsilon"))
    return dataclasses.replace(found, query=query, key=key, ranks=(4, 4, found.ranks[2]), result_rank=3)
