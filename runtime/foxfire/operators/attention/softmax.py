"""The arithmetic that all dialects share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.kit.arrays import full, widen
from foxfire.operators.kit.checks import check_broadcasts_to
from foxfire.operators.kit.sums import sum_along
from foxfire.operators.numeric.linalg import matmul

_BLOCK_SCORES = 1 << 20
# With fewer, reading the keys would take longer than multiplying them.
_LEAST_BLOCK_ROWS = 16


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


@dataclass(frozen=True)
class Scoring:
    """How products become scores. A query sees `left` keys before its own place and `right` after; -1 is all."""

    scale: float | None = None
    softcap: float = 0.0
    left: int = -1
    right: int = -1
    # As under PyTorch's guard after Softmax, a query whose weights would be NaN gets weights of zero.
    zeroes_nan: int = 0


@dataclass(frozen=True)
class Sight:
    """Which keys count. A sequence's first query stands at its entry of `starts`, and its keys stop at that of `ends`.

    `masks` broadcast to the scores. A bool one hides the keys where it is false, and any other is added.
    """

    starts: Array | int = 0
    ends: Array | None = None
    masks: Sequence[Array] = ()


def _visible_keys(scoring: Scoring, sight: Sight, rows: range, key_count: int) -> range:
    """Those that any of these queries may see."""
    starts, first, end = np.asarray(sight.starts), 0, key_count
    if sight.ends is not None:
        end = int(sight.ends.max(initial=0))
    if scoring.left >= 0 and starts.size:
        first = max(int(starts.min()) + rows.start - scoring.left, 0)
    if scoring.right >= 0 and starts.size:
        end = min(int(starts.max()) + rows.stop + scoring.right, end)
    return range(first, max(first, end))


def _masked(scores: Array, scoring: Scoring, sight: Sight, rows: range, keys: range) -> Array:
    hidden = scores.dtype.type(-np.inf)
    for mask in sight.masks:
        part = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        part = part if part.shape[2] == 1 else part[:, :, rows.start : rows.stop]
        part = part if part.shape[3] == 1 else part[..., keys.start : keys.stop]
        scores = np.where(part, scores, hidden) if part.dtype == bool else scores + part.astype(scores.dtype)
    places = np.arange(keys.start, keys.stop)
    own = np.reshape(sight.starts, (-1, 1, 1, 1)) + np.arange(rows.start, rows.stop)[:, None]
    visible = np.True_ if sight.ends is None else places < sight.ends.reshape(-1, 1, 1, 1)
    if scoring.left >= 0:
        visible = visible & (own - places <= scoring.left)
    if scoring.right >= 0:
        visible = visible & (places - own <= scoring.right)
    return scores if visible.all() else np.where(visible, scores, hidden)


def all_scores(q: Array, k: Array, scoring: Scoring, sight: Sight) -> tuple[Array, Array, Array]:
    """The whole matrix, for a node that outputs it: as products, capped, and masked."""
    products = similarities(q, k, scoring.scale)
    capped = soft_cap(products, scoring.softcap)
    return products, capped, _masked(capped, scoring, sight, range(q.shape[2]), range(k.shape[2]))


def weights_beside(sinks: Array, scores: Array) -> Array:
    """Softmax with one more key for each head, which takes weight and has no value."""
    logits = np.broadcast_to(sinks.astype(scores.dtype)[:, None, None], (*scores.shape[:3], 1))
    return attention_weights(np.concatenate([scores, logits], 3))[..., :-1]


def attend(
    q: Array, k: Array, v: Array, scoring: Scoring, sight: Sight, weigh: Callable[[Array], Array] = attention_weights
) -> Array:
    """All are [batch, head, position, size]. It takes a few queries at a time, so its memory is linear in length."""
    batch, heads, length, _ = q.shape
    for mask in sight.masks:
        check_broadcasts_to("a mask", mask, (batch, heads, length, k.shape[2]))
    y = full((batch, heads, length, v.shape[3]), 0, q.dtype)
    step = max(_BLOCK_SCORES // max(batch * heads * k.shape[2], 1), _LEAST_BLOCK_ROWS)
    for first in range(0, length if y.size else 0, step):
        rows = range(first, min(first + step, length))
        keys = _visible_keys(scoring, sight, rows, k.shape[2])
        own, seen = np.s_[:, :, rows.start : rows.stop], np.s_[:, :, keys.start : keys.stop]
        scores = soft_cap(similarities(q[own], k[seen], scoring.scale), scoring.softcap)
        weights = weigh(_masked(scores, scoring, sight, rows, keys)).astype(q.dtype, copy=False)
        if scoring.zeroes_nan:
            weights = np.where(np.isnan(weights), 0, weights)
        y[own] = shared_product(weights, v[seen].astype(q.dtype, copy=False))
    return y
