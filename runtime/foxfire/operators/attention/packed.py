"""The private operator for the tokens of several sequences, end to end along one axis.

Sequence s has the tokens from offsets[s] to offsets[s + 1], and they see only each other. Given a cache, they also see
the past[s] tokens before them, and are written after those, in place. Its token t is in the page pages[s, t // 64].

A page is one row of the cache, and holds all layers. From `cache_offset`, a layer has for each head of keys first the
keys as [size, token] and then the values as [token, padded size], so that products read both as they lie.
"""

import functools
import itertools

import numpy as np

from foxfire.dtypes import Array
from foxfire.limits import PAGE_TOKENS
from foxfire.operators.attention.heads import by_head, check_heads, merge_heads, split_heads
from foxfire.operators.attention.rotary import angles_at, rotate
from foxfire.operators.attention.softmax import Scoring, Sight, attend, attention_weights, weights_beside
from foxfire.operators.kit.arrays import in_float32, invalid_value, mismatch
from foxfire.operators.kit.checks import check_range, check_shape, check_type
from foxfire.operators.kit.shapes import ShapeSite, static
from foxfire.operators.record import PRIVATE, operator
from foxfire.operators.traits import Trait

_LINE_FLOATS = 16


def padded_size(value_size: int) -> int:
    """The floats from one token's values to the next one's."""
    return -(-value_size // _LINE_FLOATS) * _LINE_FLOATS


def layer_floats(kv_heads: int, size: int, value_size: int) -> int:
    """What one layer takes of a page."""
    return kv_heads * PAGE_TOKENS * (size + padded_size(value_size))


class _Layer:
    """One layer's part of a cache. Keys and values come and go as [1, head, token, size]."""

    def __init__(self, cache: Array, offset: int, heads: int, size: int, value_size: int) -> None:
        check_shape("the cache", cache, None, None)
        check_type("the cache", cache, "float32")
        floats = layer_floats(heads, size, value_size)
        if not 0 <= offset <= cache.shape[1] - floats:
            raise mismatch(f"a page of {cache.shape[1]} floats does not hold {floats} from {offset}")
        writable = cache.view()
        writable.flags.writeable = True
        own = writable[:, offset : offset + floats].reshape(len(cache), heads, floats // heads)
        keys, values = np.split(own, [size * PAGE_TOKENS], 2)
        self._keys = keys.reshape(len(cache), heads, size, PAGE_TOKENS).swapaxes(2, 3)
        self._values = values.reshape(len(cache), heads, PAGE_TOKENS, padded_size(value_size))[..., :value_size]

    def write(self, pages: Array, places: Array, k: Array, v: Array) -> None:
        for stored, new in ((self._keys, k), (self._values, v)):
            stored[pages[places // PAGE_TOKENS], :, places % PAGE_TOKENS] = new[0].swapaxes(0, 1)

    def read(self, pages: Array, count: int) -> list[Array]:
        places = np.arange(count)
        where = np.s_[pages[places // PAGE_TOKENS], :, places % PAGE_TOKENS]
        return [stored[where].swapaxes(0, 1)[None] for stored in (self._keys, self._values)]


def _lengths(offsets: Array, tokens: int) -> Array:
    check_shape("offsets", offsets, None)
    lengths = np.diff(check_range("offset", offsets, tokens + 1).astype(np.int64))
    if not offsets.size or offsets[0] != 0 or offsets[-1] != tokens or (lengths < 0).any():
        raise invalid_value(f"offsets must rise from 0 to {tokens}")
    return lengths


def _check_pages(pages: Array, past: Array, lengths: Array, page_count: int) -> None:
    check_shape("pages", pages, len(lengths), None)
    room = pages.shape[1] * PAGE_TOKENS
    ends = check_range("sequence length", check_range("past length", past, room + 1) + lengths, room + 1)
    check_range("page", pages[np.arange(pages.shape[1]) * PAGE_TOKENS < ends[:, None]], page_count)


@in_float32
def packed_attention(
    query: Array,
    key: Array,
    value: Array,
    offsets: Array,
    cache: Array | None = None,
    pages: Array | None = None,
    past: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    sinks: Array | None = None,
    *,
    heads: int,
    kv_heads: int,
    scoring: Scoring,
    interleaved: int = 0,
    cache_offset: int = 0,
) -> Array:
    q, k, v = split_heads("Q", query, heads), split_heads("K", key, kv_heads), split_heads("V", value, kv_heads)
    check_heads(q, k, v)
    check_shape("the keys, split into heads,", k, 1, kv_heads, q.shape[2], None)
    check_shape("sinks", sinks, q.shape[1])
    lengths = _lengths(offsets, q.shape[2])
    if len({each is None for each in (cache, pages, past)}) > 1 or (cos is None) != (sin is None):
        raise invalid_value("a cache needs pages and past, and cos needs sin")
    check_shape("past", past, len(lengths))
    starts = np.zeros_like(lengths) if past is None else past.astype(np.int64)
    places = np.repeat(starts - offsets[:-1], lengths) + np.arange(q.shape[2])
    if cos is not None and sin is not None:
        angles = angles_at(cos, sin, places[None])
        q, k = rotate(q, *angles, interleaved), rotate(k, *angles, interleaved)
    owns = [np.s_[:, :, first:end] for first, end in itertools.pairwise(offsets.tolist())]
    seen = ([k[own], v[own]] for own in owns)
    if cache is not None and pages is not None:
        layer = _Layer(cache, cache_offset, kv_heads, k.shape[3], v.shape[3])
        _check_pages(pages, starts, lengths, len(cache))
        for own, own_pages in zip(owns, pages, strict=True):
            layer.write(own_pages, places[own[2]], k[own], v[own])
        seen = (layer.read(own_pages, end) for own_pages, end in zip(pages, starts + lengths, strict=True))
    weigh = attention_weights if sinks is None else functools.partial(weights_beside, sinks)
    y = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    for own, (keys, values), start in zip(owns, seen, starts, strict=True):
        y[own] = attend(q[own], keys, values, scoring, Sight(start), weigh)
    return merge_heads(y) if query.ndim == 3 else y


def _packed_attention_shape(site: ShapeSite) -> None:
    heads, kv_heads = site.attribute("heads"), site.attribute("kv_heads")
    query, key, value = by_head(site, 0, heads), by_head(site, 1, kv_heads), by_head(site, 2, kv_heads)
    tokens, (size, value_size) = query[2], static([query[3], value[3]])
    site.divide(heads, kv_heads, "the number of heads")
    site.equal_shapes(query, (1, heads, tokens, size), "the query's shape and the packed one")
    site.equal_shapes(key, (1, kv_heads, tokens, size), "the key's shape and the packed one")
    site.equal_shapes(value, (1, kv_heads, tokens, value_size), "the value's shape and the packed one")
    sequences = site.size(site.shape(3, 1)[0] - 1)
    if any(map(site.has, (4, 5, 6))):
        start, floats = site.size(site.attribute("cache_offset", 0)), site.shape(4, 2)[1]
        spare = floats - start - layer_floats(kv_heads, size, value_size)
        site.require_nonnegative(spare, "a page of {} floats does not hold this layer", floats)
        site.equal(site.shape(5, 2)[0], sequences, "the rows of pages and the number of sequences")
        site.equal(site.shape(6, 1)[0], sequences, "the size of past and the number of sequences")
    if site.has(7) or site.has(8):
        _, pairs = site.equal_shapes(site.shape(7, 2), site.shape(8, 2), "the shapes of cos and sin")
        site.require_nonnegative(size // 2 - pairs, "cannot rotate {} pairs of {} elements", pairs, size)
    site.expect(9, heads)
    site.output_like(0, (1, tokens, heads * value_size) if len(site.shape(0)) == 3 else (1, heads, tokens, value_size))


operator(
    "PackedAttention",
    PRIVATE,
    kernels={1: packed_attention},
    attributes={"scoring": Scoring},
    traits=Trait.OPAQUE,
    shape=_packed_attention_shape,
)
