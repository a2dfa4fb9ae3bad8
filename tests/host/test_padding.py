import functools

import numpy as np
import pytest

import foxfire
from foxfire import Status, Trace
from foxfire.graph.loader import load
from foxfire.host.manager import Batching
from foxfire.host.running.batching import RaggedRows
from foxfire.quantization import quantize
from tests.support.encoders import (
    POSITIONS,
    VOCABULARY,
    encoder,
    fused_encoder,
    random_batch,
    right_padded,
    run_and_count,
)
from tests.support.graphs import oracle_session, refused
from tests.support.host import PATIENCE
from tests.support.oracle import assert_same

SKIPPING = [
    ("lowest", "first", "plain"),
    ("-10000", "mean", "flattened"),
    pytest.param("relative", "max", "by row and position", marks=pytest.mark.slow),
    pytest.param("-inf", "product", "plain", marks=pytest.mark.slow),
    pytest.param("filled", "sliced", "plain", marks=pytest.mark.slow),
    pytest.param("window", "mean", "plain", marks=pytest.mark.slow),
]
UNPROVED = [
    ("none", "first", "plain"),
    ("lowest", "unmasked mean", "plain"),
    ("lowest", "running sum", "plain"),
    ("lowest", "first", "dynamically quantized"),
]


@functools.cache
def loaded(*kind, **options):
    model = fused_encoder(kind[1]) if kind[0] == "fused" else encoder(*kind, **options)
    return foxfire.Session(model, threads=1), oracle_session(model)


def tokens_computed(kind, feed, outputs=("y",), **options):
    """It also checks the answer. None if the run was not packed."""
    session, oracle = loaded(*kind, **options)
    results, tokens = run_and_count(session, list(outputs), feed)
    for got, expected in zip(results, oracle.run(list(outputs), feed), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True, err_msg=str(feed))
    return tokens


@pytest.mark.parametrize(("masking", "head", "feed"), SKIPPING)
def test_only_the_kept_positions_are_computed_and_any_mask_is_answered(masking, head, feed):
    kind, batch = (masking, head, feed), right_padded([9, 1, 4])
    assert tokens_computed(kind, batch) == 14
    batch["b"][0, 2:5] = 0
    assert tokens_computed(kind, batch) == 11
    rng = np.random.default_rng(0)
    packed = [tokens_computed(kind, random_batch(rng)) is not None for _ in range(60)]
    assert 10 < sum(packed) < 60


@pytest.mark.slow
@pytest.mark.parametrize("mask", ["raw", "counted"])
def test_fused_attention_skips_what_its_mask_index_hides(mask):
    kind, batch = ("fused", mask), right_padded([9, 1, 4])
    assert tokens_computed(kind, batch) == 14
    batch["b"][0, 2:5] = 0
    # A count takes the tokens to be the first ones, so it does not hide a hole.
    assert tokens_computed(kind, batch) == {"raw": 11, "counted": None}[mask]


@pytest.mark.parametrize("kind", UNPROVED, ids=" ".join)
def test_nothing_is_skipped_where_masked_positions_reach_the_output(kind):
    report = foxfire.check(encoder(*kind))
    assert report.ok
    assert report.unpadded_outputs == ()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [("weak", "first"), ("inverted", "first"), ("lowest", "leaky mean")], ids=" ".join)
def test_a_mask_that_does_not_hide_is_found_out_by_the_run(kind):
    assert tokens_computed(kind, right_padded([9, 1, 4])) is None


@pytest.mark.parametrize("masking", ["-10000", "filled with -10000"])
def test_a_mild_mask_does_not_hide_scores_that_can_make_up_for_it(masking):
    model, feed = encoder(masking), right_padded([9, 1, 2, 1, 1])
    assert foxfire.check(model).unpadded_outputs == ("y",)
    (queries,) = (each for each in model.graph.initializer if each.name == "wq1")
    queries.raw_data = (np.frombuffer(queries.raw_data, np.float32) * 1e5).tobytes()
    (got,), tokens = run_and_count(foxfire.Session(model, threads=1), None, feed)
    assert tokens is None
    np.testing.assert_allclose(got, oracle_session(model).run(None, feed)[0], atol=1e-4)


@pytest.mark.slow
def test_the_nan_of_a_masked_query_that_sees_no_key_still_spreads():
    session, _ = loaded("both ways", "first")
    assert np.isnan(session.run(None, right_padded([9, 4]))[0]).all(1).tolist() == [False, True]


