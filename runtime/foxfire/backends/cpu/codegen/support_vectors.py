"""The margins of a support vector machine, and a classifier's wins and probabilities.

Distances and products are float32, with a support vector in each lane. The margins, whose terms cancel, are float64.
"""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen import vector_math
from foxfire.backends.cpu.machine.builder import Builder, Index, Val
from foxfire.operators.ml.linear import COUPLING_ERROR, COUPLING_ROUNDS

VECTORS_IN_PANEL = 4


class SupportVectors(NamedTuple):
    """`vectors` are [panel, feature, lane] and `duals` [panel, rival, lane].

    `pairs` [panel, rival] says which margin each sum adds to, and `parameters` are gamma and the offset.
    """

    vectors: Any
    duals: Any
    pairs: Any
    panels: Any
    features: Any
    rivals: Any
    kind: str
    parameters: Any
    degree: Any

    def similarities(self, k: Builder, panel: Val, row: Val) -> list[Val]:
        sums = [k.variable(k.constant(0, "float", k.lanes)) for _ in range(VECTORS_IN_PANEL)]
        with k.loop(0, self.features) as feature:
            x = k.load(row + feature * 4, "float")
            for total, own in zip(sums, _panel_row(k, self.vectors, panel * self.features + feature), strict=True):
                left, right = (own - x,) * 2 if self.kind == "RBF" else (own, x)
                total.set(k.fma(left, right, total.get()))
        return [self._similarity(k, total.get()) for total in sums]

    def _similarity(self, k: Builder, total: Val) -> Val:
        gamma, offset = k.load(self.parameters, "double"), k.load(self.parameters + 8, "double")
        if self.kind == "RBF":
            return vector_math.exp(total * -gamma.to("float")).to("double")
        scaled = k.fma(total.to("double"), gamma, offset)
        if self.kind == "SIGMOID":
            return vector_math.tanh(scaled.to("float")).to("double")
        return functools.reduce(operator.mul, [scaled] * self.degree, k.constant(1, "double", k.lanes))


def _panel_row(k: Builder, panels: Val, number: Val) -> list[Val]:
    start = panels + number * (VECTORS_IN_PANEL * k.lanes * 4)
    return [k.load(start + index * k.lanes * 4, "float", k.lanes) for index in range(VECTORS_IN_PANEL)]


class _Doubles:
    def __init__(self, start: Val) -> None:
        self.start = start

    def __getitem__(self, index: Index) -> Val:
        return self.start.k.load(self.start + index * 8, "double")

    def __setitem__(self, index: Index, value: Val) -> None:
        self.start.k.store(self.start + index * 8, value)


def sum_margins(
    k: Builder, chunk: Val, scratch: Val, *,
    machine: SupportVectors, x: Val, row_bytes: Val, rows: Val, rows_in_chunk: Val, offsets: Val, margins: Val,
    out: Val,
) -> None:  # fmt: skip
    first, totals = chunk * rows_in_chunk, _Doubles(out)
    stop = k.min(rows, first + rows_in_chunk)
    with k.loop(first, stop) as row, k.loop(0, margins) as margin:
        totals[row * margins + margin] = _Doubles(offsets)[margin]
    with k.loop(0, machine.panels) as panel, k.loop(first, stop) as row:
        k.leave_if_cancelled()
        similar = machine.similarities(k, panel, x + row * row_bytes)
        with k.loop(panel * machine.rivals, (panel + 1) * machine.rivals) as number:
            duals = _panel_row(k, machine.duals, number)
            terms = (each * dual.to("double") for each, dual in zip(similar, duals, strict=True))
            total = functools.reduce(operator.add, terms).fold(operator.add)
            totals[row * margins + k.load(machine.pairs + number * 8)] += total


@contextmanager
def _each_pair(k: Builder, row: Val, classes: Val, numbers: Val) -> Iterator[tuple[Val, Val, Val]]:
    """Two classes, and what `numbers` [row, pair] has for them."""
    place = k.variable(row * (classes * (classes - 1) // 2))
    with k.loop(0, classes) as first, k.loop(first + 1, classes) as second:
        yield first, second, _Doubles(numbers)[place.get()]
        place.set(place.get() + 1)


def count_wins(k: Builder, row: Val, scratch: Val, *, margins: Val, classes: Val, out: Val) -> None:
    wins = out + row * classes * 4
    with k.loop(0, classes) as each:
        k.store(wins + each * 4, k.constant(0, "float"))
    with _each_pair(k, row, classes, margins) as (first, second, margin):
        count = wins + k.select(margin > 0, first, second) * 4
        k.store(count, k.load(count, "float") + 1)


def couple(k: Builder, row: Val, scratch: Val, *, chances: Val, classes: Val, out: Val) -> None:
    """The interpreter's method: minimise p'Qp, a class at a time. Here Qp is kept up to date, not computed anew."""
    p, qp, q = (_Doubles(scratch + classes * (8 * place)) for place in range(3))
    zero, count = k.constant(0, "double"), classes.to("double")
    with k.loop(0, classes) as i:
        p[i], q[i * classes + i] = 1 / count, zero
    with _each_pair(k, row, classes, chances) as (i, j, chance):
        q[i * classes + i] += (1 - chance) * (1 - chance)
        q[j * classes + j] += chance * chance
        q[i * classes + j] = q[j * classes + i] = -chance * (1 - chance)

    rounds, pqp = k.variable(0), k.variable(zero)

    def is_unsettled() -> Val:
        error = k.variable(zero)
        pqp.set(zero)
        with k.loop(0, classes) as i:
            qp[i] = zero
            with k.loop(0, classes) as j:
                qp[i] += q[i * classes + j] * p[j]
            pqp.set(pqp.get() + p[i] * qp[i])
        with k.loop(0, classes) as i:
            error.set(k.max(error.get(), k.intrinsic("fabs", qp[i] - pqp.get())))
        return (error.get() >= COUPLING_ERROR / count) & (rounds.get() < k.max(COUPLING_ROUNDS, classes))

    with k.repeat(is_unsettled):
        k.leave_if_cancelled()
        with k.loop(0, classes) as i:
            change = (pqp.get() - qp[i]) / q[i * classes + i]
            shrink = 1 / (1 + change)
            pqp.set((pqp.get() + change * (2 * qp[i] + change * q[i * classes + i])) * shrink * shrink)
            p[i] += change
            with k.loop(0, classes) as j:
                p[j], qp[j] = p[j] * shrink, (qp[j] + change * q[i * classes + j]) * shrink
        rounds.set(rounds.get() + 1)
    with k.loop(0, classes) as i:
        k.store(out + (row * classes + i) * 4, p[i].to("float"))
