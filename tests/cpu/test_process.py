"""Generated code in a process that does other things: handles signals, forks, and holds large arrays."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import foxfire
from foxfire.backends.cpu.machine import jit
from foxfire.compiler.run.blas import blas_threads
from tests.support.graphs import parse_model

# Each spends seconds in one step at the size 8000.
SPREAD = "s = Shape(x) e = Concat<axis=0>(s, s) m = Expand(x, e)"
LONG_STEPS = {
    "product": f"{SPREAD} y = MatMul(m, m)",
    "recurrence": """t = Tile(x, many) u = Unsqueeze(t, axes) z, y = RNN<hidden_size=8>(u, w, r)""",
}


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals need the main thread")
@pytest.mark.parametrize(("step", "threads"), [("product", 1), ("product", 2), ("recurrence", 1)])
def test_ctrl_c_stops_a_step_and_leaves_the_session_usable(step, threads):
    weights = {
        "w": np.ones((1, 8, 1), np.float32),
        "r": np.zeros((1, 8, 8), np.float32),
        "many": [1000],
        "axes": [1, 2],
    }
    session = foxfire.Session(
        parse_model(f"g (float[N] x) => (y) {{ {LONG_STEPS[step]} }}", **weights), threads=threads
    )
    small = {"x": np.ones(2, np.float32)}
    (before,) = session.run(None, small)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            timer.start()
            session.run(None, {"x": np.ones(8000, np.float32)})
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    # It came while this thread waited, and not after a call that nothing could interrupt.
    assert "_wait_for" in [entry.name for entry in caught.traceback]
    np.testing.assert_array_equal(session.run(None, small)[0], before)


def run_softmax():
    model = parse_model("g (float[2] x) => (y) <int64 a={0}> { s = Softmax(x) y = CumSum(s, a) }")
    np.testing.assert_array_equal(foxfire.Session(model).run(None, {"x": np.float32([3, 3])})[0], [0.5, 1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_another_thread_compiles_can_load():
    run_softmax()
    is_inside = threading.Event()

    def compile_slowly():
        with blas_threads(1), jit.LLVM_LOCK:
            is_inside.set()
            time.sleep(0.1)

    threading.Thread(target=compile_slowly).start()
    is_inside.wait()
    child = multiprocessing.get_context("fork").Process(target=run_softmax, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_run_needs_no_thread_but_its_callers(monkeypatch):
    model = parse_model("g (float[N] x) => (y) { y = Neg(x) }")
    session, x = foxfire.Session(model, threads=7), np.ones(100_000, np.float32)
    start = threading.Thread.start

    def start_unless_it_computes(thread):
        if thread.name in ("foxfire-compute", "foxfire-launch"):
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_unless_it_computes)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)
    before = set(threading.enumerate())
    session.run(None, {"x": x})
    assert [thread.name for thread in set(threading.enumerate()) - before].count("foxfire-compute") == 6


@pytest.mark.slow
def test_models_load_on_both_sides_of_large_arrays():
    program = """if True:
        import numpy as np, onnx.parser, foxfire
        held, x = [], np.float32([1, 2])
        for number in range(30):
            text = f'<ir_version: 9, opset_import: ["": 17]> g (float[2] x) => (y) <float c={{{number}}}>'
            model = onnx.parser.parse_model(text + "{ e = Mul(x, c) t = Tanh(e) y = Erf(t) }")
            held += [np.empty(3 << 30 if number % 10 == 0 else 1 << 18, np.uint8), foxfire.Session(model, threads=1)]
            assert held[-1].run(None, {"x": x})[0].max() < 0.85
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_a_load_ends_though_the_process_forks_all_the_while():
    program = """if True:
        import os, threading, time, numpy as np, foxfire
        from tests.support.graphs import node_model
        weights = np.random.default_rng(0).standard_normal((512, 512, 3, 3), np.float32)
        model, _ = node_model("Conv", [np.zeros((1, 512, 16, 16), np.float32), weights], constants=[1])
        foxfire.Session(model)
        loader = threading.Thread(target=lambda: [foxfire.Session(model) for _ in range(3)])
        loader.start()
        while loader.is_alive():
            time.sleep(0.003)
            os.waitpid(os.fork() or os._exit(0), 0)
    """
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True, timeout=120)
