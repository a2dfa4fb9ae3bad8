"""Attention for a span of queries, and for all the heads that share one head of keys.

The keys are taken a segment at a time, and only those that the span can see. For each query a segment gives a *part*:
its highest score, the sum of its weights relative to that, and its weighted values. Parts are then folded in order.
Segments begin at fixed places, and a hidden key adds an exact zero. So a query's result is the same in any span, and
whether one thread takes all its segments or each segment is a chunk of its own, as for one token over a long cache.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.attention.keys import Angles, Heads, LaidOutKeys, PagedKeys, Panel, Segment, copy_row
from foxfire.backends.cpu.codegen.attention.spans import QuerySpan, span_at
from foxfire.backends.cpu.codegen.sweep import Sweep
from foxfire.backends.cpu.codegen.tile import WORD, TileArguments, call_tile
from foxfire.backends.cpu.codegen.vector_math import exp_nonpositive
from foxfire.backends.cpu.machine.builder import Builder, Index, Val
from foxfire.limits import PAGE_TOKENS

SEGMENT_KEYS = 4 * PAGE_TOKENS
# The extra line keeps rows in different cache sets.
SCORE_ROW_BYTES = SEGMENT_KEYS * WORD + 64
# After a part's values come its highest score and its sum of weights, in a line of their own.
PART_TAIL_BYTES = 64


class Layout(NamedTuple):
    """What both steps know. A row is a query in one head, and the heads of a token are in neighbouring rows.

    With more than one of `splits`, each segment is a chunk, which leaves `most_rows` parts in `parts`.
    `totals` is an offset in scratch.
    """

    spans: Any
    kv_heads: Any
    group: Any
    left: Any
    right: Any
    splits: Any
    parts: Any
    most_rows: Any
    value_bytes: Any
    totals: Any
    sinks: Any
    out: Heads
    blind_gives_nan: bool
    zeroes_nan: bool


class Products(NamedTuple):
    """What only the first step needs. `scale` is a float's bits, and the last four are offsets in scratch."""

    queries: Heads
    scale: Any
    angles: Angles | None
    source: LaidOutKeys | PagedKeys
    key_tiles: tuple[Any, ...]
    value_tiles: tuple[Any, ...]
    scores: Sweep
    length: Any
    table: Any
    query_rows: Any
    score_rows: Any
    own_parts: Any


def _shift(k: Builder, peak: Val) -> Val:
    """What is taken from scores before exp. If all are hidden, their weights must come out as zeros."""
    return k.select(peak.eq(-math.inf), 0.0, peak)


def _on_one_scale(k: Builder, first: Val, second: Val) -> tuple[Val, Val, Val]:
    """The higher of two scores, and the weight of each relative to that."""
    peak = k.max(first, second)
    weights = exp_nonpositive(k.vector([first, second]) - _shift(k, peak))
    return peak, weights.shuffle([0]), weights.shuffle([1])


