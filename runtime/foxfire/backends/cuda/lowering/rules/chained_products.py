"""Two products with a formula along the rows between them: one step if that is attention, and three otherwise."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from foxfire.backends.cuda.codegen.attention import MAX_HEAD_SIZE, attend
from foxfire.backends.cuda.lowering.products import arranged, emit_matmul, may_round
from foxfire.backends.cuda.lowering.site import CUDA_LOWERINGS, CudaSite
from foxfire.compiler.ir.attention import Attention, Batched
from foxfire.compiler.ir.terms import Term, load, source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.emitter import with_innermost
from foxfire.compiler.lower.products import producer_of
from foxfire.compiler.lower.site import Finish
from foxfire.graph.function import small_constant

# Both factors go to the queries, which must not vanish by it.
_LEAST_SCALE = 2.0**-8


class _Softmax(NamedTuple):
    scores: Term
    zeroes_nan: bool


def _uncast(term: Term) -> Term:
    while term.op == "cast" and term.dtype.startswith("float"):
        (term,) = term.inputs
    return term


def _is_number(term: Term, number: float) -> bool:
    return _uncast(term).op == "constant" and _uncast(term).detail == number


def _as_softmax(weights: Term) -> _Softmax | None:
    """Knows the formula that Softmax is lowered to, and PyTorch's guard after it."""
    weights, zeroes_nan = _uncast(weights), False
    match weights:
        case Term("where", _, (Term("not", _, (Term("equal", _, tested),)), zero, kept)):
            if _is_number(zero, 0) and all(_uncast(each) is _uncast(kept) for each in tested):
                weights, zeroes_nan = _uncast(kept), True
    match weights:
        case Term("mul", "float32", (powers, Term("div", _, (one, Term("row_sum", _, (summed,)))))):
            match powers:
                case Term("exp_nonpositive", _, (Term("sub", _, (x, Term("row_max_ignoring_nan", _, (peaked,)))),)):
                    if summed is powers and peaked is x and _is_number(one, 1) and not x.reduces:
                        return _Softmax(x, zeroes_nan)
    return None


def _unscaled(site: CudaSite, index: int) -> tuple[View, float]:
    """Exporters scale the queries and keys once they are split into heads. Left unread, those steps are dropped."""
    scaling = producer_of(site, index, "Mul")
    for value, other in itertools.permutations(scaling.inputs) if scaling else ():
        factor = small_constant(other)
        if value is None or value not in site.values.views or factor is None or factor.size != 1:
            continue
        if _LEAST_SCALE <= abs(factor.item()) <= 1 and site.values.shape(value) == site.shape(index):
            return site.view_of(value), float(factor.item())
    return site.view(index), 1.0


def _by_head(view: View) -> View:
    """As [batch, head, ...], where only the batch may be of any length."""
    return view.split(0, view.shape[0], 1) if view.rank == 3 else view.pad_rank(before=4 - view.rank)


def _as_attention(first: CudaSite, softmax: _Softmax, second: CudaSite, finish: Finish) -> None:
    """Everything is broadcast to the shape of the second product, in case a mask widens the scores."""
    *batch, length, value_size = second.out_shape
    size, key_count = first.shape(0)[-1], second.shape(0)[-1]
    (queries, query_scale), (keys, key_scale) = _unscaled(first, 0), _unscaled(first, 1)
    queries = queries.broadcast_to((*batch, length, size))
    keys = _by_head(keys.broadcast_to((*batch, size, key_count))).permute((0, 1, 3, 2))
    values = _by_head(second.view(1).broadcast_to((*batch, key_count, value_size)))
    scores = softmax.scores.rearrange(lambda view: _by_head(view.broadcast_to((*batch, length, key_count))))
    # Laid out as the queries are, the heads can be joined without a copy.
    term, out = arranged(*finish(source("float32"), with_innermost(queries.order(), queries.rank - 1)), _by_head)
    attention = Attention(
        _by_head(queries),
        keys,
        values,
        out,
        Batched(None, None),
        scale=query_scale * key_scale,
        scores=scores,
        left=None,
        right=None,
        sinks=None,
        blind_gives_nan=True,
        zeroes_nan=softmax.zeroes_nan,
    )
    first.emitter.launch(attend(attention, term, may_round=may_round(first) & may_round(second)), out)


def _in_three_steps(first: CudaSite, weights: Term, second: CudaSite, finish: Finish) -> None:
    products, weighed = View.fresh("float32", first.out_shape), View.fresh(weights.dtype, second.shape(0))

    def keep(result: Term, order: Sequence[int] | None = None) -> tuple[Term, View]:
        return result, products

    emit_matmul(first, first.view(0), first.view(1), keep)
    weights = weights.substitute(lambda part: load(products) if part.op == "source" else part)
    first.emitter.store_rows(weights, weighed.shape, weighed)
    emit_matmul(second, weighed, second.view(1), finish)


@CUDA_LOWERINGS.lowers_chained_products
def emit_chained_products(first: CudaSite, weigh: Callable[[Term], Term], second: CudaSite, finish: Finish) -> None:
    weights, sizes = weigh(source("float32")), (first.shape(0)[-1], second.out_shape[-1])
    fits = all(isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE for size in sizes) and len(second.out_shape) <= 4
    if fits and first.dtype() == second.dtype() and (softmax := _as_softmax(weights)):
        return _as_attention(first, softmax, second, finish)
    _in_three_steps(first, weights, second, finish)
