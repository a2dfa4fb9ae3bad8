"""Long JSON, cut into steps, against the standard library reading it whole."""

import json
import random

import numpy as np
import pytest

from foxfire import FoxfireError, Status
from foxfire_server.door.http import json_text
from foxfire_server.door.http.json_text import LongArray
from tests.support.graphs import refused

LEAVES = [0, -1.5e300, 12345678901234567890, None, True, "", "],[", '\\"', "\\", '"},{"', "ž😀,", "\ud800", [], {}]


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(json_text, "_STEP_CHARACTERS", 24)
    monkeypatch.setattr(json_text, "_STEP_ELEMENTS", 3)


def random_value(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(LEAVES)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(6))]
    return items if rng.random() < 0.7 else {f"{rng.choice(LEAVES)}": each for each in items}


def whole(value):
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    return [whole(each) for each in value] if isinstance(value, list | LongArray) else value


def test_any_text_reads_as_it_does_whole():
    rng = random.Random(0)
    for _ in range(300):
        text = json.dumps(random_value(rng, 3), indent=rng.choice([None, 0, 9]), ensure_ascii=rng.random() < 0.5)
        if rng.random() < 0.6:
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(["", ",", ",,", "]", "}", '"', "[", ":", " " * 30]) + text[at + 1 :]
        data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]), "surrogatepass")
        try:
            expected = json.loads(data)
        except ValueError:
            with pytest.raises(FoxfireError, match="not JSON"):
                whole(json_text.parse(data))
        else:
            assert whole(json_text.parse(data)) == expected, text


def test_no_call_of_the_parser_gets_more_than_a_step(monkeypatch):
    value = {"a": [[[index, "]"] for index in range(40)]] * 3, **{f"key {index}": [index] for index in range(40)}}
    lengths, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: lengths.append(len(text)) or loads(text))
    assert whole(json_text.parse(json.dumps(value).encode())) == value
    assert max(lengths) <= 24 + 2


def test_a_fault_is_placed_in_the_whole_text():
    with refused(Status.INVALID_VALUE, "line 31 column 1"):
        list(json_text.parse(b"[" + b"1,\n" * 30 + b"x, 2]"))


@pytest.mark.parametrize("size", [0, 1, 3, 7])
def test_elements_are_written_in_steps_as_one_array(size):
    pieces = list(json_text.dump_elements(np.arange(size)))
    assert json.loads(b"".join(pieces)) == list(range(size))
    assert max(map(len, pieces)) <= len(",0,1,2")
