"""Attention whose scores and probabilities pass through subgraphs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.operators.attention.heads import check_heads
from foxfire.operators.attention.softmax import attention_weights, shared_product, similarities
from foxfire.operators.kit.checks import check_shape
from foxfire.operators.record import PREVIEW, operator

Modifier = Callable[[Array], list[Any]] | None


def _modified(name: str, modifier: Modifier, x: Array) -> Array:
    if modifier is None:
        return x
    (y,) = modifier(x)
    check_shape(f"the output of {name}", y, *x.shape)
    return y.astype(x.dtype, copy=False)


def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    prob_mod: Modifier = None,
    scale: float | None = None,
    score_mod: Modifier = None,
    softmax_precision: int = 0,
) -> Array:
    check_heads(q, k, v)
    dtype = numpy_type(softmax_precision or (11 if q.dtype == np.float64 else 1))
    scores = _modified("score_mod", score_mod, similarities(q, k, scale).astype(dtype, copy=False))
    weights = _modified("prob_mod", prob_mod, attention_weights(scores).astype(dtype, copy=False))
    return shared_product(weights, v.astype(dtype, copy=False)).astype(q.dtype, copy=False)


operator("FlexAttention", PREVIEW, kernels={1: flex_attention})
