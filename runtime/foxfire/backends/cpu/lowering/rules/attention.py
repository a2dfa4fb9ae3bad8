"""The attention primitive as steps: cut the queries into spans, append to the cache, attend, and fold the splits."""

import numpy as np

from foxfire.backends.cpu.codegen.attention import blocks
from foxfire.backends.cpu.codegen.attention.keys import (
    Angles,
    Heads,
    LaidOutKeys,
    PagedKeys,
    append_to_pages,
    append_to_past,
)
from foxfire.backends.cpu.codegen.attention.spans import SPAN_WORDS, PageTable, cut_batch, cut_packed
from foxfire.backends.cpu.codegen.panels import PACK
from foxfire.backends.cpu.codegen.tile import TILE_ROWS, WORD, tile_routines
from foxfire.backends.cpu.lowering.emitter import CpuEmitter, Scratch, make_sweep
from foxfire.backends.cpu.lowering.site import CPU_LOWERINGS, CpuSite, lowers
from foxfire.compiler.ir.attention import Attention, Batched, Packed, PagedCache, Rotary
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.attention import emits_attention
from foxfire.compiler.lower.site import Standalone
from foxfire.graph.symbolic import Dim, ceil_div, if_zero, maximum, minimum
from foxfire.limits import PAGE_TOKENS
from foxfire.operators.attention.packed import padded_size
from foxfire.operators.record import PRIVATE

# Rows that meet each panel of keys. A span computes all that any of its queries sees, so under a window it is shorter.
_MOST_ROWS = 22 * TILE_ROWS
_MOST_WINDOWED_ROWS = 12 * TILE_ROWS
# With fewer blocks than this for each thread, their keys are split too.
_BLOCKS_PER_THREAD = 4
# Further than any key, and far from overflow.
_ANY_REACH = 1 << 48


def _heads(view: View, is_packed: bool = False) -> Heads:
    return Heads(view.address, 0 if is_packed else view.strides[0], view.strides[1], view.strides[2], view.shape[3])


def _fixed(dim: Dim) -> int:
    assert isinstance(dim, int)
    return dim


def _page_table(cache: PagedCache) -> PageTable:
    return PageTable(cache.pages.address, cache.pages.strides[0], cache.pages.shape[1], cache.memory.shape[0])


def _angles(rotary: Rotary | None) -> Angles | None:
    if rotary is None:
        return None
    cos, sin = rotary.cos, rotary.sin
    return Angles(cos.address, sin.address, cos.strides[0], sin.strides[0], cos.shape[1], rotary.interleaved)


def _cut_batch(emitter: CpuEmitter, attention: Attention, rows: Batched, most: Dim) -> View:
    batch, _, length, _ = attention.queries.shape
    spans = View.fresh("int64", (batch * ceil_div(length, most), SPAN_WORDS))
    sizes = {"most": most, "batch": batch, "length": length, "key_count": attention.keys.shape[2]}
    starts, ends = rows.starts and (rows.starts.address, rows.starts.strides[0]), rows.ends and rows.ends.address
    emitter.step(cut_batch, spans, 1, 0, spans=spans.address, starts=starts, ends=ends, **sizes)
    return spans