class _Block:
    """The rows of one span and one head of keys, and the running totals of their parts."""

    def __init__(self, k: Builder, scratch: Val, layout: Layout, number: Val) -> None:
        self.k, self.scratch, self.layout = k, scratch, layout
        span_number, self.kv_head = k.unravel(number, (0, layout.kv_heads))
        self.span: QuerySpan = span_at(k, layout.spans, span_number)
        span = self.span
        self.row_count, self.part_bytes = span.count * layout.group, layout.value_bytes + PART_TAIL_BYTES
        self.first_key = k.min(span.key_count, k.max(0, span.place - layout.left))
        self.end_key = k.max(self.first_key, k.min(span.key_count, span.place + span.count + layout.right))
        self.first_segment = self.first_key // SEGMENT_KEYS
        self.end_segment = k.select(self.end_key > self.first_key, (self.end_key - 1) // SEGMENT_KEYS + 1, 0)
        self.totals, self._first_chunk = scratch + layout.totals, number * layout.splits

    def rows(self) -> Iterator[tuple[Val, Val, Val]]:
        """Use in a `for`: each row, with its query's index in the span, and its head."""
        k, group = self.k, self.layout.group
        with k.loop(0, self.span.count) as query, k.loop(0, group) as member:
            yield query * group + member, query, self.kv_head * group + member

    def shared_parts(self, segment: Val) -> Val:
        return self.layout.parts + (self._first_chunk + segment) * self.layout.most_rows * self.part_bytes

    def clear(self) -> None:
        """Make the totals those of no keys."""
        k, tail = self.k, self.layout.value_bytes
        with k.loop(0, self.row_count) as row:
            total = self.totals + row * self.part_bytes
            with k.loop(0, tail, k.lanes * WORD) as column:
                k.store(total + column, k.constant(0, "float", k.lanes))
            k.store(total + tail, k.constant([-math.inf, 0], "float"))

    def fold(self, parts: Val) -> None:
        k, tail = self.k, self.layout.value_bytes
        with k.loop(0, self.row_count) as row:
            total, part = self.totals + row * self.part_bytes, parts + row * self.part_bytes
            peak, old, new = _on_one_scale(k, k.load(total + tail, "float"), k.load(part + tail, "float"))
            k.store(total + tail, peak)

            def add(offset: Val, lanes: int) -> None:
                earlier = k.load(total + offset, "float", lanes) * old
                k.store(total + offset, k.fma(k.load(part + offset, "float", lanes), new, earlier))

            add(tail + WORD, 1)
            with k.loop(0, self.layout.out.size * WORD, k.lanes * WORD) as offset:
                add(offset, k.lanes)

    def finish(self) -> None:
        k, layout, span = self.k, self.layout, self.span
        for row, query, head in self.rows():
            total, out = self.totals + row * self.part_bytes, layout.out.at(span.sequence, head, span.first + query)
            peak, weight = (k.load(total + layout.value_bytes + offset, "float") for offset in (0, WORD))
            share = k.constant(1, "float")
            if layout.sinks is not None:
                _, share, sunk = _on_one_scale(k, peak, k.load(layout.sinks + head * WORD, "float"))
                weight = weight * share + sunk
            # The highest score has a weight of one, so a lower sum means that no key was seen.
            factor = share / (weight if layout.blind_gives_nan else k.max(1.0, weight))
            if layout.zeroes_nan:
                factor = k.select(weight.ne(weight), 0.0, factor)
            copy_row(k, total, out, layout.out.size, factor)


class _Segments:
    """Computes the parts of a block."""

    def __init__(self, block: _Block, products: Products) -> None:
        self.k, self.block, self.products, scratch = block.k, block, products, block.scratch
        k, span = self.k, block.span
        self.query_table, self.scores = scratch + products.table, scratch + products.score_rows
        self.score_table = self.query_table + block.row_count * 8
        queries, scale = products.queries, products.scale.to("i32").bits_as("float")
        for row, query, head in block.rows():
            own = scratch + products.query_rows + row * queries.size * WORD
            copy_row(k, queries.at(span.sequence, head, span.first + query), own, queries.size, scale)
            if products.angles is not None:
                products.angles.rotate(k, own, span.place + query)
            k.store(self.query_table + row * 8, own)
            k.store(self.score_table + row * 8, self.scores + row * SCORE_ROW_BYTES)

    def compute(self, number: Val, parts: Val) -> None:
        k, block, products, width = self.k, self.block, self.products, self.k.target.panel_width
        start = k.max(number * SEGMENT_KEYS, block.first_key - block.first_key % PAGE_TOKENS)
        stop = k.min((number + 1) * SEGMENT_KEYS, block.end_key)
        segment = Segment(block.span, block.kv_head, start, stop)
        with k.loop(start, stop, width) as first:
            panel = products.source.key_panel(k, block.scratch, segment, first)
            out = self.scores + (first - start) * WORD, SCORE_ROW_BYTES
            arguments = self._arguments(self.query_table, 0, products.queries.size, panel, out)
            call_tile(k, products.key_tiles, stop - first, arguments)
        for row, query, head in block.rows():
            self._weigh(row, query, head, start, stop, parts + row * block.part_bytes + block.layout.value_bytes)
        size = block.layout.out.size
        with k.loop(start, stop, PAGE_TOKENS) as first, k.loop(0, size, width) as column:
            count = k.min(PAGE_TOKENS, stop - first)
            panel = products.source.value_panel(k, block.scratch, segment, first, column)
            out = parts + column * WORD, block.part_bytes
            arguments = self._arguments(self.score_table, (first - start) * WORD, count, panel, out)
            call_tile(k, products.value_tiles, size - column, arguments)

    def _arguments(self, table: Val, start: Index, depth: Val, panel: Panel, out: tuple[Val, Index]) -> TileArguments:
        """A product that starts further along its rows adds to what is there."""
        rows = self.block.row_count
        return TileArguments(table, rows, 1, start, depth, panel.address, *out, start, panel.ahead, panel.ahead_bytes)

    def _weigh(self, row: Val, query: Val, head: Val, start: Val, stop: Val, tail: Val) -> None:
        """Turn one row of products into weights, and leave their highest score and their sum at `tail`."""
        k, layout, span = self.k, self.block.layout, self.block.span
        scores, count = self.scores + row * SCORE_ROW_BYTES, stop - start
        number = (span.sequence * layout.kv_heads * layout.group + head) * self.products.length + span.first + query
        self.products.scores.emit(k, number, start, count, scores)
        place = span.place + query - start
        first = k.min(count, k.max(0, place - layout.left))
        seen = (k.max(first, k.min(count, place + layout.right + 1)) - first).to("i32")
        ramp = k.constant(list(range(k.lanes)), "i32") - first.to("i32")
        peaks, sums = (k.variable(k.constant(each, "float", k.lanes)) for each in (-math.inf, 0))
        with k.loop(0, count, k.lanes) as column:
            given = k.load(scores + column * WORD, "float", k.lanes)
            visible = k.select((ramp + column.to("i32")).within(seen), given, -math.inf)
            k.store(scores + column * WORD, visible)
            peaks.set(k.max(visible, peaks.get()))
        peak = peaks.get().fold(k.max)
        shift = _shift(k, peak)
        with k.loop(0, count, k.lanes) as column:
            weights = exp_nonpositive(k.load(scores + column * WORD, "float", k.lanes) - shift)
            k.store(scores + column * WORD, weights)
            sums.set(sums.get() + weights)
        weight = sums.get().fold(lambda left, right: left + right)
        k.store(tail, peak)
        k.store(tail + WORD, weight)
        if layout.zeroes_nan:
            # Only the sum keeps the NaN, for `finish` to find. One among the values must still come through.
            with k.when(weight.ne(weight)):
                k.store(tail, k.constant(0, "float"))
                with k.loop(0, count, k.lanes) as column:
                    k.store(scores + column * WORD, k.constant(0, "float", k.lanes))


def attend(k: Builder, chunk: Val, scratch: Val, *, layout: Layout, products: Products) -> None:
    number, split = k.unravel(chunk, (0, layout.splits))
    block, is_whole = _Block(k, scratch, layout, number), layout.splits.eq(1)
    first = k.select(is_whole, block.first_segment, k.max(block.first_segment, split))
    end = k.select(is_whole, block.end_segment, k.min(block.end_segment, split + 1))
    with k.when(block.row_count.eq(0) | (~is_whole & (first >= end))):
        k.leave()
    segments = _Segments(block, products)
    with k.when(first >= end):
        block.clear()
    with k.loop(first, end) as segment:
        k.leave_if_cancelled()
        # The first part needs no folding: it is the total so far.
        own = k.select(segment.eq(first), block.totals, scratch + products.own_parts)
        segments.compute(segment, k.select(is_whole, own, block.shared_parts(split)))
        with k.when(segment > first):
            block.fold(own)
    with k.when(is_whole):
        block.finish()


def fold_splits(k: Builder, chunk: Val, scratch: Val, *, layout: Layout) -> None:
    block = _Block(k, scratch, layout, chunk)
    block.clear()
    with k.loop(block.first_segment, block.end_segment) as segment:
        block.fold(block.shared_parts(segment))
    block.finish()