def test_a_long_text_merges_only_with_those_of_about_its_length():
    batcher = RaggedRows(Batching(), load(encoder()).inputs, {}, ["y"])
    keys = [batcher.classify_ragged(right_padded([length]))[1] for length in (1, 256, 257, 512, 4000)]
    assert list(map(keys.index, keys)) == [0, 0, 2, 2, 4]


def test_a_pick_is_packed_only_while_its_position_is_kept():
    right = right_padded([9, 1, 4])
    left = {name: each[:, ::-1].copy() for name, each in right.items()}
    assert [tokens_computed(("lowest", "first", "plain"), each) for each in (right, left)] == [14, None]
    assert [tokens_computed(("lowest", "final"), each) for each in (right, left)] == [None, 14]


def test_an_output_with_every_position_is_computed_in_full():
    kind, feed = ("lowest", "first"), right_padded([9, 1, 4])
    assert foxfire.check(encoder(*kind, hidden=True)).unpadded_outputs == ("y",)
    assert tokens_computed(kind, feed, ["y"], hidden=True) == 14
    assert tokens_computed(kind, feed, ["y", "hidden"], hidden=True) is None


def test_odd_inputs_run_as_they_are():
    kind, feed = SKIPPING[0], right_padded([9, 1, 4])
    assert tokens_computed(kind, right_padded([9, 9])) is None
    assert tokens_computed(kind, feed | {"b": feed["b"][2:]}) is None, "one mask for all rows"
    assert tokens_computed(kind, right_padded([POSITIONS - 4] * 2 + [1])) > POSITIONS, "more tokens than positions"


def test_faults_under_the_mask_are_still_errors():
    session, _ = loaded(*SKIPPING[0])
    feed = right_padded([9, 1, 4])
    feed["a"][1, 5] = VOCABULARY
    with refused(Status.INVALID_VALUE, "Gather"):
        session.run(None, feed)
    with refused(Status.INVALID_VALUE, "Gather"):
        session.run(None, right_padded([2, 3], length=POSITIONS + 1))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "lengths"), [("1,9", [4]), ("N,9", [9, 2]), ("2,L", [9, 2])])
def test_fixed_dimensions_are_packed_too(shape, lengths):
    assert tokens_computed(("lowest", "mean"), right_padded(lengths, length=9), shape=shape) == sum(lengths)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantized_weights_serve_the_packed_form_too(precision):
    model, feed = quantize(encoder(width=256), mode="weight-only", precision=precision), right_padded([9, 2, 4])
    (got,), tokens = run_and_count(foxfire.Session(model, threads=1), None, feed)
    assert tokens == 15
    assert_same(got, foxfire.Session(model, backend="interpreter").run(None, feed)[0], 1e-3)


def test_check_says_where_padding_is_skipped_and_weights_count_once():
    model = encoder(width=256)
    report = foxfire.check(model)
    assert (report.status, report.unpadded_outputs) == (Status.SUCCESS, ("y",))
    assert report.memory_bytes < 1.2 * model.ByteSize()
    assert foxfire.check(model, backend="interpreter").unpadded_outputs == ()
    assert foxfire.check(model, devices=["cpu", "cpu"], plan="balanced").unpadded_outputs == ()
    assert foxfire.check(model, devices=["cpu", "cpu"], plan="replicated").unpadded_outputs == ("y",)


def test_ragged_runs_merge_whatever_their_lengths(gate, new_host):
    kind, host = ("lowest", "first"), new_host("cpu")
    network = host.add(load(encoder(*kind, hidden=True)), name="m", batching=Batching())
    feeds = [right_padded(lengths, seed) for seed, lengths in enumerate([[3], [9, 2], [5], [4], [6]])]
    asked = [("y", True), ("y", True), ("y", True), ("y", False), ("hidden", True)]
    gate.occupy(gate.add_to(host))
    runs = [
        network.submit(feed, [name], ragged=ragged, trace=Trace())
        for feed, (name, ragged) in zip(feeds, asked, strict=True)
    ]
    gate.open()
    assert all(run.wait(PATIENCE) for run in runs)
    assert [run.merged for run in runs] == [3, 3, 3, 1, 1]
    assert [span.args for span in runs[0].trace.spans if span.name == "pack"] == [{"tokens": "19", "positions": "36"}]
    _, oracle = loaded(*kind, hidden=True)
    for run, feed, (name, _) in zip(runs, feeds, asked, strict=True):
        np.testing.assert_allclose(run.result()[name], oracle.run([name], feed)[0], atol=1e-4, strict=True)
