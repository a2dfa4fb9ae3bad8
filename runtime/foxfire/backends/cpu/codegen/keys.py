"""Looks numbers up in a sorted table."""

from collections.abc import Callable

from foxfire.backends.cpu.codegen.operations import TYPES
from foxfire.backends.cpu.machine.builder import Builder, Val
from foxfire.compiler.ir.faults import Fault

ELEMENTS_IN_CHUNK = 1024


def last_at_most(k: Builder, key_at: Callable[[Val], Val], first: Val, count: Val, wanted: Val) -> Val:
    """Among `count` sorted keys, the place of the last that is not above `wanted`; or else `first`."""
    low, span = k.variable(first), k.variable(count)
    with k.repeat(lambda: span.get() > 1):
        middle = low.get() + span.get() // 2
        low.set(k.select(key_at(middle) <= wanted, middle, low.get()))
        span.set(span.get() - span.get() // 2)
    return low.get()


def translate(
    k: Builder, chunk: Val, scratch: Val, *,
    x: Val, size: Val, keys: Val, count: Val, key_type: str, values: Val, value_type: str, must_find: bool, out: Val,
) -> None:  # fmt: skip
    """`values` has one for each of the `count` keys, then one for NaN, and last one for all else."""
    key, value, first = TYPES[key_type], TYPES[value_type], chunk * ELEMENTS_IN_CHUNK

    def key_at(start: Val, place: Val) -> Val:
        return key.from_memory(k.load(start + place * key.size, key.stored))

    with k.loop(first, k.min(size, first + ELEMENTS_IN_CHUNK)) as index:
        wanted = key_at(x, index)
        nearest = last_at_most(k, lambda place: key_at(keys, place), k.constant(0), count, wanted)
        is_found = key_at(keys, nearest).eq(wanted)
        if must_find:
            k.fail_if(~is_found, Fault.CATEGORY, wanted)
        place = k.select(is_found, nearest, count + wanted.eq(wanted).to("i64"))
        k.store(out + index * value.size, k.load(values + place * value.size, value.stored))
