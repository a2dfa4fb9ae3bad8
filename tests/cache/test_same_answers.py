"""A model from the cache is the model that a compile gives: the same report, spans, errors and bytes."""

import numpy as np
import pytest

from foxfire import Carried, FoxfireError, Session, Trace, ort
from foxfire.cache.sources import model_source
from foxfire.graph import loader
from foxfire.host import building
from foxfire.host.manager import HostManager
from foxfire.text import TextModel
from foxfire.text.decoding import Decoder
from tests.cpu import test_unplanned as unplanned
from tests.cpu.test_random_graphs import random_model
from tests.serving.models import affine
from tests.support import texts
from tests.support.decoders import prompt_of, tiny_decoder
from tests.support.encoders import encoder, right_padded
from tests.support.graphs import parse_model
from tests.support.host import layers
from tests.support.oracle import normal


def forbid_graph_work(patch):
    patch.setattr(loader, "open_model", lambda *_, **__: pytest.fail("the model was parsed"))
    patch.setattr(building, "build", lambda *_: pytest.fail("the model was compiled"))


def exactly(value):
    if isinstance(value, list):
        return [*map(exactly, value)]
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            value.flags.writeable,
            value.tolist() if value.dtype.hasobject else value.tobytes(),
        )
    return value


def outcome(session, outputs, feed):
    trace = Trace()
    try:
        results = exactly(session.run(outputs, feed, trace=trace))
    except FoxfireError as error:
        results = error.status, error.message
    return results, [span.name for span in trace.spans]


@pytest.fixture
def compare(save, monkeypatch):
    """Gives what `observe(session)` does, which must be the same without the cache, on filling it and from it."""

    def compare(model, observe, **options):
        def seen(source, state):
            with Session(source, **options) as session:
                assert session._network.cache_use.state == state, session._network.cache_use
                devices = session._network._host.devices
                accounts = [device.used_bytes for device in devices] if "devices" in options else None
                return observe(session), session.report, session.get_inputs(), session.get_outputs(), accounts

        path = save(model)
        with monkeypatch.context() as patch:
            patch.setattr("foxfire.limits.LIMITS.max_cache_bytes", 0)
            expected = seen(path, "skipped")
        assert seen(path, "stored") == expected
        forbid_graph_work(monkeypatch)
        assert seen(path, "found") == expected
        return expected[0]

    return compare


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))])
def test_random_graphs_with_new_shapes_and_chosen_outputs(compare, seed):
    model, shape = random_model(np.random.default_rng(seed))
    feeds = [{"x": normal(batch, *shape)} for batch in (1, 5, 0)]
    choices = None, [model.graph.output[0].name]
    compare(model, lambda session: [outcome(session, names, feed) for feed in feeds for names in choices])


@pytest.mark.parametrize("body", [body for body, _ in unplanned.BODIES.values()], ids=unplanned.BODIES)
def test_emulated_nodes_and_failed_assumptions(compare, body):
    model = parse_model(f"{unplanned.SIGNATURE} {{ {body} }}", w=normal(40, 50))
    feeds = [{"x": normal(80), "n": normal(length)} for length in (42, 1, 9)]
    planned, emulated, refused = compare(model, lambda session: [outcome(session, None, feed) for feed in feeds])
    assert planned[1] != emulated[1]
    assert isinstance(refused[0], tuple)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(("body", "w"), unplanned.PACKINGS.values(), ids=unplanned.PACKINGS)
def test_weights_in_every_packing(compare, body, w, precision):
    feeds = [unplanned.UNPLANNED, unplanned.UNPLANNED | {"n": normal(290)}]
    model = unplanned.model_with(body, w)
    compare(model, lambda session: [outcome(session, None, feed) for feed in feeds], precision=precision)


def test_weights_that_the_interpreter_reads_from_the_file(compare):
    compare(unplanned.recurrent_model(), lambda session: outcome(session, None, unplanned.UNPLANNED))


def test_strings_defaults_and_constant_outputs(compare):
    text = """g (string[N] s, int64[N] i, float[1] k) => (t, y, w) <float[1] k = {3}> {
        t = StringConcat(s, end) g = Gather(w, i) y = Mul(g, k) }"""
    model = parse_model(text, opset=20, end=np.array(["!"], object), w=normal(2000))
    feed = {"s": np.array(["a", "é"], object), "i": np.int64([1, 1999])}
    feeds = feed, feed | {"k": np.float32([5])}, feed | {"i": np.int64([1, 2000])}
    compare(model, lambda session: [outcome(session, None, each) for each in feeds])


def test_padding_is_skipped(compare):
    feeds = right_padded([9, 2, 4]), right_padded([5, 5])
    padded, full = compare(encoder(), lambda session: [outcome(session, None, feed) for feed in feeds], batching=True)
    assert "pack" in padded[1]
    assert "pack" not in full[1]


def test_carried_state(compare):
    model = parse_model("g (float[N,3] x, float[N,3] h) => (y, float[N,3] next) { next = Add(x, h) y = Tanh(next) }")

    def observe(session):
        with session.open_sequence() as sequence:
            steps = [exactly(sequence.run(None, {"x": normal(1, 3, seed=seed)})) for seed in range(3)]
            return steps, exactly(sequence.get_state()["h"])

    compare(model, observe, carried=[Carried("h", "next", normal(1, 3))], batching=True)


@pytest.mark.parametrize("plan", ["balanced", "replicated"])
def test_several_devices(compare, plan):
    feed = {"x": normal(3, 64)}
    compare(layers(4, 64), lambda session: outcome(session, None, feed)[0], devices=["cpu", "cpu"], plan=plan)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "is_packed"), [({"attention": "group query"}, True), ({"alibi": True}, False)])
def test_decoders(save, monkeypatch, options, is_packed):
    def tokens(model):
        with HostManager() as host:
            decoder = Decoder(host, model, name="tiny")
            assert decoder.is_packed == is_packed
            generated = [list(decoder.start(prompt_of(length), max_tokens=8)) for length in (1, 70)]
            return generated, decoder.context_limit, decoder.vocabulary_size, decoder.network.report

    path = save(tiny_decoder(**options))
    expected = tokens(loader.load(path))
    assert tokens(model_source(path)) == expected
    forbid_graph_work(monkeypatch)
    assert tokens(model_source(path)) == expected


def test_an_inference_session(save, monkeypatch):
    def seen(rows):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("N", rows)
        session = ort.InferenceSession(path, options)
        return session.get_inputs(), session.get_modelmeta(), exactly(session.run(None, {"x": normal(rows, 4)}))

    path = save(affine())
    expected = seen(2), seen(3)
    assert [inputs[0].shape for inputs, _, _ in expected] == [[2, 4], [3, 4]]
    forbid_graph_work(monkeypatch)
    assert (seen(2), seen(3)) == expected


def test_an_embedder_with_each_pooling(tmp_path, entries, monkeypatch):
    def vectors():
        answers = []
        for pooling in ("mean", "cls"):
            with TextModel(tmp_path, pooling=pooling) as model:
                answers.append(exactly(model.embed([" ".join(texts.WORDS[5:9]), texts.WORDS[6]])))
        return answers

    texts.write(tmp_path, texts.embedder_files())
    mean, first = vectors()
    assert mean != first
    forbid_graph_work(monkeypatch)
    assert vectors() == [mean, first]
