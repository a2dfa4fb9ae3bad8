"""The private operator to which each dialect is rewritten: attention over keys that already include their past."""

import functools

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import if_zero
from foxfire.operators.attention.heads import check_heads, likely_heads
from foxfire.operators.attention.softmax import Scoring, Sight, attend, attention_weights, weights_beside
from foxfire.operators.kit.arrays import in_float32
from foxfire.operators.kit.axes import AxesSite, Flow, aligned
from foxfire.operators.kit.checks import check_range, check_shape
from foxfire.operators.kit.shapes import ShapeSite, static
from foxfire.operators.record import PRIVATE, operator

FIRST_MASK = 6


def _plain_softmax(scores: Array) -> Array:
    return np.where(np.isneginf(scores).all(-1, keepdims=True), np.nan, attention_weights(scores))


@in_float32
def batched_attention(
    q: Array,
    k: Array,
    v: Array,
    starts: Array | None = None,
    ends: Array | None = None,
    sinks: Array | None = None,
    *masks: Array,
    scoring: Scoring,
    blind_gives_nan: int = 0,
) -> Array:
    """All are [batch, head, position, size], and `Sight` explains the rest. One start may stand for all.

    A query whose keys are all hidden gives zeros, or with `blind_gives_nan` does as Softmax does.
    """
    check_heads(q, k, v)
    check_shape("the queries' starts", starts, 1 if starts is not None and starts.size == 1 else len(q))
    check_shape("the keys' ends", ends, len(q))
    check_shape("sinks", sinks, q.shape[1])
    if ends is not None:
        check_range("key length", ends, k.shape[2] + 1)
    weigh = _plain_softmax if blind_gives_nan else attention_weights
    sight = Sight(0 if starts is None else starts, ends, masks)
    return attend(q, k, v, scoring, sight, weigh if sinks is None else functools.partial(weights_beside, sinks))


def _batched_attention_shape(site: ShapeSite) -> None:
    """All is assumed: where that fails, the model as it was written either broadcasts or names the fault.

    The assumptions are mild, so that picks move through the node, which goes on checking them.
    """
    (batch, given_heads, length, size), key, value = (site.shape(index, 4) for index in range(3))
    heads, kv_heads, size, _ = static([likely_heads(given_heads), likely_heads(key[1]), size, value[3]])
    site.assume_equal(given_heads, heads, "the query's heads and their likely number")
    site.divide(heads, kv_heads, "the number of heads")
    wanted = {1: (batch, kv_heads, key[2], size), 2: (batch, kv_heads, key[2], value[3]), 4: (batch,), 5: (heads,)}
    for index in filter(site.has, wanted):
        for dim, full in zip(site.shape(index, len(wanted[index])), wanted[index], strict=True):
            site.assume_zero(dim - full, f"input {index} has a size of {{}}, and needs {{}}", dim, full, mild=True)
    masks = range(FIRST_MASK, len(site.inputs))
    spread = {3: (batch,)} | dict.fromkeys(masks, (batch, heads, length, key[2]))
    for index in filter(site.has, spread):
        if len(site.shape(index)) > len(spread[index]):
            site.refuse(f"input {index} has too many axes")
        for dim, full in zip(reversed(site.shape(index)), reversed(spread[index]), strict=False):
            site.assume_zero(if_zero(dim - 1, 0, dim - full), "cannot broadcast {} to {}", dim, full, mild=True)
    site.output_like(0, (batch, heads, length, value[3]))


def _batched_attention_axes(site: AxesSite) -> Flow:
    """Without a window, a query's result does not depend on its place."""
    has_window = any(site.node.attributes.get_int(side, -1) >= 0 for side in ("left", "right"))
    rows = ["batch", None, None if has_window else "queries", None]
    masks = [aligned(rows, rank) for rank in site.ranks[FIRST_MASK:]]
    return Flow([rows, *[["batch"]] * 4, (), *masks], [rows])


operator(
    "BatchedAttention",
    PRIVATE,
    kernels={1: batched_attention},
    attributes={"scoring": Scoring},
    shape=_batched_attention_shape,
    batch_axes=_batched_attention_axes,
)
