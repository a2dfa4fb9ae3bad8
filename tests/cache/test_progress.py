"""A long compile says how it is going, and a quick one nothing."""

import json
import logging
import math
import pty
import sys

import numpy as np
import pytest

import foxfire
from foxfire import progress
from foxfire_server.cli import main
from foxfire_server.door.logs import Formatter
from tests.support.graphs import parse_model

MODEL = parse_model("g (float[N,4] x) => (float[N,4] y) { y = Add(x, w) }", w=np.arange(4, dtype=np.float32))


@pytest.fixture
def told(caplog, monkeypatch):
    """The records so far. Every compile counts as long."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    caplog.set_level(logging.INFO, progress.LOGGER.name)
    return lambda: [each for each in caplog.records if each.name == progress.LOGGER.name]


def test_a_long_compile_tells_its_stages_and_its_end(save, told):
    foxfire.Session(save(MODEL, "sum.onnx"))
    *during, last = told()
    stages = list(dict.fromkeys(each.fields["stage"] for each in during))
    assert stages[-3:] == ["lowering nodes", "generating kernels", "packing weights"]
    assert during[-1].getMessage().startswith("compiling 'sum': packing weights, 0 of 1 (")
    assert last.getMessage().startswith("compiling 'sum': done (")
    logged = json.loads(Formatter(as_json=True).format(during[-1]))
    assert logged.items() >= {"event": "compiling", "model": "sum", "stage": "packing weights", "total": 1}.items()


def test_a_quick_compile_a_cached_load_and_a_check_are_silent(save, told, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(progress, "QUIET_SECONDS", math.inf)
        foxfire.Session(path := save(MODEL))
    foxfire.Session(path)
    foxfire.check(path)
    assert told() == []


def test_records_keep_their_distance_and_a_failure_ends_them(told, monkeypatch):
    clock = iter([0, 1, 2, 2, 3, 4.5, 4.5, 5])
    monkeypatch.setattr(progress, "QUIET_SECONDS", 2)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with pytest.raises(KeyError), progress.compiling("m"):
        raise KeyError(list(progress.counted("counting", "abcd")))
    texts = ["counting, 1 of 4 (2 s)", "counting, 3 of 4 (4 s)", "failed (5 s)"]
    assert [each.getMessage() for each in told()] == [f"compiling 'm': {text}" for text in texts]


def run(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["run", *map(str, arguments)])


def test_a_command_shows_one_line_on_a_terminal_and_erases_it(save, told, monkeypatch, capsys):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "w") as writer, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", writer)
        run(save(MODEL))
        print("<end>", file=writer, flush=True)
        shown = b""
        while b"<end>" not in shown:
            shown += reader.read(4096)
    *_, last, after = shown.decode().split("\r\x1b[K")
    assert last.startswith("compiling 'model': packing weights") and "\n" not in last
    assert "compiling" not in after
    run(save(MODEL), "--threads", 3)
    assert "compiling" not in capsys.readouterr().err
