import tracemalloc

import numpy as np
import pytest

import foxfire
from foxfire import Status
from foxfire.limits import LIMITS
from tests.support.graphs import parse_model, refused, run_model

COUNTDOWN = """g (int64 trips, bool go, float[2] x) => (y, rows) {
    y, rows = Loop<body = b (int64 i, bool c, float[2] v) => (bool again, float[2] w, float[2] row) {
        w = Sub(v, one)  least = ReduceMin<keepdims=0>(w)  again = Greater(least, zero)  row = Identity(v)
    }>(INPUTS, x)
}"""
ENDLESS = """g (float[N] x) => (y OUTPUT) {
    y OUTPUT = Loop<body = b (int64 i, bool c, float[N] v) => (bool again, float[N] w ROW) {
        again = Identity(c)  w = Neg(v)  row = Abs(v)
    }>("", "", x)
}"""
NUMBERS = {"one": np.float32(1), "zero": np.float32(0)}


def lists(values):
    return [each.tolist() for each in values]


@pytest.mark.parametrize(
    ("inputs", "trips", "go", "count"),
    [
        ("trips, go", 2, True, 2),
        ("trips, go", 2**63 - 1, True, 3),
        ("trips, go", 5, False, 0),
        ("trips, go", -1, True, 0),
        ('"", go', 0, True, 3),
        ('trips, ""', 5, False, 3),
        ('trips, ""', 2, False, 2),
    ],
)
def test_loop_stops_at_its_count_or_its_condition(backend, inputs, trips, go, count):
    x = np.array([3, 4], np.float32)
    model = parse_model(COUNTDOWN.replace("INPUTS", inputs), **NUMBERS)
    y, rows = run_model(model, {"trips": np.array(trips), "go": np.array(go), "x": x}, backend)
    np.testing.assert_array_equal(y, x - count, strict=True)
    np.testing.assert_array_equal(rows, x - np.arange(count, dtype=np.float32)[:, None], strict=True)


def test_an_endless_loop_ends_at_the_deadline(backend):
    session = foxfire.Session(parse_model(ENDLESS.replace("OUTPUT", "").replace("ROW", "")), backend)
    with session, refused(Status.DEADLINE_EXCEEDED):
        session.run(None, {"x": np.ones(1, np.float32)}, timeout=0.1)


@pytest.mark.parametrize(
    ("limit", "status"), [("max_tensor_bytes", Status.NO_SYSTEM_MEMORY), ("max_run_bytes", Status.NO_DEVICE_MEMORY)]
)
def test_an_endless_loop_stays_within_the_memory_limits(backend, monkeypatch, limit, status):
    monkeypatch.setattr(LIMITS, limit, 8 << 20)
    with foxfire.Session(parse_model(ENDLESS.replace("OUTPUT", ", rows").replace("ROW", ", row")), backend) as session:
        tracemalloc.start()
        try:
            with refused(status, "Loop", limit):
                session.run(None, {"x": np.ones(1 << 14, np.float32)})
            assert tracemalloc.get_traced_memory()[1] < 24 << 20
        finally:
            tracemalloc.stop()


def test_a_carried_value_may_grow_but_a_scan_output_may_not(backend):
    graph = """g (int64 trips, float[1] x) => (y, rows) {
        y, rows = Loop<body = b (int64 i, bool c, float[N] v) => (bool again, float[M] w, float[K] row) {
            again = Identity(c)  w = Concat<axis=0>(v, x)  row = Identity(ROW)
        }>(trips, "", x)
    }"""
    feed = {"trips": np.array(2), "x": np.ones(1, np.float32)}
    assert lists(run_model(parse_model(graph.replace("ROW", "x")), feed, backend)) == [[1, 1, 1], [[1], [1]]]
    with refused(Status.MISMATCHING_SHAPE, "float32[1]", "float32[2]", "iteration 1"):
        run_model(parse_model(graph.replace("ROW", "v")), feed, backend)


def test_loop_gives_the_iteration_number_its_declared_rank_and_stacks_strings(backend):
    graph = """g (int64[1] trips) => (rows) {
        rows = Loop<body = b (int64[1] i, bool[1] c) => (bool[1] again, string[1] row) {
            again = Identity(c)  row = Cast<to=8>(i)
        }>(trips, "")
    }"""
    assert lists(run_model(parse_model(graph), {"trips": np.array([7])}, backend)) == [[[str(i)] for i in range(7)]]


