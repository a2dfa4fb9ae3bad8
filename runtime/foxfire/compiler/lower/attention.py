"""Lowers the private attention operators to the one primitive, for any backend that can emit it."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from foxfire.compiler.ir.attention import Attention, Batched, Packed, PagedCache, Rotary
from foxfire.compiler.ir.terms import Term, apply, load, source, where
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import SINGLE, LoweringSite, Standalone, require
from foxfire.compiler.lower.table import Lowerings
from foxfire.graph.symbolic import Dim
from foxfire.operators.attention.batched import FIRST_MASK
from foxfire.operators.attention.heads import likely_heads
from foxfire.operators.record import PRIVATE

Emit = TypeVar("Emit", bound=Callable[[Any, Attention], None])
_HEADS_SECOND = (0, 2, 1, 3)
_INDICES = ("int32", "int64")


class Abilities(NamedTuple):
    """What a backend's attention takes. One that `rounds` computes float32 in less precision where the emitter may."""

    has_pages: bool = True
    keeps_float16: bool = False
    rounds: bool = False
    max_head_size: int | None = None


_PLAIN = Abilities()


def emits_attention(lowerings: Lowerings, abilities: Abilities = _PLAIN) -> Callable[[Emit], Emit]:
    """Register a backend's function of its emitter and an Attention."""

    def register(emit: Emit) -> Emit:
        lowerings.lowers("BatchedAttention", domain=PRIVATE)(functools.partial(_batched, emit, abilities))
        lowerings.lowers("PackedAttention", domain=PRIVATE)(functools.partial(_packed, emit, abilities))
        return emit

    return register


def _along(site: LoweringSite, index: int, dtype: str) -> View:
    return site.emitter.along(site.view(index), -1, dtype)


def _optional(site: LoweringSite, index: int, dtype: str) -> View | None:
    return _along(site, index, dtype) if site.has(index) else None


def _by_head(view: View, heads: Dim) -> View:
    """The node's guards make sure that there are so many heads."""
    return (
        view.slice(1, 0, heads)
        if view.rank == 4
        else view.split(2, heads, view.shape[2] // heads).permute(_HEADS_SECOND)
    )


def _require_sizes(abilities: Abilities, *sizes: Dim) -> None:
    if (most := abilities.max_head_size) is not None:
        require(all(isinstance(size, int) and size <= most for size in sizes), f"heads of at most {most} elements")


def _parts(abilities: Abilities, site: LoweringSite, counts: Iterable[Dim]) -> list[View]:
    """The queries, keys and values, with so many heads each."""
    is_narrow = abilities.keeps_float16 and {site.dtype(index) for index in range(3)} == {"float16"}
    if abilities.rounds and site.emitter.may_round and not is_narrow:
        site.emitter.rounded_nodes.append(site.node)
    dtype = "float16" if is_narrow else "float32"
    return [_by_head(_along(site, index, dtype), heads) for index, heads in enumerate(counts)]


def _scores(site: LoweringSite, masks: range) -> Term:
    scores, limit = source("float32"), site.attribute("softcap", 0)
    if limit > 0:
        scores = apply("tanh", scores / limit) * limit
    for mask in map(site.term, masks):
        scores = where(mask, scores, -math.inf) if mask.dtype == "bool" else scores + mask.cast("float32")
    return scores


def _emit(
    emit: Callable[[Any, Attention], None],
    site: LoweringSite,
    parts: list[View],
    sequences: Batched | Packed,
    sinks: View | None,
    masks: range = range(0),
) -> list[View]:
    queries, keys, values = parts
    batch, heads, length, size = queries.shape
    assert isinstance(size, int)
    # With the heads of a token side by side, joining them copies nothing.
    out = View.fresh(queries.dtype, (batch, heads, length, values.shape[3]), _HEADS_SECOND)
    left, right = (reach if (reach := site.attribute(side, -1)) >= 0 else None for side in ("left", "right"))
    attention = Attention(
        queries,
        keys,
        values,
        out,
        sequences,
        site.attribute("scale", 1 / math.sqrt(max(size, 1))),
        _scores(site, masks),
        left,
        right,
        sinks,
        bool(site.attribute("blind_gives_nan")),
        bool(site.attribute("zeroes_nan")),
    )
    emit(site.emitter, attention)
    if site.out_dtype != out.dtype:
        out = site.emitter.compute(load(out).cast(site.out_dtype), out.shape, _HEADS_SECOND)
    return [out if len(site.out_shape) == 4 else site.emitter.reshape(out.permute(_HEADS_SECOND), site.out_shape)]


def _batched(emit: Callable[[Any, Attention], None], abilities: Abilities, site: LoweringSite) -> Standalone:
    site.require_types(SINGLE, 0, 1, 2, 5)
    site.require_types(_INDICES, 3, 4)
    require(isinstance(site.shape(0)[3], int), "a known size of head")
    _require_sizes(abilities, site.shape(0)[3], site.shape(2)[3])

    def views() -> list[View]:
        starts = _optional(site, 3, "int64")
        sequences = Batched(starts and starts.broadcast_to(site.shape(0)[:1]), _optional(site, 4, "int64"))
        counts = site.out_shape[1], *[likely_heads(site.shape(1)[1])] * 2
        parts = _parts(abilities, site, counts)
        masks = range(FIRST_MASK, len(site.node.inputs))
        return _emit(emit, site, parts, sequences, _optional(site, 5, "float32"), masks)

    return Standalone(views)


def _packed(emit: Callable[[Any, Attention], None], abilities: Abilities, site: LoweringSite) -> Standalone:
    site.require_types(SINGLE, 0, 1, 2, 7, 8, 9)
    site.require_types(_INDICES, 3, 5, 6)
    site.require_types(("float32",), 4)
    require(site.has(4) or not site.has(7), "a cache for the rotated keys")
    require(abilities.has_pages or not site.has(4), "keys that are not in pages")
    counts = [site.attribute(name) for name in ("heads", "kv_heads", "kv_heads")]
    shapes = zip(map(site.shape, range(3)), counts, strict=True)
    _require_sizes(abilities, *(shape[3] if len(shape) == 4 else shape[2] // heads for shape, heads in shapes))

    def views() -> list[View]:
        cache = rotary = None
        if site.has(4):
            memory, start = site.view(4), site.attribute("cache_offset", 0)
            assert memory.is_dense
            own = memory.slice(1, start, memory.shape[1] - start)
            cache = PagedCache(own, _along(site, 5, "int64"), _along(site, 6, "int64"))
        if site.has(7):
            rotary = Rotary(_along(site, 7, "float32"), _along(site, 8, "float32"), bool(site.attribute("interleaved")))
        parts = _parts(abilities, site, counts)
        sequences = Packed(_along(site, 3, "int64"), cache, rotary)
        return _emit(emit, site, parts, sequences, _optional(site, 9, "float32"))

    return Standalone(views)
