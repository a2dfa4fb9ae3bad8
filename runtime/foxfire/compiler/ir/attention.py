"""Attention as a backend is asked to compute it, whichever dialect a model uses."""

from dataclasses import dataclass

from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import Dim


@dataclass(frozen=True)
class Batched:
    """Each row of the batch is a sequence. Its first query stands at its start, or 0, and its keys stop at its end."""

    starts: View | None
    ends: View | None


@dataclass(frozen=True)
class PagedCache:
    """operators/attention/packed.py gives the layout. `memory` is [page, float], from this layer's first float."""

    memory: View
    pages: View
    past: View


@dataclass(frozen=True)
class Rotary:
    """The tables are [position, pair]."""

    cos: View
    sin: View
    interleaved: bool


@dataclass(frozen=True)
class Packed:
    """The batch has one row, which `offsets` cut into sequences. The keys and values are first written to a `cache`."""

    offsets: View
    cache: PagedCache | None
    rotary: Rotary | None


@dataclass(frozen=True)
class Attention:
    """The tensors are float32 [batch, head, token, size], and indices are int64. Each has its last axis side by side.

    The four tensors may be float16 for a backend that keeps it. The steps check every index.
    They take memory in proportion to the number of tokens, not to its square.
    """

    queries: View
    keys: View
    values: View
    out: View
    sequences: Batched | Packed
    scale: float
    # The scores, as a formula of the scaled products that broadcasts to [batch, head, query, key].
    scores: Term
    # The keys that a query sees before its own place, and after it. None is all.
    left: int | None
    right: int | None
    # For each head, the score of one more key, which has no value.
    sinks: View | None
    # What a query that sees no key gives, instead of zeros.
    blind_gives_nan: bool = False
    # Whether a query whose weights would be NaN gets weights of zero.
    zeroes_nan: bool = False

    @property
    def group(self) -> Dim:
        """The heads of queries that share one of keys."""
        heads, shared = self.queries.shape[1], self.keys.shape[1]
        return 1 if heads == shared else heads // shared
