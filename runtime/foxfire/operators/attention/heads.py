"""Queries, keys and values by head, and with their past: as arrays, and as shapes."""

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, compile_dims, symbols_of
from foxfire.operators.kit.arrays import invalid_value, mismatch
from foxfire.operators.kit.checks import check_rank, check_shape
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, replaced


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


def by_head(site: ShapeSite, index: int, heads: int | None) -> Shape:
    """An input of attention as (batch, heads, sequence, head size)."""
    if len(site.shape(index)) != 3:
        return site.shape(index, 4)
    batch, length, hidden = site.shape(index)
    return batch, heads or 0, length, site.divide(hidden, heads or 0, "the hidden size")


def likely_heads(dim: Dim) -> Dim:
    """The number that a count of heads is if the inputs agree on their batch, which the caller must then check.

    An exporter may reshape to [batch, length, -1, size] with the batch of another input, and leave 4 * a // b.
    """
    symbols = list(symbols_of(dim))
    evaluate = compile_dims([dim], symbols)
    (first,), (second,) = (evaluate([size] * len(symbols)) for size in (61, 1009))
    return first if first == second else dim


def cached_length(site: ShapeSite, key: Shape, value: Shape, past_at: int) -> Dim:
    """The number of keys, with those of the past keys and values in two inputs from `past_at`."""
    site.equal_shapes(key[:3], value[:3], "the key's and the value's shapes")
    if site.has(past_at) != site.has(past_at + 1):
        raise UnknownError
    past = site.shape(past_at, 4)[2] if site.has(past_at) else 0
    site.expect(past_at, *replaced(key, 2, None))
    site.expect(past_at + 1, *replaced(value, 2, past))
    return past + key[2]
