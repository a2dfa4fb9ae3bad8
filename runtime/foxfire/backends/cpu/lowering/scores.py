"""What the trees, the linear models and the support vector machines do with their scores, which are [row, target]."""

from collections.abc import Callable

from foxfire.backends.cpu.lowering.emitter import CpuEmitter
from foxfire.compiler.ir.constants import view_of_array
from foxfire.compiler.ir.terms import Term, apply, load, position, where
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.lookups import look_up
from foxfire.compiler.lower.site import require
from foxfire.dtypes import Array

ScoreTransform = Callable[[CpuEmitter, View], View]


def _softmax(emitter: CpuEmitter, scores: View) -> View:
    weights = apply("exp", load(scores) - load(emitter.reduce("row_max", load(scores), scores.shape, [1])))
    weights = load(emitter.compute(weights, scores.shape))
    return emitter.compute(weights / load(emitter.reduce("row_sum", weights, scores.shape, [1])), scores.shape)


_TRANSFORMS: dict[str, ScoreTransform] = {
    "NONE": lambda emitter, scores: scores,
    "SOFTMAX": _softmax,
    "LOGISTIC": lambda emitter, scores: emitter.compute(1 / (1 + apply("exp", -load(scores))), scores.shape),
}


def score_transform(name: str) -> ScoreTransform:
    require(name in _TRANSFORMS, f"another post_transform than {name}")
    return _TRANSFORMS[name]


def label_of_highest(emitter: CpuEmitter, scores: View, labels: Array) -> View:
    """The first of equal scores wins, and NaN is above all."""
    score = load(scores)
    is_highest = apply("equal", score, Term("row_max", score.dtype, (score,))) | apply("not", score <= score)
    winner = Term("row_min", "int64", (where(is_highest, position(scores.shape[1:], (1,)), len(labels) - 1),))
    out = View.fresh("int64", [scores.shape[0], 1])
    return emitter.store_rows(look_up(view_of_array(labels), {0: winner}), scores.shape, out).permute([0])
