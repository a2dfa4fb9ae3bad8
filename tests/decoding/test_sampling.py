import numpy as np
import pytest

from foxfire import Status
from foxfire.text.decoding import Sampling
from foxfire.text.decoding.sampling import Sampler
from tests.support.graphs import refused

TOKENS = [3, 255, 256, 999]
CASES = {
    "as they are": (1.0, 1.0, [0.1, 0.4, 0.2, 0.3]),
    "sharpened": (0.5, 1.0, np.array([1, 16, 4, 9]) / 30),
    "the token that crosses top_p stays": (1.0, 0.75, np.array([0, 4, 2, 3]) / 9),
    "a small nucleus": (1.0, 0.45, np.array([0, 4, 0, 3]) / 7),
    "the least nucleus": (1.0, 1e-50, [0, 1, 0, 0]),
    "greedy": (0, 1.0, [0, 1, 0, 0]),
    "nearly greedy": (1e-37, 1.0, [0, 1, 0, 0]),
}


@pytest.mark.parametrize(("temperature", "top_p", "expected"), CASES.values(), ids=CASES)
def test_tokens_come_in_proportion(temperature, top_p, expected):
    logits = np.full(1000, -np.inf, np.float32)
    logits[TOKENS] = np.log([0.1, 0.4, 0.2, 0.3]) + 500
    sampler = Sampler(Sampling(temperature, top_p, seed=1))
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=1000)
    assert counts[TOKENS].sum() == 2000
    means = 2000 * np.array(expected)
    assert (abs(counts[TOKENS] - means) <= 4 * np.sqrt(means * (1 - means / 2000))).all()  # Standard deviations.


def test_the_last_bits_of_logits_seldom_change_a_draw():
    random = np.random.default_rng(0)
    logits = random.standard_normal(50_000, np.float32)
    noisy = logits + random.standard_normal(50_000, np.float32) * 1e-4
    first, second = (Sampler(Sampling(1.0, seed=5)) for _ in range(2))
    assert [first.choose(logits) for _ in range(100)] == [second.choose(noisy) for _ in range(100)]


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 1.1}, {"seed": 0.5}], ids=str
)
def test_bad_settings_are_refused(options):
    with refused(Status.INVALID_VALUE, *options):
        Sampling(**options)


def test_logits_that_are_not_numbers_give_no_token():
    with refused(Status.INTERNAL_ERROR, "nan"):
        Sampler(Sampling()).choose(np.array([1, np.nan], np.float32))
