"""Counts n-grams, by following a trie from each token of a row."""

from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.keys import last_at_most
from foxfire.backends.cpu.codegen.operations import TYPES
from foxfire.backends.cpu.machine.builder import Builder, Val


class Trie(NamedTuple):
    """Tables of int64 by node. The children of node i are those from `firsts[i]` to `firsts[i + 1]`.

    They are sorted by the `tokens` that lead to them. `columns` are -1 where no n-gram ends. Node 0 is the root.
    """

    firsts: Any
    tokens: Any
    columns: Any

    def child(self, k: Builder, node: Val, token: Val) -> Val:
        """-1 if there is none."""
        first, stop = (k.load(self.firsts + each * 8) for each in (node, node + 1))
        place = last_at_most(k, lambda at: k.load(self.tokens + at * 8), first, stop - first, token)
        return k.select((stop > first) & k.load(self.tokens + place * 8).eq(token), place, -1)


def count_grams(
    k: Builder, row: Val, scratch: Val, *,
    trie: Trie, x: Val, x_type: str, length: Val, strides: Val, is_binary: bool, width: Val, out: Val,
) -> None:  # fmt: skip
    kind, counts = TYPES[x_type], out + row * width * 4
    k.call("memset", counts, k.constant(0, "i32"), width * 4, returns="ptr")

    def follow(node: Val, position: Val) -> Val:
        token = k.load(x + (row * length + position) * kind.size, kind.stored).to("i64")
        child = trie.child(k, node, token)
        column = k.load(trie.columns + k.max(0, child) * 8)
        with k.when(column >= 0):
            count = k.constant(0, "float") if is_binary else k.load(counts + column * 4, "float")
            k.store(counts + column * 4, count + 1)
        return child

    with k.loop(0, length) as start:
        k.leave_if_cancelled()
        head = follow(k.constant(0), start)
        with k.when(head >= 0), k.loop(1, k.min(strides + 1, length - start)) as stride:
            node, position = k.variable(head), k.variable(start + stride)
            with k.repeat(lambda: (node.get() >= 0) & (position.get() < length)):
                node.set(follow(node.get(), position.get()))
                position.set(position.get() + stride)
