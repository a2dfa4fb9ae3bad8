"""Each form of decoder generates ONNX Runtime's text, and is packed if and only if that gives the same."""

import onnx
import pytest

from foxfire import Status
from foxfire.graph.loader import load
from foxfire.text.decoding import Decoder, is_decoder
from tests.support.decoders import CONTEXT, VOCABULARY, Oracle, prompt_of, tiny_decoder
from tests.support.graphs import refused
from tests.support.host import layers

PACKED = {
    "spelled out": {},
    "positions from the past's length": {"positions": "past"},
    "positions from the mask": {"positions": "mask"},
    "positions in a sliced table": {"positions": "sliced table"},
    "a window": {"window": 9},
    "merged": {"merged": True},
    "its own last position": {"last_only": True},
    "the standard operator": {"attention": "standard"},
    "the standard operator after a Concat": {"attention": "standard after Concat"},
    "group query": {"attention": "group query"},
    "group query with a window": {"attention": "group query", "window": 9},
}
CARRIED = {
    "alibi": {"alibi": True},
    "long-rope under an If": {"positions": "recoded under an If"},
    "chunked attention": {"window": 100, "near": "chunked"},
    "merged, with chunked attention": {"merged": True, "window": 100, "near": "chunked"},
    "a convolution's state": {"convolution": True},
    "merged, with alibi": {"merged": True, "alibi": True},
}
SLOW_ON_CPU = [{"window": 70}, {"merged": True}, {"attention": "standard"}, {"alibi": True}, {"convolution": True}]
ON_CPU = [{"attention": "group query"}, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW_ON_CPU)]


def assert_generates(decoder, model, lengths=(1, 18, 63, 290)):
    prompts, oracle = [prompt_of(length) for length in lengths], Oracle(model)
    generations = [decoder.start(prompt, max_tokens=6) for prompt in prompts]
    assert [list(each) for each in generations] == [oracle.greedy(prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("case", PACKED | CARRIED)
def test_text_matches_the_oracle(new_host, case):
    model = tiny_decoder(**(PACKED | CARRIED)[case])
    decoder = Decoder(new_host(), load(model), name="tiny", context_limit=CONTEXT)
    assert decoder.is_packed == (case in PACKED)
    assert_generates(decoder, model)


@pytest.mark.parametrize("options", ON_CPU, ids=str)
def test_text_matches_on_cpu(new_host, options):
    model = tiny_decoder(**options)
    assert_generates(Decoder(new_host("cpu"), load(model), name="tiny"), model)


@pytest.mark.parametrize("devices", [["card"], ["onnxruntime"], ["interpreter", "interpreter"]], ids=str)
def test_text_matches_on_other_devices(new_host, devices):
    model = tiny_decoder()
    assert_generates(Decoder(new_host(*devices), load(model), name="tiny", plan="balanced"), model, (5, 70))


def test_long_rope_takes_the_text_in_again_at_its_threshold(new_host):
    model = tiny_decoder(positions="recoded")
    config = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 20}
    assert_generates(Decoder(new_host(), load(model), name="tiny", config=config), model)


def test_a_prompt_stays_whole_if_its_length_changes_its_first_tokens(new_host):
    model = tiny_decoder(positions="recoded")
    (threshold,) = (each for each in model.graph.initializer if each.name == "short")
    threshold.raw_data = (270).to_bytes(8, "little")
    decoder = Decoder(new_host(), load(model), name="tiny")
    assert not decoder.is_packed
    assert_generates(decoder, model, [290])


@pytest.mark.parametrize(("window", "limit"), [(9, CONTEXT), (600, 1000)])
def test_a_window_that_only_a_long_prompt_shows_is_not_lost(new_host, window, limit):
    model = tiny_decoder(window=window, near="within a step")
    (table,) = (each for each in model.graph.initializer if each.name == "wpe")
    table.dims[0], table.raw_data = 3 * CONTEXT, 3 * table.raw_data
    decoder = Decoder(new_host(), load(model), name="tiny", context_limit=limit)
    assert not decoder.is_packed
    prompt = prompt_of(290)
    assert list(decoder.start(prompt, max_tokens=1)) == Oracle(model).greedy(prompt, 1)


@pytest.mark.parametrize("device", ["interpreter", "card"])
def test_a_prompt_stays_whole_if_its_tokens_see_later_ones(new_host, device):
    model = tiny_decoder(alibi=device == "interpreter")
    (causal,) = (node for node in model.graph.node if "causal" in node.output)
    causal.input[1] = "behind"
    host, prompt, runs = new_host(device), prompt_of(290), []
    decoder = Decoder(host, load(model), name="tiny")
    host.add_observer(runs.append)
    assert list(decoder.start(prompt, max_tokens=1)) == Oracle(model).greedy(prompt, 1)
    assert len(runs) == 1


def test_caches_may_be_of_another_type_outside(new_host):
    model, narrowed = (tiny_decoder("group query") for _ in range(2))
    graph = narrowed.graph
    for value in (each for each in (*graph.input, *graph.output) if "." in each.name):
        inner, value.name = value.name, f"{value.name}.outer"
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
        if inner.startswith("past"):
            graph.node.insert(0, onnx.helper.make_node("Cast", [value.name], [inner], to=onnx.TensorProto.FLOAT))
        else:
            graph.node.append(onnx.helper.make_node("Cast", [inner], [value.name], to=onnx.TensorProto.FLOAT16))
    decoder = Decoder(new_host(), load(narrowed), name="tiny")
    assert decoder.is_packed
    assert_generates(decoder, model, [18])


def test_a_cache_of_its_windows_size_is_made_to_grow(new_host):
    model, bounded = (tiny_decoder("group query", window=9) for _ in range(2))
    for node in bounded.graph.node:
        if node.op_type == "GroupQueryAttention":
            node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    assert_generates(Decoder(new_host(), load(bounded), name="tiny"), model, [18])


@pytest.mark.parametrize("attention", ["spelled", "group query"])
def test_caches_are_paired_by_the_graph(new_host, attention):
    model, renamed = tiny_decoder(attention), tiny_decoder(attention)
    graph = renamed.graph
    names = {each.name: f"x{index}" for index, each in enumerate([*graph.input, *graph.output]) if "." in each.name}
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in each] for each in (node.input, node.output))
    graph.output.reverse()
    assert_generates(Decoder(new_host(), load(renamed), name="tiny"), model, [18])


@pytest.mark.parametrize("options", [{}, {"attention": "group query"}, {"alibi": True}], ids=str)
def test_the_graph_gives_the_limits(new_host, options):
    decoder = Decoder(new_host(), load(tiny_decoder(**options)), name="tiny", context_limit=5000)
    assert (decoder.context_limit, decoder.vocabulary_size) == (CONTEXT, VOCABULARY)


def test_a_model_without_a_cache_is_refused(new_host):
    function = load(layers(1, 4))
    assert not is_decoder(function)
    with refused(Status.UNSUPPORTED_PROPERTY, "decoder-only", "no cache"):
        Decoder(new_host(), function, name="tiny")


@pytest.mark.parametrize(("name", "cause"), [("encoder_hidden_states", "an encoder"), ("pixel_values", "neither")])
def test_a_model_that_needs_more_than_tokens_is_refused(new_host, name, cause):
    model = tiny_decoder()
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["B", "E", 8]))
    with refused(Status.UNSUPPORTED_PROPERTY, "decoder-only", name, cause):
        Decoder(new_host(), load(model), name="tiny")
