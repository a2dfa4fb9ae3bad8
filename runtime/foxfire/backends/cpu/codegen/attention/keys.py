"""Where keys and values are, how the tile reads them, and the kernels that append them to a cache.

Both forms give a panel of keys as [size][keys], and one of values as [keys][columns]. A panel lies within one page.
"""

from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.attention.spans import PageTable, QuerySpan, check_at_most, span_at
from foxfire.backends.cpu.codegen.strips import columns
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.machine.builder import Builder, Index, Val
from foxfire.compiler.ir.faults import Fault
from foxfire.limits import PAGE_TOKENS


class Heads(NamedTuple):
    """A tensor [sequence, head, token, size], with strides in bytes."""

    address: Any
    sequence_stride: Any
    head_stride: Any
    token_stride: Any
    size: Any

    def at(self, sequence: Val, head: Val, token: Index) -> Val:
        return self.address + (sequence * self.sequence_stride + head * self.head_stride + self.token_stride * token)


class Angles(NamedTuple):
    cos: Any
    sin: Any
    cos_stride: Any
    sin_stride: Any
    pairs: Any
    interleaved: bool

    def rotate(self, k: Builder, row: Val, place: Val) -> None:
        """In place."""
        cos_row, sin_row = self.cos + place * self.cos_stride, self.sin + place * self.sin_stride
        if self.interleaved:
            with k.loop(0, self.pairs) as pair:
                _turn(k, row + pair * 8, row + pair * 8 + WORD, cos_row + pair * WORD, sin_row + pair * WORD, 1)
            return
        for pair, lanes in columns(k, 0, self.pairs, False):
            at = pair * WORD
            _turn(k, row + at, row + at + self.pairs * WORD, cos_row + at, sin_row + at, lanes)


def _turn(k: Builder, real_at: Val, imaginary_at: Val, cos_at: Val, sin_at: Val, lanes: int) -> None:
    real, imaginary, cos, sin = (k.load(each, "float", lanes) for each in (real_at, imaginary_at, cos_at, sin_at))
    k.store(real_at, cos * real - sin * imaginary)
    k.store(imaginary_at, sin * real + cos * imaginary)


def copy_row(k: Builder, source: Val, target: Val, size: Val, factor: Val | None = None) -> None:
    for column, lanes in columns(k, 0, size, False):
        numbers = k.load(source + column * WORD, "float", lanes)
        k.store(target + column * WORD, numbers if factor is None else numbers * factor)


class Panel(NamedTuple):
    """What the tile reads now, and the memory that it should meanwhile fetch, at so many bytes for a step."""

    address: Val
    ahead: Val
    ahead_bytes: Index


class Segment(NamedTuple):
    """The keys from `start` to `stop` of a span's sequence, in one head. `start` is the first of a page."""

    span: QuerySpan
    head: Val
    start: Val
    stop: Val


class LaidOutKeys(NamedTuple):
    """Tensors with a token's elements side by side. Each panel is copied, into the scratch at the offset `work`."""

    keys: Heads
    values: Heads
    pack: Any
    work: Any

    def key_panel(self, k: Builder, scratch: Val, segment: Segment, first: Val) -> Panel:
        width, keys, work = k.target.panel_width, self.keys, scratch + self.work
        source = keys.at(segment.span.sequence, segment.head, segment.span.first_key + first)
        k.call(self.pack, source, WORD, keys.token_stride, k.min(width, segment.stop - first), keys.size, work)
        pace = k.select(keys.token_stride.eq(keys.size * WORD), width * WORD, 0)
        return Panel(work, source + keys.token_stride * width, pace)

    def value_panel(self, k: Builder, scratch: Val, segment: Segment, first: Val, column: Val) -> Panel:
        values, work = self.values, scratch + self.work
        source = values.at(segment.span.sequence, segment.head, segment.span.first_key + first)
        taken, count = k.min(k.target.panel_width, values.size - column), k.min(PAGE_TOKENS, segment.stop - first)
        k.call(self.pack, source + column * WORD, values.token_stride, WORD, taken, count, work)
        pace = k.select(values.token_stride.eq(values.size * WORD), taken * WORD, 0)
        return Panel(work, source + (values.token_stride + column * WORD) * PAGE_TOKENS, pace)