def _cut_packed(emitter: CpuEmitter, attention: Attention, packed: Packed, most: Dim) -> View:
    tokens, sequences = attention.queries.shape[2], packed.offsets.shape[0] - 1
    spans = View.fresh("int64", (maximum(1, minimum(tokens, tokens // most + sequences)), SPAN_WORDS))
    emitter.step(
        cut_packed,
        spans,
        1,
        0,
        spans=spans.address,
        span_count=spans.shape[0],
        most=most,
        offsets=packed.offsets.address,
        sequences=sequences,
        tokens=tokens,
        table=packed.cache and _page_table(packed.cache),
        past=packed.cache and packed.cache.past.address,
        angle_count=packed.rotary and packed.rotary.cos.shape[0],
    )
    return spans


def _append(
    emitter: CpuEmitter, attention: Attention, cache: PagedCache, spans: View, angles: Angles | None
) -> PagedKeys:
    (_, kv_heads, _, size), memory = attention.keys.shape, cache.memory
    value_bytes = padded_size(_fixed(attention.values.shape[3])) * WORD
    paged = PagedKeys(memory.address, memory.strides[0], _page_table(cache), size, value_bytes)
    new = {"keys": _heads(attention.keys, True), "values": _heads(attention.values, True), "angles": angles}
    chunks = spans.shape[0] * kv_heads
    emitter.step(
        append_to_pages, memory, chunks, size * WORD, spans=spans.address, kv_heads=kv_heads, cache=paged, **new
    )
    emitter.also_writes(spans)  # The cache is no result of the graph, so nothing else would keep this step.
    return paged


def _reach(keys: int | None) -> int:
    return _ANY_REACH if keys is None else min(keys, _ANY_REACH)


def _splits(threads: int, block_count: Dim, most_keys: Dim) -> Dim:
    if threads == 1:
        return 1
    lacking = maximum(threads * _BLOCKS_PER_THREAD - block_count, 0)
    return if_zero(lacking, 1, maximum(1, ceil_div(most_keys, blocks.SEGMENT_KEYS)))


@emits_attention(CPU_LOWERINGS)
def emit_attention(emitter: CpuEmitter, attention: Attention) -> None:
    target, sequences, out = emitter.target, attention.sequences, attention.out
    (_, _, length, size), (_, kv_heads, most_keys, value_size) = attention.queries.shape, attention.values.shape
    is_packed, value_bytes = isinstance(sequences, Packed), padded_size(_fixed(value_size)) * WORD
    rows = _MOST_ROWS if attention.left is None and attention.right is None else _MOST_WINDOWED_ROWS
    most_queries = maximum(1, minimum(length, rows // attention.group))
    cache = angles = None
    if isinstance(sequences, Packed):
        spans, cache = _cut_packed(emitter, attention, sequences, most_queries), sequences.cache
        angles = _angles(sequences.rotary)
    else:
        spans = _cut_batch(emitter, attention, sequences, most_queries)

    scratch = Scratch()
    source: LaidOutKeys | PagedKeys
    if cache is None:
        work = scratch.take(maximum(size, PAGE_TOKENS) * target.panel_width * WORD)
        source = LaidOutKeys(_heads(attention.keys, is_packed), _heads(attention.values, is_packed), PACK, work)
    else:
        source, most_keys = _append(emitter, attention, cache, spans, angles), cache.pages.shape[1] * PAGE_TOKENS

    block_count, most_rows = spans.shape[0] * kv_heads, most_queries * attention.group
    splits = _splits(emitter.threads, block_count, most_keys)
    parts_bytes = most_rows * (value_bytes + blocks.PART_TAIL_BYTES)
    split_blocks = if_zero(splits - 1, 0, block_count)
    parts = View.fresh("uint8", (split_blocks, splits, parts_bytes))
    layout = blocks.Layout(
        spans=spans.address,
        kv_heads=kv_heads,
        group=attention.group,
        left=_reach(attention.left),
        right=_reach(attention.right),
        splits=splits,
        parts=parts.address,
        most_rows=most_rows,
        value_bytes=value_bytes,
        totals=scratch.take(parts_bytes),
        sinks=attention.sinks and attention.sinks.address,
        out=_heads(out, is_packed),
        blind_gives_nan=attention.blind_gives_nan,
        zeroes_nan=attention.zeroes_nan,
    )
    scores = make_sweep(attention.scores, (*out.shape[:3], most_keys), None, target.lanes)
    products = blocks.Products(
        queries=_heads(attention.queries, is_packed),
        scale=int(np.float32(attention.scale).view(np.int32)),
        angles=angles,
        source=source,
        key_tiles=tile_routines(target, 1, None, PAGE_TOKENS * WORD if cache else None),
        value_tiles=tile_routines(target, 1, value_size, value_bytes if cache else None),
        scores=scores._replace(even=False),  # A span's keys end anywhere.
        length=length,
        table=scratch.take(2 * most_rows * 8),
        query_rows=scratch.take(most_rows * size * WORD),
        score_rows=scratch.take(most_rows * blocks.SCORE_ROW_BYTES),
        own_parts=scratch.take(parts_bytes),
    )
    emitter.step(blocks.attend, out, block_count * splits, scratch.size, layout=layout, products=products)
    if splits != 1:
        emitter.also_writes(parts)
        emitter.step(blocks.fold_splits, out, split_blocks, scratch.size, layout=layout)


@lowers("AppendCache", domain=PRIVATE)
def append_cache(site: CpuSite) -> Standalone:
    site.require_types(("float32",), 0, 1)
    site.require_types(("int32", "int64"), 2)
    (total,) = site.shapes[site.input(3)].contents or ()

    def emit() -> list[View]:
        emitter, out = site.emitter, View.fresh("float32", site.out_shape)
        batch, heads, room, _ = out.shape
        last_keys = emitter.along(emitter.reshape(site.view(2), (batch,)), 0, "int64")
        emitter.step(
            append_to_past,
            out,
            batch * heads,
            0,
            past=_heads(emitter.along(site.view(0), 3, "float32")) if site.has(0) else None,
            new=_heads(emitter.along(site.view(1), 3, "float32")),
            out=_heads(out),
            heads=heads,
            last_keys=last_keys.address,
            length=site.shape(1)[2],
            total=total,
            capacity=site.shape(0)[2] if site.has(0) else 0,
            room=room,
        )
        return [out]

    return Standalone(emit)
