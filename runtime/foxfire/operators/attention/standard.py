"""The standard's Attention."""

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.graph.symbolic import if_zero, maximum
from foxfire.operators.attention.heads import (
    by_head,
    cached_length,
    check_heads,
    extend_cache,
    merge_heads,
    split_heads,
)
from foxfire.operators.attention.softmax import Scoring, Sight, all_scores, attend, attention_weights
from foxfire.operators.kit.arrays import check_choice, invalid_value
from foxfire.operators.kit.axes import AxesSite, Flow
from foxfire.operators.kit.checks import check_broadcasts_to, check_range, check_shape
from foxfire.operators.kit.shapes import ShapeSite, replaced
from foxfire.operators.record import operator
from foxfire.operators.traits import Role


def _padded(mask: Array, key_count: int, dtype: np.dtype) -> Array:
    """A short mask hides the last keys."""
    missing = key_count - mask.shape[-1] if mask.ndim else 0
    if missing <= 0:
        return mask
    fill = np.array(False) if mask.dtype == bool else np.array(-np.inf, dtype)
    return np.concatenate([mask.astype(fill.dtype), np.broadcast_to(fill, (*mask.shape[:-1], missing))], -1)


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_lengths: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    output_count: int = 4,
) -> tuple[Array, ...]:
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    q = split_heads("Q", query, q_num_heads)
    k, v = split_heads("K", key, kv_num_heads), split_heads("V", value, kv_num_heads)
    check_heads(q, k, v)
    k, v = extend_cache(past_key, past_value, k, v)
    masks = [] if mask is None else [_padded(mask, k.shape[2], q.dtype)]
    sight = Sight(0 if past_key is None else past_key.shape[2], None, masks)
    if key_lengths is not None:
        if past_key is not None:
            raise invalid_value("nonpad_kv_seqlen cannot be given with past_key")
        check_shape("nonpad_kv_seqlen", check_range("key length", key_lengths, k.shape[2] + 1), len(q))
        sight = Sight(key_lengths - q.shape[2], key_lengths, masks)
    for each in masks:
        check_broadcasts_to("attn_mask", each, (*q.shape[:3], k.shape[2]))
    scoring = Scoring(scale, softcap, left_window_size, 0 if is_causal else right_window_size)

    def weigh(scores: Array) -> Array:
        precise = scores.astype(numpy_type(softmax_precision), copy=False) if softmax_precision else scores
        return attention_weights(precise).astype(precise.dtype, copy=False).astype(q.dtype, copy=False)

    y = attend(q, k, v, scoring, sight, weigh)
    results = merge_heads(y) if query.ndim == 3 else y, k, v
    if output_count < 4:
        return results
    stages = all_scores(q, k, scoring, sight)
    return *results, weigh(stages[-1]) if qk_matmul_output_mode == 3 else stages[qk_matmul_output_mode]


def _attention_axes(site: AxesSite) -> Flow:
    mask = [0] * (site.ranks[3:4] == [4])
    return Flow([[0], [0], [0], mask, [0], [0], [0]], [[0]] * 4)


def _attention_shape(site: ShapeSite) -> None:
    batch, heads, length, size = by_head(site, 0, site.attribute("q_num_heads"))
    key, value = (by_head(site, index, site.attribute("kv_num_heads")) for index in (1, 2))
    site.equal(size, key[3], "the query's and the key's head sizes")
    site.equal(batch, key[0], "the batch sizes")
    site.require_zero(if_zero(key[1], 1, heads % key[1]), "{} query heads cannot share {} key heads", heads, key[1])
    total = cached_length(site, key, value, 4)
    if site.has(3) and (mask := site.shape(3)):  # A short mask hides the last keys.
        site.broadcast_to((*mask[:-1], maximum(mask[-1], total)), (batch, heads, length, total))
    site.expect(6, batch)
    site.output([batch, length, heads * value[3]] if len(site.shape(0)) == 3 else [batch, heads, length, value[3]])
    site.output(replaced(key, 2, total))
    site.output(replaced(value, 2, total))
    site.output([batch, heads, length, total])


operator(
    "Attention",
    kernels={23: attention},
    inputs=(*[Role.DATA] * 4, Role.PAST, Role.PAST),
    shape=_attention_shape,
    batch_axes=_attention_axes,
)
