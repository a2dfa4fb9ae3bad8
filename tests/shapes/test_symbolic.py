import operator
import random

import pytest

from foxfire.graph import symbolic
from foxfire.graph.symbolic import broadcast, ceil_div, compile_dims, exact_div, maximum, minimum, symbol, symbols_of

A, B, C = SYMBOLS = symbol("a"), symbol("b"), symbol("c")

IDENTITIES = {
    "products commute": (A * B * 2, 2 * B * A),
    "a constant result is an integer": ((A + 3) - A, 3),
    "two strides of two are one of four": (ceil_div(ceil_div(A, 2), 2), ceil_div(A, 4)),
    "common factors cancel": ((A * 384) // 12, A * 32),
    "a multiple leaves no remainder": ((A * 6 + 4) % 3, 1),
    "polynomials divide": (exact_div((A + B) * C * 768, (A + B) * 64), C * 12),
    "inexact division is declined": (exact_div(A * B + 1, A), None),
    "broadcast is idempotent": (broadcast(A, broadcast(A, B)), broadcast(B, A)),
    "a fixed size wins a broadcast": (broadcast(A, 1, 8), 8),
    "a half is below the whole": (minimum(A // 2, A), A // 2),
    "clamping twice": (minimum(minimum(A, 512), A), minimum(512, A)),
    "symbols are not negative": (maximum(A, 0), A),
    "symbols are found inside atoms": (symbols_of(minimum(A // 2, B)), {A, B}),
}


@pytest.mark.parametrize(("got", "expected"), IDENTITIES.values(), ids=IDENTITIES)
def test_identities(got, expected):
    assert got == expected


OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (lambda a, b: a // b if b != 0 else 0, lambda a, b: a // b if b else 0),
    (lambda a, b: a % b if b != 0 else a, lambda a, b: a % b if b else a),
    (ceil_div, lambda a, b: -(-a // b) if b else 0),
    (minimum, min),
    (maximum, max),
    (lambda a, b: symbolic.if_zero(a, b, a + 1), lambda a, b: a + 1 if a else b),
]


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(60):
        points = [[rng.choice([0, 1, 2, 3, 7, 20]) for _ in SYMBOLS] for _ in range(8)]
        pool = [(each, [point[index] for point in points]) for index, each in enumerate(SYMBOLS)]
        pool += [(constant, [constant] * len(points)) for constant in rng.sample(range(-4, 7), 3)]
        for _ in range(10):
            (on_dims, on_integers), (a, xs), (b, ys) = rng.choice(OPERATIONS), rng.choice(pool), rng.choice(pool)
            pool.append((on_dims(a, b), list(map(on_integers, xs, ys))))
        evaluate = compile_dims([dim for dim, _ in pool], SYMBOLS)
        assert [evaluate(point) for point in points] == list(zip(*(values for _, values in pool), strict=True))
        for dim, values in pool:
            assert symbolic.lower_bound(dim) <= min(values) <= max(values) <= symbolic.upper_bound(dim)
            assert min(values) >= 0 or not symbolic.is_nonnegative(dim)


def test_repeated_squaring_stays_small():
    dim = A + B + C
    for _ in range(200):
        dim = dim * dim
    assert compile_dims([dim], SYMBOLS)([0, 1, 0]) == (1,)


def test_a_name_is_never_code():
    odd = symbol("1/0 #\n")
    assert compile_dims([odd + 1], [odd])([2]) == (3,)
