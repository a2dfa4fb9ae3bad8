"""A process that finds its model in the cache imports nothing that reads, rewrites or compiles a graph."""

import gc
import json
import subprocess
import sys
import weakref

import numpy as np

import foxfire
from foxfire.backends.cpu.machine import memory
from foxfire_server import demo
from tests.support.graphs import parse_model

HEAVY = (
    *("google.protobuf", "ml_dtypes", "onnx", "onnx_ir", "scipy", "sympy", "threadpoolctl"),
    *("foxfire.analysis.shapes", "foxfire.graph.function", "foxfire.operators.record", "foxfire.passes"),
    *("foxfire.compiler.lower", "foxfire.backends.cpu.codegen", "foxfire.backends.cpu.lowering"),
)
PROGRAM = """
import json, sys
import numpy as np
import foxfire
session = foxfire.Session(sys.argv[1])
outputs = session.run(None, dict(np.load(sys.argv[2])))
print(json.dumps([[each.tolist() for each in outputs], list(sys.modules)]))
"""


def test_a_new_process_answers_alike_without_the_heavy_modules(tmp_path, monkeypatch):
    monkeypatch.setattr("foxfire.cache.keys.CUSTOM_OPERATORS", set())  # Those of other tests would change the key.
    session = foxfire.Session(demo.MODEL)
    feed = {session.get_inputs()[0].name: demo.load_digits("held_out")[0][:3]}
    np.savez(tmp_path / "feed.npz", **feed)
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, demo.MODEL, tmp_path / "feed.npz"])
    outputs, modules = json.loads(printed)
    assert outputs == [each.tolist() for each in session.run(None, feed)]
    assert [name for name in HEAVY if name in modules] == []


def test_the_process_that_compiles_keeps_no_second_copy_of_the_weights(save, monkeypatch):
    copies, allocate = [], memory.lasting_bytes

    def noting(size):
        array = allocate(size)
        copies.append(weakref.ref(array.base))
        return array

    monkeypatch.setattr(memory, "lasting_bytes", noting)
    weights = np.ones((1024, 1024), np.float32)
    path = save(parse_model("g (float[N,1024] x) => (float[N,1024] y) { y = MatMul(x, w) }", w=weights))
    gc.disable()
    try:
        with foxfire.Session(path):
            assert [each() is None for each in copies] == [True]
    finally:
        gc.enable()
