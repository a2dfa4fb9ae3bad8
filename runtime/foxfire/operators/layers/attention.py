"""Softmax attention and rotary embedding. The steps are shared with the other domains' forms."""

import math

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.graph.symbolic import Dim, if_zero, maximum
from foxfire.operators.kit.arrays import check_choice, in_float32, invalid_value, mismatch, widen
from foxfire.operators.kit.axes import AxesSite, Flow
from foxfire.operators.kit.checks import check_broadcasts_to, check_range, check_rank, check_shape
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, replaced
from foxfire.operators.kit.sums import sum_along
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.record import operator


def split_heads(name: str, x: Array, heads: int | None) -> Array:
    """[batch, head, position, size], from that or from [batch, position, head * size]."""
    check_rank(name, x, 3, 4)
    if x.ndim == 4:
        return x
    if heads is None or heads < 1 or x.shape[2] % heads:
        raise mismatch(f"{name} of shape {list(x.shape)} does not split into {heads or 0} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def check_heads(q: Array, k: Array, v: Array) -> None:
    check_rank("the query", q, 4)
    check_shape("the key, split into heads,", k, len(q), None, None, q.shape[3])
    check_shape("the value, split into heads,", v, *k.shape[:3], None)
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise mismatch(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads")


def extend_cache(past_key: Array | None, past_value: Array | None, k: Array, v: Array) -> tuple[Array, Array]:
    if past_key is None and past_value is None:
        return k, v
    if past_key is None or past_value is None:
        raise invalid_value("past_key and past_value must be given together")
    check_shape("past_key", past_key, *k.shape[:2], None, k.shape[3])
    check_shape("past_value", past_value, *past_key.shape[:3], v.shape[3])
    return np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)


def shared_product(a: Array, b: Array) -> Array:
    """The product for each head of `a`, when runs of its heads share one head of `b`."""
    batch, heads, rows, depth = a.shape
    y = matmul(a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, depth), b)
    return y.reshape(batch, heads, rows, b.shape[3])


def similarities(q: Array, k: Array, scale: float | None) -> Array:
    """Scaled dot products in the inputs' type. Each side takes the root of the scale, so that float16 stays finite."""
    scale = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale
    if q.itemsize > 2:  # This spares a pass over a long cache.
        return shared_product(q * scale, k.swapaxes(2, 3))
    root = math.sqrt(abs(scale))
    return shared_product(q * q.dtype.type(math.copysign(root, scale)), (k * k.dtype.type(root)).swapaxes(2, 3))


def soft_cap(scores: Array, limit: float) -> Array:
    return np.tanh(scores / scores.dtype.type(limit)) * scores.dtype.type(limit) if limit > 0 else scores


def within_window(scores: Array, offset: Array | int, left: int, right: int) -> Array:
    """Which keys each query sees, when query i stands at offset + i. A negative reach has no bound."""
    rows, columns = scores.shape[2:]
    ahead = np.arange(columns) - (np.reshape(offset, (-1, 1, 1, 1)) + np.arange(rows)[:, None])
    return (ahead >= (-left if left >= 0 else -np.inf)) & (ahead <= (right if right >= 0 else np.inf))


def hide(scores: Array, visible: Array) -> Array:
    return np.where(visible, scores, scores.dtype.type(-np.inf))


def attention_weights(scores: Array) -> Array:
    """Softmax along the keys. A query that sees none gets weights of zero."""
    scores = scores if scores.dtype == np.float16 else widen(scores)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = scores - np.where(np.isneginf(peak), 0, peak)
    np.exp(weights, out=weights)
    totals = np.maximum(sum_along(weights, -1), 1)
    # The standard rounds a float16 total, which is possible unless there are very many keys.
    weights /= np.where(totals > np.finfo(weights.dtype).max, totals, totals.astype(weights.dtype))
    return weights


