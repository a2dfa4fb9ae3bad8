"""Walks along a row in vectors. No access goes beyond the row's end."""

from collections.abc import Iterator
from typing import NamedTuple

from foxfire.backends.cpu.machine.builder import BITS, Builder, Index, Val


class Strip(NamedTuple):
    """The columns that one register holds, from `column` on. Lanes outside the `mask` load zeros and store nothing."""

    column: Val
    lanes: int
    mask: Val | None = None

    def load(self, row: Val, element: str) -> Val:
        k, address = row.k, row + self.column * (BITS[element] // 8)
        if self.mask is None:
            return k.load(address, element, self.lanes)
        zeros = k.constant(0, element, self.lanes)
        arguments = address, k.constant(1, "i32"), self.mask, zeros
        return k.call(f"llvm.masked.load.{zeros.suffix}.p0", *arguments, returns=element, lanes=self.lanes)

    def store(self, row: Val, value: Val) -> None:
        k, address, value = row.k, row + self.column * (BITS[value.element] // 8), value.splat(self.lanes)
        if self.mask is None:
            k.store(address, value)
        else:
            k.call(
                f"llvm.masked.store.{value.suffix}.p0", value, address, k.constant(1, "i32"), self.mask, returns="void"
            )


def in_widths(k: Builder, start: Index, stop: Index, widths: list[int]) -> Iterator[Strip]:
    """Use in a `for`: a loop for each of the widths, the last of which must divide what remains."""
    for lanes in widths:
        end = stop if lanes == widths[-1] else k.value(stop) - (k.value(stop) - start) % lanes
        with k.loop(start, end, lanes) as column:
            yield Strip(column, lanes)
        start = end


def columns(k: Builder, start: Index, stop: Index, even: bool) -> Iterator[tuple[Val, int]]:
    """Use in a `for`: the column and number of lanes, in a loop of vectors and then in one of scalars."""
    for strip in in_widths(k, start, stop, [k.lanes] if even else [k.lanes, 1]):
        yield strip.column, strip.lanes


def strips(k: Builder, count: Index, even: bool, least: int = 1) -> Iterator[Strip]:
    """Use in a `for`: whole vectors, and then the rest under a mask or, without masks, in narrower registers.

    `count` is a multiple of `least`, a power of two, and no strip is narrower than that.
    """
    if even or not k.target.has_masks:
        widths = {k.lanes} if even else {k.lanes, max(4, least), least}
        yield from in_widths(k, 0, count, sorted(widths, reverse=True))
        return
    rest = k.value(count) % k.lanes
    yield from in_widths(k, 0, count - rest, [k.lanes])
    with k.when(rest.ne(0)):
        yield Strip(count - rest, k.lanes, k.constant(list(range(k.lanes)), "i32") < rest.to("i32"))
