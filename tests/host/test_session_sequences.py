import gc

import numpy as np
import pytest

from foxfire import Carried, Session, Status
from foxfire.graph.loader import load
from foxfire.host.manager import Batching
from tests.support.graphs import oracle_session, parse_model, refused

ADDER = (
    "g (float[N] x, float[N] before) => (float[N] total, float[N] after) { after = Add(before, x) total = Neg(after) }"
)
STATES = {"h": "next_h", "c": "next_c"}


def adder(**options):
    return Session(parse_model(ADDER), "interpreter", **{"carried": {"before": "after"}} | options)


def lstm():
    """As PyTorch exports one with batch_first: its states are [layers, N, size]."""
    graph = """g (float[N,1,3] x, float[1,N,4] h, float[1,N,4] c)
            => (float[N,1,1,4] y, float[1,N,4] next_h, float[1,N,4] next_c) {
        steps = Transpose<perm = [1, 0, 2]>(x)
        all, next_h, next_c = LSTM<hidden_size = 4>(steps, w, r, , , h, c)
        y = Transpose<perm = [2, 0, 1, 3]>(all)
    }"""
    random = np.random.default_rng(0)
    return parse_model(
        graph, w=random.standard_normal((1, 16, 3), np.float32), r=random.standard_normal((1, 16, 4), np.float32)
    )


def test_sequences_keep_their_own_state_and_can_be_forked():
    session = adder()
    assert [[each.name for each in side] for side in (session.get_inputs(), session.get_outputs())] == [
        ["x"],
        ["total"],
    ]
    first, second = session.open_sequence(), session.open_sequence({"before": [100]})
    del session
    gc.collect()
    assert [each.run(None, {"x": [2]})[0].item() for each in (first, second, first)] == [-2, -102, -4]
    with refused(Status.MISMATCHING_SHAPE):
        first.run(None, {"x": [[1]]})
    with adder().open_sequence(first.get_state()) as fork:
        assert fork.run(["total"], {"x": [1]})[0].item() == first.run(["total"], {"x": [1]})[0].item() == -5
    with refused(Status.INVALID_STATE, "closed"):
        fork.run(None, {"x": [1]})


def test_misuse_is_named():
    with refused(Status.INVALID_STATE, "needs a sequence"):
        adder().run(None, {"x": [1]})
    for pairs in ("before", [("before", "after")], {"before": 1}):
        with refused(Status.INVALID_PROPERTY, "a dict from inputs' names"):
            adder(carried=pairs)
    with refused(Status.INVALID_VALUE, "initial must be a dict"):
        adder().open_sequence(np.zeros(2))
    visible = adder(carried=[Carried("before", "after", initial=np.float32([5]), visible=True)])
    assert [each.item() for each in visible.open_sequence().run(None, {"x": [1]})] == [-6, 6]


@pytest.mark.parametrize("backend", ["interpreter", "cpu"])
def test_an_lstms_sequences_are_batched(new_host, backend):
    model, random = lstm(), np.random.default_rng(1)
    pairs, batching = [Carried(*each) for each in STATES.items()], Batching(3, max_delay=60)
    network = new_host(backend).add(load(model), name="lstm", carried=pairs, batching=batching)
    h, c = random.standard_normal((2, 1, 3, 4), np.float32)
    sequences = [network.open_sequence({"h": h[:, [row]], "c": c[:, [row]]}) for row in range(3)]
    for x in random.standard_normal((2, 3, 1, 3), np.float32):
        y, h, c = oracle_session(model).run(None, {"x": x, "h": h, "c": c})
        runs = [network.submit({"x": x[[row]]}, sequence=each) for row, each in enumerate(sequences)]
        np.testing.assert_allclose(np.concatenate([run.result()["y"] for run in runs]), y, atol=1e-5)
        assert [run.merged for run in runs] == [3, 3, 3]
    np.testing.assert_allclose(np.concatenate([each.read()["c"] for each in sequences], axis=1), c, atol=1e-5)
    two_rows = {"h": h[:, :2], "c": c[:, :2]}
    np.testing.assert_array_equal(network.open_sequence(two_rows).read()["h"], two_rows["h"], strict=True)