def _masked(scores: Array, mask: Array) -> Array:
    missing = scores.shape[3] - mask.shape[-1] if mask.ndim else 0
    if missing > 0:
        fill = np.array(False) if mask.dtype == bool else np.array(-np.inf, scores.dtype)
        mask = np.concatenate([mask.astype(fill.dtype), np.broadcast_to(fill, (*mask.shape[:-1], missing))], -1)
    check_broadcasts_to("attn_mask", mask, scores.shape)
    return hide(scores, mask) if mask.dtype == bool else scores + mask.astype(scores.dtype, copy=False)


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
) -> tuple[Array, Array, Array, Array]:
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    q = split_heads("Q", query, q_num_heads)
    k, v = split_heads("K", key, kv_num_heads), split_heads("V", value, kv_num_heads)
    check_heads(q, k, v)
    k, v = extend_cache(past_key, past_value, k, v)
    products = similarities(q, k, scale)
    capped = soft_cap(products, softcap)
    scores = capped if mask is None else _masked(capped, mask)
    offset: Array | int = 0 if past_key is None else past_key.shape[2]
    if key_lengths is not None:
        if past_key is not None:
            raise invalid_value("nonpad_kv_seqlen cannot be given with past_key")
        check_shape("nonpad_kv_seqlen", check_range("key length", key_lengths, k.shape[2] + 1), len(q))
        offset = key_lengths - q.shape[2]
        scores = hide(scores, np.arange(k.shape[2]) < key_lengths.reshape(-1, 1, 1, 1))
    if is_causal or max(left_window_size, right_window_size) >= 0:
        scores = hide(scores, within_window(scores, offset, left_window_size, 0 if is_causal else right_window_size))
    precise = scores.astype(numpy_type(softmax_precision), copy=False) if softmax_precision else scores
    weights = attention_weights(precise).astype(precise.dtype, copy=False).astype(q.dtype, copy=False)
    y = shared_product(weights, v.astype(q.dtype, copy=False))
    return merge_heads(y) if query.ndim == 3 else y, k, v, (products, capped, scores, weights)[qk_matmul_output_mode]


def _attention_axes(site: AxesSite) -> Flow:
    mask = [0] * (site.ranks[3:4] == [4])
    return Flow([[0], [0], [0], mask, [0], [0], [0]], [[0]] * 4)


def by_head(site: ShapeSite, index: int, heads: int | None) -> Shape:
    """An input of attention as (batch, heads, sequence, head size)."""
    if len(site.shape(index)) != 3:
        return site.shape(index, 4)
    batch, length, hidden = site.shape(index)
    return batch, heads or 0, length, site.divide(hidden, heads or 0, "the hidden size")


def cached_length(site: ShapeSite, key: Shape, value: Shape, past_at: int) -> Dim:
    """The number of keys, with those of the past keys and values in two inputs from `past_at`."""
    site.equal_shapes(key[:3], value[:3], "the key's and the value's shapes")
    if site.has(past_at) != site.has(past_at + 1):
        raise UnknownError
    past = site.shape(past_at, 4)[2] if site.has(past_at) else 0
    site.expect(past_at, *replaced(key, 2, None))
    site.expect(past_at + 1, *replaced(value, 2, past))
    return past + key[2]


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


operator("Attention", kernels={23: attention}, shape=_attention_shape, batch_axes=_attention_axes)


def rotate(x: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Turn pairs from the start of each head by the angles [batch, position, pair]."""
    check_rank("the cosines", cos, 3)
    check_shape("the sines", sin, *cos.shape)
    pairs = cos.shape[2]
    check_broadcasts_to("the cosines", cos, (len(x), x.shape[2], min(pairs, x.shape[3] // 2)))
    if interleaved:
        real, imaginary = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        real, imaginary = slice(pairs), slice(pairs, 2 * pairs)
    y, cos, sin = x.copy(), cos[:, None], sin[:, None]
    y[..., real] = cos * x[..., real] - sin * x[..., imaginary]
    y[..., imaginary] = sin * x[..., real] + cos * x[..., imaginary]
    return y


def angles_at(cos: Array, sin: Array, positions: Array) -> tuple[Array, Array]:
    check_rank("cos_cache", cos, 2)
    check_shape("sin_cache", sin, *cos.shape)
    check_rank("position_ids", check_range("position", positions, len(cos)), 2)
    return cos[positions], sin[positions]


@in_float32
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads("X", x, num_heads)
    if positions is not None:
        cos, sin = angles_at(cos, sin, positions)
    check_shape("the cosines", cos, None, None, (rotary_embedding_dim or heads.shape[3]) // 2)
    y = rotate(heads, cos, sin, interleaved)
    return merge_heads(y) if x.ndim == 3 else y


def _rotary_embedding_axes(site: AxesSite) -> Flow:
    cache = [0] * (site.ranks[1] == 3)
    return Flow([[0], cache, cache, [0]], [[0]])


def _rotary_embedding_shape(site: ShapeSite) -> None:
    batch, _, length, size = by_head(site, 0, site.attribute("num_heads"))
    turned = site.attribute("rotary_embedding_dim") or size
    site.require_nonnegative(size // 2 - turned // 2, "cannot rotate {} of {} elements", turned, size)
    site.expect(1, *[None] * (1 if site.has(3) else 2), turned // 2)
    site.expect(2, *site.shape(1))
    site.broadcast_to(site.shape(3, 2) if site.has(3) else site.shape(1)[:2], (batch, length))
    site.output(site.shape(0), dtype=site.info(0).dtype)


operator(
    "RotaryEmbedding", kernels={23: rotary_embedding}, shape=_rotary_embedding_shape, batch_axes=_rotary_embedding_axes
)
