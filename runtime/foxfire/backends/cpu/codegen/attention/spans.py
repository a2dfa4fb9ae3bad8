"""Checks the indices that an attention is given, and cuts its queries into spans. Later steps trust the spans."""

from typing import Any, NamedTuple

from foxfire.backends.cpu.machine.builder import Builder, Index, Val, Variable
from foxfire.compiler.ir.faults import Fault
from foxfire.limits import PAGE_TOKENS


class QuerySpan(NamedTuple):
    """`count` queries of one sequence, from the token `first`, which stands at `place` among the sequence's keys.

    There are `key_count` of those. Unless they are in a cache, they begin at the token `first_key`.
    """

    sequence: Any
    first: Any
    count: Any
    place: Any
    first_key: Any
    key_count: Any


SPAN_WORDS = len(QuerySpan._fields)


def span_at(k: Builder, spans: Val, number: Val) -> QuerySpan:
    return QuerySpan(*(k.load(spans + (number * SPAN_WORDS + word) * 8) for word in range(SPAN_WORDS)))


def _put(k: Builder, spans: Val, number: Val, span: QuerySpan) -> None:
    for word, field in enumerate(span):
        k.store(spans + (number * SPAN_WORDS + word) * 8, field)


def _cut(k: Builder, spans: Val, number: Variable, whole: QuerySpan, most: Val) -> None:
    """Into as few spans as can be, of nearly equal size."""
    pieces = (whole.count + most - 1) // most
    with k.loop(0, pieces) as piece:
        start, stop = piece * whole.count // pieces, (piece + 1) * whole.count // pieces
        _put(
            k,
            spans,
            number.get(),
            whole._replace(first=whole.first + start, count=stop - start, place=start + whole.place),
        )
        number.set(number.get() + 1)


def check_at_most(k: Builder, length: Val, most: Index) -> Val:
    k.fail_if(~length.within(k.value(most) + 1), Fault.TOKENS, length, most)
    return length


def cut_batch(
    k: Builder, chunk: Val, scratch: Val, *,
    spans: Val, most: Val, batch: Val, length: Val, key_count: Val, starts: tuple[Val, Val] | None, ends: Val | None,
) -> None:  # fmt: skip
    """`starts` is an address and a stride."""
    number = k.variable(0)
    with k.loop(0, batch) as row:
        place = 0 if starts is None else k.load(starts[0] + row * starts[1])
        end = key_count if ends is None else check_at_most(k, k.load(ends + row * 8), key_count)
        _cut(k, spans, number, QuerySpan(row, 0, length, place, 0, end), most)


class PageTable(NamedTuple):
    """[sequence, `width`] numbers of pages, each below `page_count`."""

    address: Any
    stride: Any
    width: Any
    page_count: Any

    def page(self, k: Builder, sequence: Val, index: Val) -> Val:
        return k.load(self.address + sequence * self.stride + index * 8)

    def check(self, k: Builder, sequence: Val, key_count: Val) -> None:
        check_at_most(k, key_count, self.width * PAGE_TOKENS)
        with k.loop(0, (key_count + PAGE_TOKENS - 1) // PAGE_TOKENS) as index:
            page = self.page(k, sequence, index)
            k.fail_if(~page.within(self.page_count), Fault.INDEX, page, self.page_count)


def cut_packed(
    k: Builder, chunk: Val, scratch: Val, *,
    spans: Val, span_count: Val, most: Val, offsets: Val, sequences: Val, tokens: Val,
    table: PageTable | None, past: Val | None, angle_count: Val | None,
) -> None:  # fmt: skip
    """The spans that are left over get no queries."""
    for index, wanted in ((0, 0), (sequences, tokens)):
        offset = k.load(offsets + index * 8)
        k.fail_if(offset.ne(wanted), Fault.OFFSETS, offset, tokens)
    number = k.variable(0)
    with k.loop(0, sequences) as sequence:
        first, end = k.load(offsets + sequence * 8), k.load(offsets + sequence * 8 + 8)
        k.fail_if((end < first) | (end > tokens), Fault.OFFSETS, end, tokens)
        count, place = end - first, k.constant(0)
        if table is not None and past is not None:
            place = check_at_most(k, k.load(past + sequence * 8), table.width * PAGE_TOKENS)
            table.check(k, sequence, place + count)
        if angle_count is not None:
            k.fail_if((count > 0) & (place + count > angle_count), Fault.INDEX, place + count - 1, angle_count)
        _cut(k, spans, number, QuerySpan(sequence, first, count, place, first, place + count), most)
    with k.loop(number.get(), span_count) as unused:
        _put(k, spans, unused, QuerySpan(*[0] * SPAN_WORDS))