class PagedKeys(NamedTuple):
    """A cache, which the tile reads as it lies. In a head's part of a page the values follow `size` rows of keys.

    Each panel fetches the one that is read a page later: a segment's keys, then its values, then the next one's keys.
    """

    address: Any
    page_bytes: Any
    table: PageTable
    size: Any
    value_bytes: Any

    def keys_at(self, k: Builder, span: QuerySpan, head: Val, token: Val) -> Val:
        """The head's part of the page that holds this token, or of the sequence's last page."""
        page = self.table.page(k, span.sequence, k.min(token, span.key_count - 1) // PAGE_TOKENS)
        return self.address + page * self.page_bytes + head * (self.size * WORD + self.value_bytes) * PAGE_TOKENS

    def values_at(self, k: Builder, span: QuerySpan, head: Val, token: Val) -> Val:
        return self.keys_at(k, span, head, token) + self.size * (WORD * PAGE_TOKENS)

    def key_panel(self, k: Builder, scratch: Val, segment: Segment, first: Val) -> Panel:
        span, head, start, stop = segment
        within, following = first % PAGE_TOKENS * WORD, first - first % PAGE_TOKENS + PAGE_TOKENS
        ahead = k.select(following < stop, self.keys_at(k, span, head, following), self.values_at(k, span, head, start))
        own = self.keys_at(k, span, head, first) + within
        return Panel(own, ahead + within * self.size, k.target.panel_width * WORD)

    def value_panel(self, k: Builder, scratch: Val, segment: Segment, first: Val, column: Val) -> Panel:
        (span, head, _, stop), following = segment, first + PAGE_TOKENS
        ahead = k.select(following < stop, self.values_at(k, span, head, following), self.keys_at(k, span, head, stop))
        pace = k.min(k.target.panel_width * WORD, self.value_bytes - column * WORD)
        own = self.values_at(k, span, head, first) + column * WORD
        return Panel(own, ahead + column * (WORD * PAGE_TOKENS), pace)


def append_to_pages(
    k: Builder, chunk: Val, scratch: Val, *,
    spans: Val, kv_heads: Val, keys: Heads, values: Heads, cache: PagedKeys, angles: Angles | None,
) -> None:  # fmt: skip
    number, head = k.unravel(chunk, (0, kv_heads))
    span = span_at(k, spans, number)
    with k.loop(0, span.count) as index:
        token, place = span.first + index, span.place + index
        copy_row(k, keys.at(span.sequence, head, token), scratch, keys.size)
        if angles is not None:
            angles.rotate(k, scratch, place)
        key = cache.keys_at(k, span, head, place) + place % PAGE_TOKENS * WORD
        with k.loop(0, keys.size) as element:
            k.store(key + element * (PAGE_TOKENS * WORD), k.load(scratch + element * WORD, "float"))
        value = cache.values_at(k, span, head, place) + place % PAGE_TOKENS * cache.value_bytes
        copy_row(k, values.at(span.sequence, head, token), value, values.size)
        with k.loop(values.size * WORD, cache.value_bytes, WORD) as padding:  # Subnormal leftovers would be slow.
            k.store(value + padding, k.constant(0, "float"))


def append_to_past(
    k: Builder, chunk: Val, scratch: Val, *,
    past: Heads | None, new: Heads, out: Heads, heads: Val, last_keys: Val, length: Val, total: Val, capacity: Val,
    room: Val,
) -> None:  # fmt: skip
    """One head of one of GroupQueryAttention's caches: its past, its new tokens, then zeros."""
    sequence, head = k.unravel(chunk, (0, heads))
    last = k.load(last_keys + sequence * 8)
    k.fail_if(~last.within(total), Fault.TOKENS, last + 1, total)
    held = check_at_most(k, k.select(length.eq(total), 0, last + 1 - length), capacity)
    if past is not None:
        with k.loop(0, held) as token:
            copy_row(k, past.at(sequence, head, token), out.at(sequence, head, token), out.size)
    with k.loop(0, length) as token:
        copy_row(k, new.at(sequence, head, token), out.at(sequence, head, held + token), out.size)
    rest = out.at(sequence, head, held + length)
    for column, lanes in columns(k, 0, (room - held - length) * out.size, False):
        k.store(rest + column * WORD, k.constant(0, "float", lanes))
