"""One attention, as every dialect is described."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.symbolic import Dim
from foxfire.operators.attention.heads import likely_heads
from foxfire.operators.attention.softmax import Scoring
from foxfire.operators.kit.facts import Shape, Shapes
from foxfire.operators.record import PRIVATE

op, private = Builder(23), Builder(1, PRIVATE)
HEADS_SECOND = (0, 2, 1, 3)


class UnrecognisedError(Exception):
    """The description would not be certain to give the same answer."""


def recognise(condition: object) -> None:
    if not condition:
        raise UnrecognisedError


def known_size(dim: Dim | None) -> int:
    if not isinstance(dim, int) or dim < 1:
        raise UnrecognisedError
    return dim


def shape_of(value: ir.Value | None, shapes: Shapes, *ranks: int) -> Shape:
    shape = None if value is None else shapes[value].shape
    if shape is None or (ranks and len(shape) not in ranks):
        raise UnrecognisedError
    return shape


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def by_head(value: ir.Value, shapes: Shapes) -> Shape:
    """Of a value that is [batch, head, position, size]. The private operators check the number of heads."""
    batch, heads, length, size = shape_of(value, shapes, 4)
    return batch, likely_heads(heads), length, size


def split_heads(x: ir.Value, heads: int, size: int) -> ir.Value:
    return op.Transpose(op.Reshape(x, [0, 0, heads, size]), perm=HEADS_SECOND)


def merge_heads(x: ir.Value, hidden: int) -> ir.Value:
    return op.Reshape(op.Transpose(x, perm=HEADS_SECOND), [0, 0, hidden])


@dataclass(frozen=True, kw_only=True)
class FoundAttention:
    """Any value but `result` and `present` may come from new nodes, which are not in the graph yet."""

    result: ir.Value
    # Of the new tokens alone. By `ranks`, each is [batch, position, head * size] or [batch, head, position, size].
    query: ir.Value
    key: ir.Value
    value: ir.Value
    ranks: tuple[int, int, int]
    # The query's rank, unless this differs.
    result_rank: int | None = None
    heads: int
    kv_heads: int
    size: int
    value_size: int
    scale: float
    softcap: float = 0.0
    # The keys that a query sees before its own place, and after it. -1 is all.
    left: int = -1
    right: int = -1
    # Keys and values, as [batch, head, position, size]: before this step, and with it.
    past: tuple[ir.Value, ir.Value] | None = None
    present: tuple[ir.Value, ir.Value] | None = None
    # They broadcast to the scores. A bool one hides the keys where it is false, and any other is added.
    masks: tuple[ir.Value, ...] = ()
    # The score that a bool mask stands for. If it is finite, that is exact only for a query that has a far higher one.
    filler: float = -math.inf
    # What a query that sees no key gives, instead of zeros.
    blind_gives_nan: bool = False
    zeroes_nan: bool = False
    sinks: ir.Value | None = None
    # How many keys of each sequence count. Its queries are the last of those.
    key_lengths: ir.Value | None = None
    # GroupQueryAttention's seqlens_k and total_sequence_length, and its rotary positions.
    last_keys: ir.Value | None = None
    total_length: ir.Value | None = None
    cos: ir.Value | None = None
    sin: ir.Value | None = None
    positions: ir.Value | None = None
    interleaved: int = 0

    @property
    def hides_by_filling(self) -> bool:
        return self.filler > -math.inf

    @property
    def scoring(self) -> dict[str, Any]:
        """As the private operators' attributes."""
        scoring = Scoring(float(self.scale), float(self.softcap), self.left, self.right, int(self.zeroes_nan))
        return dataclasses.asdict(scoring)

    def by_head(self) -> list[ir.Value]:
        """The query, key and value as [batch, head, position, size]."""
        forms = (self.heads, self.size), (self.kv_heads, self.size), (self.kv_heads, self.value_size)
        given = zip((self.query, self.key, self.value), self.ranks, forms, strict=True)
        return [x if rank == 4 else split_heads(x, *form) for x, rank, form in given]

    def as_result(self, y: ir.Value) -> ir.Value:
        """From [batch, head, position, size]."""
        return y if (self.result_rank or self.ranks[0]) == 4 else merge_heads(y, self.heads * self.value_size)

    def packed(
        self,
        offsets: ir.Value,
        cache: ir.Value | None = None,
        pages: ir.Value | None = None,
        past: ir.Value | None = None,
        cache_offset: int = 0,
        **scoring: Any,
    ) -> ir.Value:
        """The result for packed tokens. It ignores masks, lengths and positions: the caller knows what they mean."""
        inputs = self.query, self.key, self.value, offsets, cache, pages, past, self.cos, self.sin, self.sinks
        layout = {"heads": self.heads, "kv_heads": self.kv_heads, "cache_offset": cache_offset}
        y = private.PackedAttention(*inputs, interleaved=self.interleaved, **layout, **self.scoring | scoring)
        return y if self.ranks[0] == 3 else self.as_result(y)
