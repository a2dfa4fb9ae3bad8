"""The counting of n-grams."""

import numpy as np

from foxfire.backends.cpu.codegen.grams import Trie, count_grams
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.compiler.ir.constants import view_of_array
from foxfire.compiler.ir.terms import load
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Standalone, require
from foxfire.graph.symbolic import product
from foxfire.operators.calling import prepare
from foxfire.operators.text import GramCounter

# A trie's prefixes take room by the square of an n-gram's length while it is built.
_MAX_LENGTH = 32


def _trie(counter: GramCounter) -> Trie:
    columns: dict[tuple[int, ...], int] = {}
    for length, column_of in counter.known.items():
        columns |= {gram if length > 1 else (gram,): column for gram, column in column_of.items()}
    # Level by level, and in order within each, a node's children are side by side.
    prefixes = sorted({gram[:size] for gram in columns for size in range(1, len(gram) + 1)}, key=lambda p: (len(p), p))
    numbers = {prefix: number for number, prefix in enumerate([(), *prefixes])}
    parents = [numbers[prefix[:-1]] for prefix in prefixes]
    tables = (
        1 + np.searchsorted(parents, np.arange(len(numbers) + 1)),
        [0, *(prefix[-1] for prefix in prefixes), 0],  # A search among no children reads one past them.
        [columns.get(prefix, -1) for prefix in numbers],
    )
    return Trie(*(view_of_array(np.array(table, np.int64)).address for table in tables))


@lowers("TfIdfVectorizer", "strings are first numbered, by an emulated step")
def tf_idf_vectorizer(site: CpuSite) -> Standalone:
    site.require_types(("int32", "int64"))
    counter = prepare(site.node, site.opset, {})
    assert isinstance(counter, GramCounter)
    require(not site.attribute("pool_strings"), "a pool of numbers")
    require(max(counter.known, default=0) <= _MAX_LENGTH, f"n-grams of at most {_MAX_LENGTH} tokens")

    def emit() -> list[View]:
        emitter, x, counts = site.emitter, site.view(), View.fresh("float32", site.out_shape)
        x = x if x.is_dense else emitter.copy(x, range(x.rank))
        emitter.step(
            count_grams,
            counts,
            product(x.shape[:-1]),
            0,
            trie=_trie(counter),
            x=x.address,
            x_type=x.dtype,
            length=x.shape[-1],
            strides=min(counter.max_skip_count + 1, 1 << 62) if max(counter.known, default=0) > 1 else 0,
            is_binary=counter.is_binary,
            width=len(counter.factors),
            out=counts.address,
        )
        if (counter.factors == 1).all():
            return [counts]
        return [emitter.compute(load(counts) * load(view_of_array(counter.factors)), counts.shape)]

    return Standalone(emit)
