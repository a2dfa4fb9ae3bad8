"""Generated code apart from any one operator: its maths, targets, threads and cache."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import foxfire
from foxfire import Status
from foxfire.backends.cpu.machine import jit, walk
from foxfire.compiler.run import cache
from foxfire.context import RunContext
from tests.support.cpu import OTHER_TARGETS, Compiled, assert_compiles, codes, normal
from tests.support.graphs import node_model, parse_model, refused


def network():
    rng = np.random.default_rng(0)
    text = """g (float[N,32,H,W] x) => (float[N,?,70] y, int32[N,?,70] z) {
        a = Conv<pads=[1,1,1,1]>(x, w) b = Gelu(a) c = MaxPool<kernel_shape=[2,2]>(b) d = Reshape(c, rows)
        e = Transpose<perm=[0,2,1]>(d) f = MatMul(e, d) g = Softmax(f) h = MatMul(g, e) y = MatMul(h, v)
        q = QuantizeLinear(h, scale) z = MatMulInteger(q, u) }"""
    weights = {"w": normal(rng, 32, 32, 3, 3) / 50, "v": normal(rng, 32, 70), "u": codes(rng, np.int8, 32, 70)}
    return parse_model(text, rows=[0, 32, -1], scale=np.float32(0.1), **weights)


def feed(batch=2, size=14):
    return {"x": normal(np.random.default_rng(size), batch, 32, size, size)}


def assert_identical(got, expected):
    assert [each.tobytes() for each in got] == [each.tobytes() for each in expected]


FUNCTIONS = {
    "Exp": (np.exp, -87, 88),
    "Log": (np.log, 0, 3e38),
    "Erf": (scipy.special.erf, -6, 6),
    "Tanh": (np.tanh, -12, 12),
}


@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_vector_maths_is_within_its_stated_error(target, op_type):
    function, low, high = FUNCTIONS[op_type]
    x = np.arange(0, 1 << 32, 4099, dtype=np.uint32).view(np.float32)
    x = x[(x > low) & (x < high) & (np.abs(x) > 1e-37)]
    (got,) = Compiled(node_model(op_type, [x])[0], target).run({"in0": x})
    np.testing.assert_allclose(got, function(x.astype(np.float64)), rtol=5e-7)


@pytest.mark.slow
@pytest.mark.parametrize("other", OTHER_TARGETS, ids=lambda each: each.cpu)
def test_kernels_compile_for_other_processors(other):
    assert_compiles(network(), other, *walk.ROUTINES.values())


def test_new_shapes_call_no_compiler(monkeypatch):
    compiled = Compiled(network())
    monkeypatch.setattr(jit, "llvm", None)
    for batch, size in [(1, 3), (3, 9), (1, 20)]:
        (got, _), (expected, _) = compiled.run(feed(batch, size)), compiled.expected(feed(batch, size))
        np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())


def test_results_depend_on_neither_threads_nor_other_rows():
    alone, batch = Compiled(network(), threads=1), feed(3, 25)
    expected = alone.run(batch)
    assert_identical(alone.run({"x": batch["x"][1:2]}), [each[1:2] for each in expected])
    for threads in (2, 5):
        compiled = Compiled(network(), threads=threads)
        with ThreadPoolExecutor(4) as callers:
            for got in callers.map(compiled.run, [batch] * 12):
                assert_identical(got, expected)


def test_only_what_a_requested_output_reads_is_computed():
    text = "g (float[4] x, int64[N] i) => (float[4] a, float[N] b) { a = Relu(x) b = Gather(a, i) }"
    compiled, inputs = Compiled(parse_model(text)), {"x": np.float32([1, -2, 3, 4]), "i": np.array([9])}
    np.testing.assert_array_equal(compiled.run(inputs, names=["a"])[0], [1, 0, 3, 4])
    with refused(Status.INVALID_VALUE, "index 9"):
        compiled.run(inputs)


def test_bodies_and_emulated_nodes_sit_between_native_steps():
    text = """g (float[N,5] x, int64 n) => (float[N,5] y, float[M] z) {
        t = Transpose(x) r = Relu(t)
        y = Loop(n, , x) <body = b (int64 i, bool c, float[N,5] s) => (bool d, float[N,5] u) {
            d = Identity(c) m = MatMul(s, w) back = Transpose(r) a = Add(m, back) u = Tanh(a) }>
        at = NonZero(r) pairs = Transpose(at) picked = GatherND(t, pairs) z = Sqrt(picked) }"""
    rng = np.random.default_rng(0)
    compiled = Compiled(parse_model(text, w=normal(rng, 5, 5)), emulated=("Loop", "NonZero"))
    for rows, turns in [(3, 4), (1, 0), (0, 2)]:
        compiled.check({"x": normal(rng, rows, 5), "n": np.array(turns)})
    inputs = {"x": normal(rng, 2, 5), "n": np.array(1)}
    compiled.run(inputs, RunContext(trace := foxfire.Trace(foxfire.TraceLevel.OPERATOR)))
    assert any(span.args["op_type"] == "MatMul" and span.args["nodes"].count(",") for span in trace.spans)


def test_a_run_is_cancelled_between_chunks():
    products = " ".join(f"p{index + 1} = MatMul(p{index}, p0)" for index in range(400))
    compiled = Compiled(parse_model(f"g (float[N,N] p0) => (float[N,N] p400) {{ {products} }}"))
    context = RunContext(trace := foxfire.Trace())
    threading.Timer(0.2, context.cancel, [foxfire.FoxfireError(Status.CANCELLED, "stop")]).start()
    with refused(Status.CANCELLED):
        compiled.run({"p0": np.zeros((2000, 2000), np.float32)}, context)
    assert len(trace.spans) < 400


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_workers():
    compiled = Compiled(network())
    expected = compiled.run(feed())

    def child():
        assert_identical(compiled.run(feed()), expected)
        assert "foxfire-compute" in [thread.name for thread in threading.enumerate()]

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    assert process.exitcode == 0


class TestCache:
    @pytest.fixture(autouse=True)
    def _own_folder(self, tmp_path, monkeypatch):
        self.check()  # The pool's own code is compiled once for the process.
        self.folder, self.compiled = tmp_path / f"objects-{os.getuid()}", []
        monkeypatch.setenv("FOXFIRE_CACHE_DIR", str(tmp_path))
        original = jit.compile_object
        monkeypatch.setattr(jit, "compile_object", lambda *given: self.compiled.append(1) or original(*given))

    @staticmethod
    def check():
        model, inputs = node_model("Softmax", [np.float32([1, 2, 3])])
        Compiled(model).check(inputs)

    def compilations(self):
        self.compiled.clear()
        self.check()
        return len(self.compiled)

    def test_a_second_load_compiles_nothing(self):
        assert [self.compilations(), self.compilations()] == [1, 0]

    @pytest.mark.parametrize(
        "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + data[99:][::-1]]
    )
    def test_a_damaged_entry_is_replaced(self, damage):
        self.check()
        (entry,) = self.folder.iterdir()
        entry.write_bytes(damage(entry.read_bytes()))
        assert [self.compilations(), self.compilations()] == [1, 0]

    def test_a_folder_that_others_can_write_to_is_not_used(self):
        self.check()
        self.folder.chmod(0o777)
        assert self.compilations() == 1

    def test_a_folder_that_cannot_be_made_only_costs_time(self):
        self.folder.write_text("a file")
        assert [self.compilations(), self.compilations()] == [1, 1]

    def test_the_oldest_entries_go_when_it_is_full(self, monkeypatch):
        for age, key in enumerate("abc"):
            cache.write(key, bytes(1000))
            os.utime(self.folder / key, (100 - age, 100 - age))
        monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2500)
        cache.trim()
        assert sorted(os.listdir(self.folder)) == ["a", "b"]
