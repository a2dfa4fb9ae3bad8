"""Rotary positions, in the standard's form and in com.microsoft's."""

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.attention.heads import by_head, merge_heads, split_heads
from foxfire.operators.kit.arrays import in_float32
from foxfire.operators.kit.axes import AxesSite, Flow
from foxfire.operators.kit.checks import check_broadcasts_to, check_range, check_rank, check_shape
from foxfire.operators.kit.shapes import ShapeSite, require_scalars
from foxfire.operators.record import MICROSOFT, operator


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
    cache, tokens = [0, 1] * (site.ranks[1] == 3), _token_axes(site)
    return Flow([tokens, cache, cache, [0, 1]], [tokens])


def _token_axes(site: AxesSite) -> list[int | None]:
    return [0, 1] if site.rank == 3 else [0, None, 1]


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


def token_positions(positions: Array, length: int) -> Array:
    """A single number is the position of the first token."""
    return positions.reshape(1, 1) + np.arange(length) if positions.size == 1 else positions


@in_float32
def rotary_embedding_from_offset(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    check_rank("cos_cache", cos, 2)
    heads = split_heads("input", x, num_heads or x.shape[-1] // max(2 * cos.shape[1], 1))
    cos, sin = angles_at(cos, sin, token_positions(positions, heads.shape[2]))
    pairs = slice(rotary_embedding_dim // 2 or None)
    y = rotate(heads, cos[..., pairs], sin[..., pairs], interleaved)
    return merge_heads(y) if x.ndim == 3 else y


def _from_offset_axes(site: AxesSite) -> Flow:
    """A single position does not broadcast, but counts on."""
    tokens = _token_axes(site) if site.dims[1] == (site.result[0], site.result[-2]) else []
    return Flow([tokens, [0, 1] if tokens else []], [tokens])


def _from_offset_shape(site: ShapeSite) -> None:
    shape, (_, pairs) = site.shape(0, min_rank=3), site.shape(2, 2)
    site.output_like(0, shape)
    site.expect(3, *site.shape(2))
    heads = site.attribute("num_heads") or shape[-1] // (2 * pairs)
    if len(shape) == 3 and not isinstance(heads, int):
        return site.mark_incomplete()
    batch, _, length, size = by_head(site, 0, heads)  # type: ignore[arg-type]
    turned = site.attribute("rotary_embedding_dim", 0) // 2 or pairs
    site.assume_nonnegative(pairs - turned, "the caches hold {} of {} angles", pairs, turned)
    site.assume_nonnegative(size // 2 - turned, "cannot rotate {} pairs of {} elements", turned, size)
    if len(site.shape(1)) == 2:
        site.broadcast_to(site.shape(1), (batch, length))
    else:
        require_scalars(site, 1)


operator(
    "RotaryEmbedding",
    MICROSOFT,
    kernels={1: rotary_embedding_from_offset},
    shape=_from_offset_shape,
    batch_axes=_from_offset_axes,
)
