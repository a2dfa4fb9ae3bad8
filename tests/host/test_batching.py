import numpy as np
import pytest

import foxfire
from benchmarks.models import MODELS
from foxfire import Status, Trace
from foxfire.graph.loader import load
from foxfire.host.manager import Batching
from tests.support.host import PATIENCE, model_of, rows

TABLE = rows(10, 4)
LOOKUP = model_of(
    """g (int64[N,L] ids) => (float[N,L,4] found, float[N,L,4] negated) {
        found = Gather(table, ids)
        negated = Neg(found)
    }""",
    table=TABLE,
)


@pytest.fixture
def together(gate, new_host, backend):
    """Queues requests behind a busy device, lets them all go at once, and waits for them."""

    def run(model, requests, meanwhile=lambda runs: None, **settings):
        host = new_host(backend)
        network = host.add(load(model), name="m", batching=Batching(**settings))
        gate.occupy(gate.add_to(host))
        runs = [network.submit(*request, trace=Trace()) for request in requests]
        meanwhile(runs)
        gate.open()
        assert all(run.wait(PATIENCE) for run in runs)
        return runs

    return run


def ids(*values):
    return {"ids": np.int64(values).reshape(len(values), -1)}


def test_each_request_of_a_batch_gets_its_own_rows_and_outputs(together):
    runs = together(LOOKUP, [(ids(1), ["found"]), (ids(2, 3), ["negated"]), (ids(4, 5, 6), None)])
    assert [(run.merged, run.batch_size, run.leads_batch) for run in runs] == [
        (3, 6, True),
        (3, 6, False),
        (3, 6, False),
    ]
    table = TABLE[:, None]
    expected = [{"found": table[1:2]}, {"negated": -table[2:4]}, {"found": table[4:7], "negated": -table[4:7]}]
    for run, outputs in zip(runs, expected, strict=True):
        np.testing.assert_equal(run.result(), outputs)
        assert all(array.base is None for array in run.result().values()), "no result is a view of the batch"
        assert {"merge", "partition 0", "split", "queue"} <= {span.name for span in run.trace.spans}


def test_a_bad_request_fails_alone(together):
    first, bad, last = together(LOOKUP, [(ids(1),), (ids(2, 99),), (ids(3),)])
    assert bad.error.status == Status.INVALID_VALUE
    np.testing.assert_array_equal(first.result()["found"], [[TABLE[1]]])
    np.testing.assert_array_equal(last.result()["found"], [[TABLE[3]]])


def test_only_requests_of_one_shape_merge_and_only_up_to_the_size(together):
    requests = [
        ids(1),
        ids([1, 2]),
        ids(2),
        ids([3, 4]),
        ids(3, 4),
        ids(5),
        ids(1, 2, 3, 4),
        {"ids": np.zeros((0, 1), int)},
    ]
    runs = together(LOOKUP, [(request,) for request in requests], max_batch_size=3)
    assert [run.batch_size for run in runs] == [3, 2, 3, 2, 2, 3, 4, 0]
    for run, request in zip(runs, requests, strict=True):
        np.testing.assert_array_equal(run.result()["found"], TABLE[request["ids"]])


def test_a_request_whose_inputs_broadcast_over_rows_runs_alone(together):
    model = model_of("g (float[N,2] a, float[M,2] b) => (float[N,2] y) { y = Add(a, b) }")
    requests = [{"a": rows(2, 2), "b": rows(1, 2)}, {"a": rows(1, 2, seed=1), "b": rows(2, 2, seed=1)}]
    for run, request in zip(together(model, [(each,) for each in requests]), requests, strict=True):
        np.testing.assert_array_equal(run.result()["y"], request["a"] + request["b"])


def test_a_cancelled_request_is_left_out_of_the_batch(together):
    runs = together(LOOKUP, [(ids(1),), (ids(2),), (ids(3),)], lambda runs: runs[1].cancel())
    assert [run.error.status if run.error else run.merged for run in runs] == [2, Status.CANCELLED, 2]


NEIGHBOURS = {
    "one scale for the batch": "[culprit] q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "softmax over rows": "[culprit] y = Softmax<axis=0>(x)",
}


@pytest.mark.parametrize("nodes", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_a_model_whose_rows_affect_each_other_is_never_merged(together, backend, nodes):
    model = model_of(f"g (float[N,4] x) => (float[N,4] y) {{ {nodes} }}")
    requests = [{"x": rows(1, 4)}, {"x": 100 * rows(2, 4, seed=1)}]
    alone = foxfire.Session(model, backend)
    for run, request in zip(together(model, [(each,) for each in requests], max_delay=30), requests, strict=True):
        assert run.merged == 1
        np.testing.assert_array_equal(run.result()["y"], alone.run(None, request)[0])
    assert not alone.report.batchable
    assert "culprit" in alone.report.batching_reason


def test_a_delay_ends_when_the_batch_is_full(new_host):
    network = new_host().add(load(LOOKUP), name="m", batching=Batching(max_batch_size=3, max_delay=3600))
    early = network.submit(ids(1, 2))
    assert not early.started_ns
    np.testing.assert_array_equal(network.run(ids(3))["found"], [[TABLE[3]]])
    assert (early.result()["found"].shape, early.batch_size) == ((2, 1, 4), 3)
    straggler = network.submit(ids(1))
    network.release()
    assert straggler.outputs is not None


def test_a_lone_request_waits_out_the_delay(new_host):
    run = new_host().add(load(LOOKUP), name="m", batching=Batching(max_delay=0.05)).submit(ids(1))
    assert run.wait(PATIENCE)
    assert run.outputs is not None
    assert run.queue_ns >= 0.05e9


def test_a_request_that_leaves_a_running_batch_does_not_stop_the_others(gate, new_host):
    host = new_host("interpreter:ops=Gather", "interpreter:ops=Neg+Gate")
    network = host.add(load(LOOKUP), name="m", batching=Batching(max_batch_size=2, max_delay=3600))
    gate.occupy(gate.add_to(host))
    leaving, staying = network.submit(ids(1)), network.submit(ids(2))
    assert leaving.merged == 2
    leaving.cancel()
    assert (leaving.error.status, leaving.done) == (Status.CANCELLED, True)
    gate.open()
    np.testing.assert_array_equal(staying.result()["negated"], [[-TABLE[2]]])


@pytest.mark.models
@pytest.mark.parametrize(("name", "merged"), [("minilm", 3), ("minilm-int8", 1)])
def test_real_encoders_give_each_request_its_solo_answer(gate, new_host, name, merged):
    host, whole = new_host("cpu"), MODELS[name].feed("b1s128")
    network = host.add(load(MODELS[name].path), name=name, batching=Batching())
    requests = [{key: array[:, start : start + 16] for key, array in whole.items()} for start in (0, 16, 32)]
    solos = [network.run(request) for request in requests]
    gate.occupy(gate.add_to(host))
    runs = [network.submit(request) for request in requests]
    gate.open()
    for run, solo in zip(runs, solos, strict=True):
        for output, expected in solo.items():
            np.testing.assert_allclose(run.result()[output], expected, rtol=0, atol=1e-5 * np.abs(expected).max())
        assert run.merged == merged
    assert ("DynamicQuantizeLinear" in network.report.batching_reason) == (merged == 1)