def test_if_runs_only_the_branch_that_it_takes(backend):
    graph = """g (bool c, int64[1] x) => (y) {
        y = If<then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Div(x, x) }>(c)
    }"""
    with foxfire.Session(parse_model(graph), backend) as session:
        assert lists(session.run(None, {"c": np.array(True), "x": np.array([0])})) == [[0]]
        assert lists(session.run(None, {"c": np.array(False), "x": np.array([5])})) == [[1]]
        with refused(Status.INVALID_VALUE, "Div", "zero"):
            session.run(None, {"c": np.array(False), "x": np.array([0])})


RUNNING_SUM = "body = b (float[2] s, float[2] v) => (float[2] t, float[2] row) { t = Add(s, v)  row = Identity(t) }"


@pytest.mark.parametrize(
    "options",
    [
        "scan_input_axes=[1]",
        "scan_input_axes=[-1], scan_output_axes=[-1]",
        "scan_input_directions=[1]",
        "scan_output_directions=[1], scan_output_axes=[1]",
    ],
)
def test_scan_follows_its_axes_and_directions(backend, options):
    graph = f"g (float[2] s, float[2,2] x) => (y, rows) {{ y, rows = Scan<num_scan_inputs=1, {options}, BODY>(s, x) }}"
    model = parse_model(graph.replace("BODY", RUNNING_SUM.replace(" s,", " r,").replace("(s,", "(r,")))
    feed = {"s": np.array([100, 200], np.float32), "x": np.array([[1, 2], [4, 8]], np.float32)}
    assert lists(run_model(model, feed, backend)) == lists(run_model(model, feed, "oracle"))


def test_scan_of_opset_8_has_a_length_for_each_example(backend):
    graph = f"""g (int64[2] n, float[2,2] start, float[2,3,2] x) => (y, rows) {{
        y, rows = Scan<num_scan_inputs=1, directions=[1], {RUNNING_SUM}>(n, start, x)
    }}"""
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    feed = {"n": np.array([2, 1]), "start": np.zeros((2, 2), np.float32), "x": x}
    y, rows = lists(run_model(parse_model(graph, 8), feed, backend))
    assert y == [[2, 4], [6, 7]]
    assert rows == [[[2, 3], [2, 4], [0, 0]], [[6, 7], [0, 0], [0, 0]]]


def test_a_sequence_is_not_changed_by_what_is_made_of_it(backend):
    graph = """g (float[3] x, int64 at) => (parts, longer, shorter) {
        parts = SplitToSequence(x)  longer = SequenceInsert(parts, x, at)  shorter = SequenceErase(parts, at)
    }"""
    feed = {"x": np.array([1, 2, 3], np.float32), "at": np.array(-1)}
    with foxfire.Session(parse_model(graph), backend) as session:
        assert list(map(lists, session.run(None, feed))) == [[[1], [2], [3]], [[1], [2], [1, 2, 3], [3]], [[1], [2]]]
        with refused(Status.INVALID_VALUE, "SequenceErase", "position 3"):
            session.run(None, feed | {"at": np.array(3)})


def test_sequence_map_needs_sequences_of_one_length(backend):
    graph = """g (seq(float[N]) a, seq(float[N]) b) => (y) {
        y = SequenceMap<body = f (float[N] u, float[N] v) => (float[N] w) { w = Add(u, v) }>(a, b)
    }"""
    one = np.ones(1, np.float32)
    with foxfire.Session(parse_model(graph), backend) as session:
        assert session.run(None, {"a": [], "b": []}) == [[]]
        with refused(Status.MISMATCHING_SHAPE, "SequenceMap", "[1, 2]"):
            session.run(None, {"a": [one], "b": [one, one]})


def test_an_empty_optional_has_no_element_to_get(backend):
    model = parse_model(
        "g (optional(float[1]) x) => (has, y) { has = OptionalHasElement(x)  y = OptionalGetElement(x) }"
    )
    with foxfire.Session(model, backend) as session:
        assert lists(session.run(["has"], {"x": None})) == [False]
        with refused(Status.INVALID_VALUE, "OptionalGetElement", "empty"):
            session.run(None, {"x": None})
