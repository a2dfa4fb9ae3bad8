"""com.microsoft's Attention, QAttention and MultiHeadAttention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import if_zero
from foxfire.operators.attention.heads import (
    by_head,
    cached_length,
    check_heads,
    extend_cache,
    merge_heads,
    split_heads,
)
from foxfire.operators.attention.softmax import Scoring, Sight, all_scores, attend
from foxfire.operators.kit.arrays import check_choice, in_float32, mismatch, scalar
from foxfire.operators.kit.axes import OPAQUE, AxesSite, Flow
from foxfire.operators.kit.checks import check_broadcasts_to, check_range, check_rank, check_shape
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.shapes import ShapeSite, UnknownError
from foxfire.operators.microsoft.quantized import dynamic_product
from foxfire.operators.numeric.linalg import matmul, product_shape
from foxfire.operators.record import MICROSOFT, operator
from foxfire.operators.traits import Role, Trait


def _unpadded(mask: Array, batch: int, keys: int) -> Array:
    """Which keys count, from their numbers, from their ends and then their starts, or from ones and zeros."""
    check_rank("the mask", mask, 1, 2, 3)
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if len(mask) not in (batch, 2 * batch):
        raise mismatch(f"a mask of lengths must have {batch} or {2 * batch} elements, got {len(mask)}")
    edges, places = mask.reshape(-1, 1, 1, 1), np.arange(keys)
    return (places < edges[:batch]) & (places >= (edges[batch:] if len(mask) > batch else 0))


def _attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    past: Sequence[Array | None],
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    gives_scores: bool = False,
) -> tuple[Array, ...]:
    """The output, the keys and values with their past, and perhaps the scores."""
    check_heads(q, k, v)
    new_keys = k.shape[2]
    k, v = extend_cache(past[0], past[1], k, v)
    shape = (*q.shape[:3], k.shape[2])
    check_broadcasts_to("attention_bias", bias, shape)
    masks = [] if bias is None else [bias]
    if mask is not None:
        counted = _unpadded(mask, len(q), k.shape[2])
        check_broadcasts_to("the mask", counted, shape)
        masks.append(np.where(counted, q.dtype.type(0), q.dtype.type(mask_filter_value)))
    scoring = Scoring(scale or None, right=0 if unidirectional and q.shape[2] > 1 else -1)
    sight = Sight(k.shape[2] - new_keys, None, masks)
    results = merge_heads(attend(q, k, v, scoring, sight)), k, v
    return (*results, all_scores(q, k, scoring, sight)[-1]) if gives_scores else results


def _self_attention(
    projected: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> tuple[Array, Array]:
    check_choice("do_rotary", do_rotary, [0])
    check_choice("past_present_share_buffer", past_present_share_buffer, [0])
    check_rank("input", projected, 3)
    check_shape("past", past, 2, *[None] * 4)
    sizes = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    if len(sizes) != 3 or sum(sizes) != projected.shape[2]:
        raise mismatch(f"weights of {projected.shape[2]} columns do not split into {list(sizes)}")
    q, k, v = (split_heads("a projection", each, num_heads) for each in np.split(projected, np.cumsum(sizes[:2]), 2))
    y, k, v = _attend(q, k, v, mask, bias, (None, None) if past is None else list(past), **options)
    # Keys and values of different sizes cannot be stacked, and such a node has no second output.
    return y, np.stack([k, v]) if k.shape == v.shape else np.empty(0, y.dtype)


@in_float32
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_length: Array | None = None,
    **attributes: Any,
) -> tuple[Array, Array]:
    check_rank("weights", weights, 2)
    check_shape("bias", bias, weights.shape[1])
    projected = matmul(x, weights)
    return _self_attention(projected if bias is None else projected + bias, mask, past, attention_bias, **attributes)


def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    **attributes: Any,
) -> tuple[Array, Array]:
    projected = dynamic_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask, past, None, **attributes)


def _padded_attention_axes(site: AxesSite) -> Flow:
    mask_at = 3 if site.node.op_type == "Attention" else 4
    if site.ranks[mask_at : mask_at + 1] == [1] and site.dims[mask_at] != site.result[:1]:  # Ends, and then starts.
        return OPAQUE
    bias = [0] * (site.ranks[5:6] == [4])
    if site.node.op_type == "Attention":
        return Flow([[0], (), (), [0], [None, 0], bias], [[0], [None, 0]])
    return Flow([[0], [0], [0], (), [0], bias, [0], [0]], [[0]] * 4)


def _require_masks(site: ShapeSite, scores: Shape, mask_at: int, bias_at: int | None) -> None:
    if bias_at is not None and site.has(bias_at):
        site.broadcast_to(site.shape(bias_at), scores)
    if site.has(mask_at):
        first, *rest = site.shape(mask_at, min_rank=1)
        if rest:
            site.broadcast_to((first, 1, *[1] * (2 - len(rest)), *rest), scores)
        else:  # The ends of the sequences, perhaps followed by their starts.
            message = "a mask of {} lengths does not fit a batch of {}"
            site.require_zero(if_zero(first - scores[0], 0, first - 2 * scores[0]), message, first, scores[0])


def _self_attention_shape(site: ShapeSite) -> None:
    is_float, heads = site.node.op_type == "Attention", site.attribute("num_heads")
    mask_at, past_at = (3, 4) if is_float else (5, 8)
    batch, length, width = product_shape(site, site.shape(0, 3), site.shape(1, 2))
    site.expect(2, width)
    sizes = site.attribute("qkv_hidden_sizes") or [site.divide(width, 3, "the weights' columns")] * 3
    site.equal(sum(sizes), width, "the sum of qkv_hidden_sizes and the weights' columns")
    query, key, value = (site.divide(site.size(size), heads, "a hidden size") for size in sizes)
    site.equal(query, key, "the query's and the key's head sizes")
    site.expect(past_at, 2, batch, heads, None, key)
    total = length + (site.shape(past_at)[3] if site.has(past_at) else 0)
    _require_masks(site, (batch, heads, length, total), mask_at, 5 if is_float else None)
    site.output_like(0 if is_float else 3, (batch, length, sizes[2]))
    if key == value:
        site.output_like(0 if is_float else 3, (2, batch, heads, total, key))
    elif site.has(past_at):
        raise UnknownError


operator(
    "Attention",
    MICROSOFT,
    kernels={1: attention},
    inputs=(*[Role.DATA] * 4, Role.PAST),
    shape=_self_attention_shape,
    batch_axes=_padded_attention_axes,
)
operator("QAttention", MICROSOFT, kernels={1: quantized_attention}, traits=Trait.ROUNDING, shape=_self_attention_shape)


@in_float32
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    output_count: int = 4,
    **options: Any,
) -> tuple[Array, ...]:
    options["gives_scores"] = output_count > 3
    parts = [each for each in (query, key, value) if each is not None]
    if len(parts) < 3:  # The last one holds those that are left out.
        check_shape("a packed input", parts[-1], None, None, num_heads, 4 - len(parts), None)
        parts[-1:] = map(merge_heads, parts[-1].transpose(3, 0, 2, 1, 4))
    if bias is not None:
        widths = [each.shape[-1] * (num_heads if each.ndim == 4 else 1) for each in parts]
        check_shape("bias", bias, sum(widths))
        # Keys and values that are already split into heads come from a cache, and have had their bias.
        biases = np.split(bias, np.cumsum(widths[:2]))
        parts = [each if each.ndim == 4 else each + own for each, own in zip(parts, biases, strict=True)]
    q, k, v = (split_heads("an input", each, num_heads) for each in parts)
    if past_length is None or past_key is None or past_value is None:
        return _attend(q, k, v, mask, attention_bias, (past_key, past_value), **options)
    # The caches have a fixed size, and only their first places are filled.
    check_shape("past_key", past_key, *k.shape[:2], None, k.shape[3])
    check_shape("past_value", past_value, *past_key.shape[:3], v.shape[3])
    check_range("past_sequence_length", past_length, past_key.shape[2] - k.shape[2] + 1)
    filled = scalar(past_length, "past_sequence_length")
    past = [_of_beams(each[:, :, :filled], cache_indirection) for each in (past_key, past_value)]
    y, _, _, *scores = _attend(q, k, v, mask, attention_bias, past, **options)
    keys, values, new = past_key.copy(), past_value.copy(), slice(filled, filled + k.shape[2])
    keys[:, :, new], values[:, :, new] = k, v
    return y, keys, values, *scores


def _multi_head_attention_shape(site: ShapeSite) -> None:
    heads = site.attribute("num_heads")
    if not (site.has(1) and site.has(2)) or site.has(8):  # They are packed into one input, or the cache is fixed.
        raise UnknownError
    query, key, value = (by_head(site, index, heads) for index in range(3))
    batch, _, length, size = query
    site.equal_shapes((*query[:2], size), (*key[:2], key[3]), "the query's and the key's shapes")
    site.assume_equal(query[1], heads, "the query's heads and num_heads")
    site.expect(3, heads * (2 * size + value[3]))
    total = cached_length(site, key, value, 6)
    _require_masks(site, (batch, heads, length, total), 4, 5)
    site.output_like(0, (batch, length, heads * value[3]))
    site.output_like(0, (*key[:2], total, key[3]))
    site.output_like(0, (*value[:2], total, value[3]))
    site.output_like(0, (batch, heads, length, total))


operator(
    "MultiHeadAttention",
    MICROSOFT,
    kernels={1: multi_head_attention},
    inputs=(*[Role.DATA] * 6, Role.PAST, Role.PAST),
    shape=_multi_head_attention_shape,
    batch_axes=_padded_attention_axes,
)


def _of_beams(past: Array, beams: Array | None) -> Array:
    """Each beam's own history, when `beams` [batch, beam, position] says which beam's cache holds each token."""
    if beams is None:
        return past
    check_rank("cache_indirection", beams, 3)
    (batch, width), filled = beams.shape[:2], past.shape[2]
    if batch * width != len(past) or beams.shape[2] < filled:
        raise mismatch(f"cache_indirection of shape {list(beams.shape)} does not fit a past of {list(past.shape)}")
    rows = check_range("beam", beams[:, :, :filled], width) + width * np.arange(batch)[:, None, None]
    return past[rows.reshape(len(past), filled), :, np.arange(filled)].swapaxes(1, 2)
