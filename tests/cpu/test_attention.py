"""The attention primitive: every dialect against the interpreter, and packed tokens against their plain sequences."""

import tracemalloc

import numpy as np
import pytest
from onnx import helper

from foxfire import Status, Support
from foxfire.analysis.shapes import analyze
from foxfire.backends import create_backend
from foxfire.backends.cpu import CpuBackend
from foxfire.compiler import executable
from foxfire.context import RunContext
from foxfire.graph.loader import load
from foxfire.limits import PAGE_TOKENS
from foxfire.operators.attention.packed import layer_floats
from foxfire.operators.record import MICROSOFT, PRIVATE
from foxfire.passes import optimize
from foxfire.passes.attention import find_attentions
from foxfire.passes.decompose import decompose
from tests.kernels.test_microsoft import NODES
from tests.support.cpu import OTHER_TARGETS, Compiled, assert_compiles, guarded, normal, spoiled
from tests.support.graphs import make_model, node_model, parse_model, refused, run_model
from tests.support.oracle import assert_same


@pytest.fixture
def planned(monkeypatch):
    """No input may be left to the interpreter."""
    monkeypatch.setattr(executable, "InterpretedFunction", None)


def standard(rng, length, keys, past=0, mask=None, *, heads=(4, 2), sizes=(19, 70), lengths=None, **attributes):
    inputs = [normal(rng, 2, heads[0], length, sizes[0]), *(normal(rng, 2, heads[1], keys, size) for size in sizes)]
    inputs += [mask, *(normal(rng, 2, heads[1], past, size) if past else None for size in sizes), lengths]
    model, feed = node_model("Attention", inputs, attributes, opset=25, outputs=3 if past else 1)
    for info in model.graph.input[:3]:
        info.type.tensor_type.shape.dim[2].dim_param = "length"
    return model, feed


STANDARD = {
    "several spans and segments": lambda rng: standard(rng, 141, 531),
    "causal, after a past": lambda rng: standard(rng, 75, 75, 259, is_causal=1),
    "one token over a long past": lambda rng: standard(rng, 1, 1, 777, heads=(3, 1), is_causal=1),
    "a window": lambda rng: standard(rng, 330, 330, left_window_size=70, right_window_size=3),
    "lengths, and queries before the first key": lambda rng: standard(
        rng, 9, 300, lengths=np.array([4, 290]), is_causal=1
    ),
    "a capped bias": lambda rng: standard(rng, 5, 261, mask=normal(rng, 4, 5, 261), softcap=1.5, scale=-0.4),
    "a short mask with blind rows": lambda rng: standard(rng, 7, 300, mask=normal(rng, 2, 1, 7, 3) > 0.5),
}


@pytest.mark.parametrize("case", STANDARD.values(), ids=STANDARD)
def test_standard_attention(target, rng, case, planned):
    model, feed = case(rng)
    Compiled(model, target).check(feed)


def test_nan_and_infinity_reach_only_the_queries_that_read_them(target, rng, planned):
    model, feed = standard(rng, 20, 300)
    compiled = Compiled(model, target)
    for name in feed:
        compiled.check(feed | {name: spoiled(rng, feed[name])})


@pytest.mark.parametrize(("length", "keys"), [(0, 5), (3, 0)])
def test_no_queries_or_no_keys(target, rng, length, keys):
    model, feed = standard(rng, length, keys)
    Compiled(model, target).check(feed)


def test_standard_attention_matches_onnx_runtime(rng):
    inputs = [normal(rng, 2, 6, 70, 16), *normal(rng, 2, 2, 2, 70, 16), None, *normal(rng, 2, 2, 2, 300, 16)]
    model, feed = node_model("Attention", inputs, {"is_causal": 1, "softcap": 3.0}, opset=23, outputs=3)
    for backend in ("cpu", "interpreter"):
        assert_same(run_model(model, feed, backend), run_model(model, feed, "oracle"))


DIALECTS = {name: case for name, case in NODES.items() if case[0].endswith("Attention")}
SPECIAL = ("another layer", "whole chunks", "window-sized", " bits", "fixed cache")


@pytest.mark.slow
@pytest.mark.parametrize("name", DIALECTS)
def test_the_microsoft_dialects(target, name, planned):
    op_type, inputs, attributes, outputs = DIALECTS[name]
    constants = [1, 7] if op_type == "QAttention" else []
    model, feed = node_model(op_type, inputs, attributes, domain=MICROSOFT, outputs=outputs, constants=constants)
    Compiled(model, target, emulated=[op_type] * any(word in name for word in SPECIAL)).check(feed, 1e-4)


def decoder_layer(rng, dtype, **attributes):
    """As onnxruntime-genai writes one, with the lengths taken from a mask."""
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    settings = "".join(f", {name} = {value}" for name, value in attributes.items())
    text = f"""g ({kind}[B,S,160] x, {kind}[B,2,P,16] keys, {kind}[B,2,P,16] values, int64[B,T] mask)
        => ({kind}[B,S,96] y, {kind}[B,2,N,16] new_keys, {kind}[B,2,N,16] new_values)
        <int64 one = {{1}}, int64[1] axes = {{1}}> {{
        ends = ReduceSum<keepdims = 0>(mask, axes) last = Sub(ends, one) last32 = Cast<to = 6>(last)
        shape = Shape(mask) total = Gather(shape, one) total32 = Cast<to = 6>(total)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads = 6, kv_num_heads = 2, do_rotary = 1
            {settings}>(x, , , keys, values, last32, total32, cos, sin) }}"""
    angles = normal(rng, 400, 8)
    model = parse_model(text, cos=np.cos(angles).astype(dtype), sin=np.sin(angles).astype(dtype))
    model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return model


def decoder_feed(rng, dtype, length, past, ends):
    keys, values = normal(rng, 2, len(ends), 2, past, 16, dtype=dtype)
    mask = np.arange(past + length) < np.array(ends)[:, None]
    return {"x": normal(rng, len(ends), length, 160, dtype=dtype), "keys": keys, "values": values, "mask": mask * 1}


@pytest.mark.parametrize(("dtype", "attributes"), [(np.float32, {}), (np.float16, {"local_window_size": 40})])
def test_group_query_attention_is_native_from_prompt_to_token(target, rng, dtype, attributes, planned):
    if dtype == np.float16 and not target.converts_float16:
        pytest.skip("float16 is emulated at this width")
    model = decoder_layer(rng, dtype, **attributes)
    compiled = Compiled(model, target)
    for step in ((70, 0, [70, 9]), (1, 300, [301, 4]), (5, 290, [295])):
        feed = decoder_feed(rng, dtype, *step)
        compiled.check(feed)
    assert_same(compiled.run(feed), run_model(model, feed, "oracle"), 1e-5 if dtype == np.float32 else 4e-3)


def test_a_total_length_that_is_an_input_may_change(target, planned):
    _, inputs, attributes, _ = NODES["GroupQueryAttention of a token"]
    model, feed = node_model("GroupQueryAttention", inputs, attributes, domain=MICROSOFT, outputs=3)
    compiled = Compiled(model, target)
    for last_keys, total in (([5, 2], 6), ([3, 0], 4), ([5, 5], 9)):
        compiled.check(feed | {"in5": np.array(last_keys, np.int32), "in6": np.full_like(feed["in6"], total)})
    for total, status in ((-1, Status.INVALID_VALUE), (5, Status.INVALID_VALUE), (2**31 - 1, Status.NO_SYSTEM_MEMORY)):
        with refused(status):
            compiled.run(feed | {"in6": np.full_like(feed["in6"], total)})


def test_only_a_picked_query_is_computed():
    text = """g (float[B,S,8] x, bool[B,1,1,S] mask) => (float[B,8] y) <int64 first = {0}> {
        q = MatMul(x, w) all = Attention<q_num_heads = 2, kv_num_heads = 2>(q, x, x, mask)
        y = Gather<axis = 1>(all, first) }"""
    model = parse_model(text, opset=23, w=np.tri(8, dtype=np.float32))
    function = decompose(optimize(load(model)))
    (node,) = (each for each in function.graph if each.op_type == "BatchedAttention")
    assert analyze(function)[node.outputs[0]].shape[2] == 1
    rng = np.random.default_rng(0)
    Compiled(model).check({"x": normal(rng, 2, 5, 8), "mask": normal(rng, 2, 1, 1, 5) > 0})


def test_lengths_that_do_not_fit_the_cache_are_refused(target, rng):
    compiled = Compiled(decoder_layer(rng, np.float32), target)
    for mask in ([[0] * 6], [[9] * 6], [[1] * 8]):
        with refused(Status.INVALID_VALUE, "GroupQueryAttention"):
            compiled.run(decoder_feed(rng, np.float32, 1, 5, [6]) | {"mask": np.array(mask)})


SPELLED = """g (float[B,6,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v, float[B,2,P,8] past_k, float[B,2,P,8] past_v,
        float[B,1,S,T] mask) => (float[B,6,S,8] y, float[B,2,T,8] keys, float[B,2,T,8] values)
    <int64[1] two = {2}, int64[5] thrice = {1, 1, 3, 1, 1}, int64[4] joined = {0, 6, -1, 8}, float root = {0.6}> {
    keys = Concat<axis = -2>(past_k, k) values = Concat<axis = -2>(past_v, v)
    k5 = Unsqueeze(keys, two) k3 = Expand(k5, thrice) k6 = Reshape(k3, joined)
    v5 = Unsqueeze(values, two) v3 = Expand(v5, thrice) v6 = Reshape(v3, joined)
    turned = Transpose<perm = [0, 1, 3, 2]>(k6) a = Mul(q, root) b = Mul(turned, root)
    products = MatMul(a, b) scores = Add(products, mask) weights = Softmax<axis = -1>(scores)
    y = MatMul(weights, v6) }"""


def test_spelled_out_heads_are_shared_and_not_copied(target, rng, planned):
    model = parse_model(SPELLED)
    function = optimize(load(model))
    (found,) = find_attentions(function, analyze(function))
    assert [each.name for each in (found.key, found.value, *found.past)] == ["k", "v", "past_k", "past_v"]
    assert (found.heads, found.kv_heads, found.scale) == (6, 2, pytest.approx(0.36))
    assert sorted(node.op_type for node in decompose(function).graph) == ["BatchedAttention", "Concat", "Concat"]
    mask = np.where(normal(rng, 2, 1, 3, 293) > 0, 0, -np.inf).astype(np.float32)
    mask[0, 0, 1], mask[1, 0, 2] = -np.inf, np.finfo(np.float32).min
    parts = [normal(rng, 2, 6, 3, 8), *normal(rng, 2, 2, 2, 3, 8), *normal(rng, 2, 2, 2, 290, 8), mask]
    Compiled(model, target).check(dict(zip(("q", "k", "v", "past_k", "past_v", "mask"), parts, strict=True)))


def test_the_guard_after_softmax_turns_a_nan_score_into_zeros(target, rng, planned):
    guard = "zero = Constant<value_float = 0.0>() bad = IsNaN(weights) safe = Where(bad, zero, weights) y = MatMul(safe"
    model = parse_model(SPELLED.replace("y = MatMul(weights", guard))
    assert "BatchedAttention" in {node.op_type for node in decompose(optimize(load(model))).graph}
    q, (k, v), (past_k, past_v) = normal(rng, 2, 6, 3, 8), normal(rng, 2, 2, 2, 3, 8), normal(rng, 2, 2, 2, 290, 8)
    mask = np.zeros((2, 1, 3, 293), np.float32)
    q[0, 0, 0, 0], mask[0, 0, 1, 280], mask[0, 0, 2] = np.nan, np.inf, -np.inf
    past_k[1, 0, 5, 0], past_v[1, 0, 270, 3] = np.nan, np.inf
    feed = {"q": q, "k": k, "v": v, "past_k": past_k, "past_v": past_v, "mask": mask}
    for threads in (1, 2):
        Compiled(model, target, threads).check(feed)


# PyTorch's newer exporter leaves the heads to a -1, beside the batch of another input, and keeps the cache outside.
EXPORTED = """g (float[B,S,48] x, float[B,2,S,8] k, float[B,2,S,8] v, float[B,2,P,8] past_k, float[B,2,P,8] past_v)
        => (float[B,6,S,8] y, float[B,2,T,8] keys, float[B,2,T,8] values)
    <int64[1] two = {2}, int64[5] thrice = {1, 1, 3, 1, 1}, int64[4] joined = {0, 6, -1, 8}, int64[2] rest = {-1, 8}> {
    batch = Shape<end = 1>(past_v) length = Shape<start = 1, end = 2>(x) target = Concat<axis = 0>(batch, length, rest)
    parted = Reshape<allowzero = 1>(x, target) q = Transpose<perm = [0, 2, 1, 3]>(parted)
    keys = Concat<axis = -2>(past_k, k) values = Concat<axis = -2>(past_v, v)
    k5 = Unsqueeze(keys, two) k3 = Expand(k5, thrice) k6 = Reshape(k3, joined)
    v5 = Unsqueeze(values, two) v3 = Expand(v5, thrice) v6 = Reshape(v3, joined)
    y = Attention<is_causal = CAUSAL>(q, k6, v6) }"""


@pytest.mark.parametrize("is_causal", [0, 1])
def test_a_cache_outside_the_standard_operator_is_found(target, rng, is_causal, planned):
    model = parse_model(EXPORTED.replace("CAUSAL", str(is_causal)), opset=23)
    function = optimize(load(model))
    (found,) = find_attentions(function, analyze(function))
    # A causal node counts from the first key, so the Concat's first part is not its past.
    assert (found.heads, found.kv_heads, found.past is None) == ((6, 6, True) if is_causal else (6, 2, False))
    parts = [normal(rng, 2, 3, 48), *normal(rng, 2, 2, 2, 3, 8), *normal(rng, 2, 2, 2, 9, 8)]
    Compiled(model, target).check(dict(zip(("x", "k", "v", "past_k", "past_v"), parts, strict=True)))


def test_a_layer_that_turns_out_to_bring_no_keys_reads_the_cache(target):
    _, inputs, attributes, _ = NODES["GroupQueryAttention of a prompt, on another layer's cache"]
    inputs = [*inputs[:7], *np.ones((2, 9, 8), np.float32)]
    options = {"domain": MICROSOFT, "outputs": 3, "constants": [6, 7, 8]}
    model, feed = node_model("GroupQueryAttention", inputs, attributes | {"do_rotary": 1}, **options)
    for info in model.graph.input[:3]:
        info.type.tensor_type.shape.dim[1].dim_param = f"{info.name} length"
    Compiled(model, target).check(feed)


def test_the_interpreter_holds_no_whole_matrix_of_scores():
    q = np.ones((1, 1, 3000, 2), np.float32)
    model, feed = node_model("Attention", [q, q, q], {"is_causal": 1}, opset=23)
    tracemalloc.start()
    try:
        (y,) = run_model(model, feed)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(y, q)
    assert peak < 3000 * 3000 * 4


HEADS, KV_HEADS, SIZE, VALUE_SIZE, PAGES, LAYER_START = 6, 2, 22, 35, 24, 48
PACKED_INPUTS = ("q", "k", "v", "offsets", "cache", "pages", "past", "cos", "sin", "sinks")


def packed_function(feed, **attributes):
    """No model may name the private operator, so the node is given its domain after loading."""
    names = [name if name in feed else "" for name in PACKED_INPUTS]
    settings = {"heads": HEADS, "kv_heads": KV_HEADS, "cache_offset": LAYER_START} | attributes
    model = make_model([helper.make_node("PackedAttention", names, ["y"], domain="test", **settings)], feed, ["y"])
    for info in model.graph.input:
        for axis in {"offsets": [0], "past": [0], "pages": [0, 1]}.get(info.name, [1] * (info.name in "qkv")):
            info.type.tensor_type.shape.dim[axis].dim_param = f"{info.name}{axis}"
    function = load(model)
    function.graph[0].domain = PRIVATE
    return function


def runner(backend, feed, **attributes):
    function = packed_function(feed, **attributes)
    assert [each.support for each in backend.assess(function).verdicts.values()] == [Support.NATIVE]
    compiled = backend.compile(function)
    return lambda given: compiled.run(given, ["y"], RunContext())["y"]


class Sequences:
    """Three sequences, each of which can be fed in any steps. The cache starts as NaN, and its pages are shuffled."""

    def __init__(self, rng, lengths=(400, 70, 300)):
        widths = {"q": HEADS * SIZE, "k": KV_HEADS * SIZE, "v": KV_HEADS * VALUE_SIZE}
        self.tokens = [{name: normal(rng, length, width) for name, width in widths.items()} for length in lengths]
        self.pages = rng.permutation(PAGES).reshape(3, -1)
        self.pages[np.arange(PAGES // 3) * PAGE_TOKENS >= np.array(lengths)[:, None]] = -1
        angles = normal(rng, max(lengths), 9)
        self.tables = {"cos": np.cos(angles), "sin": np.sin(angles), "sinks": normal(rng, HEADS)}
        self.forget()

    def forget(self):
        floats = LAYER_START + layer_floats(KV_HEADS, SIZE, VALUE_SIZE)
        self.cache = guarded(np.full((PAGES, floats), np.nan, np.float32))

    def feed(self, *steps):
        """A step is a sequence's number, its first new token and its end."""
        feed = {name: np.concatenate([self.tokens[s][name][a:b] for s, a, b in steps])[None] for name in "qkv"}
        feed["offsets"] = np.cumsum([0, *(end - first for _, first, end in steps)])
        feed |= {"pages": self.pages[[each[0] for each in steps]], "past": np.array([each[1] for each in steps])}
        return {name: guarded(each) for name, each in (feed | self.tables).items()} | {"cache": self.cache}

    def expected(self, number, **attributes):
        """GroupQueryAttention of the whole sequence."""
        q, k, v = (self.tokens[number][name][None] for name in "qkv")
        lengths = np.array([q.shape[1] - 1], np.int32), np.array(q.shape[1], np.int32)
        cos, sin, sinks = self.tables.values()
        inputs = [q, k, v, None, None, *lengths, cos, sin, None, None, sinks]
        settings = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": 1} | attributes
        return run_model(*node_model("GroupQueryAttention", inputs, settings, domain=MICROSOFT))[0][0]


SCHEDULES = [
    [[(0, 0, 400), (1, 0, 70), (2, 0, 300)]],
    [
        [(0, 0, 257)],
        [(1, 0, 64), (2, 0, 0), (0, 257, 398)],
        [(0, 398, 399)],
        [(2, 0, 299), (0, 399, 400)],
        [(2, 299, 300), (1, 64, 70)],
    ],
]
FORMS = {
    "causal": ({}, {}),
    "windowed": ({"left": 99, "interleaved": 1}, {"local_window_size": 100, "rotary_interleaved": 1}),
}


@pytest.mark.parametrize(("attributes", "as_group_query"), FORMS.values(), ids=FORMS)
def test_a_token_is_the_same_in_any_step_and_at_any_threads(target, rng, attributes, as_group_query):
    sequences, results = Sequences(rng), []
    backends = [CpuBackend(target, 1), CpuBackend(target, 2), create_backend("interpreter", 1)]
    for backend, schedule in zip(backends, (*SCHEDULES, SCHEDULES[1]), strict=True):
        sequences.forget()
        run, rows = runner(backend, sequences.feed((0, 0, 1)), right=0, **attributes), [[], [], []]
        for steps in schedule:
            feed = sequences.feed(*steps)
            for (number, _, _), part in zip(steps, np.split(run(feed)[0], feed["offsets"][1:-1]), strict=True):
                rows[number].append(part)
        results.append([np.concatenate(each) for each in rows])
        assert np.isnan(sequences.cache[:, :LAYER_START]).all()
    for number, (whole, stepped, interpreted) in enumerate(zip(*results, strict=True)):
        np.testing.assert_array_equal(stepped, whole)
        assert_same([whole, interpreted], [sequences.expected(number, **as_group_query)] * 2)


def test_both_backends_lay_out_the_cache_alike(target, rng):
    sequences = Sequences(rng)
    prompt, token = sequences.feed((1, 0, 69)), sequences.feed((1, 69, 70))
    runner(create_backend("interpreter", 1), prompt, right=0)(prompt)
    assert_same(runner(CpuBackend(target, 2), token, right=0)(token)[0], sequences.expected(1)[69:])


def test_packed_sequences_without_a_cache_see_only_themselves(target, rng):
    sequences = Sequences(rng)
    feed = sequences.feed((1, 0, 70), (0, 0, 0), (2, 0, 300), (0, 0, 1))
    feed = {name: feed[name] for name in ("q", "k", "v")} | {"offsets": feed["offsets"].astype(np.int32)}
    feed["v"][0, -1] = np.nan
    y = runner(CpuBackend(target, 2), feed)(feed)
    assert_same(y, runner(create_backend("interpreter", 1), feed)(feed))
    inputs, heads = [feed[name][:, 70:370] for name in "qkv"], {"q_num_heads": HEADS, "kv_num_heads": KV_HEADS}
    assert_same([y[:, 70:370]], run_model(*node_model("Attention", inputs, heads, opset=23)))


BAD_INDICES = {
    "offsets": [[1, 2, 5], [0, 2, 4], [0, 6, 5], [0, -1, 5]],
    "past": [[-1, 0], [511, 0], [2**63 - 1, 0], [399, 0], [0, 127]],
    "pages": [[[PAGES] * 8] * 2, [[-1] * 8] * 2],
}


def test_indices_out_of_range_are_refused(target, rng):
    feed = Sequences(rng).feed((0, 0, 2), (1, 0, 3))
    for backend in (CpuBackend(target, 2), create_backend("interpreter", 1)):
        run = runner(backend, feed, right=0)
        for name, values in BAD_INDICES.items():
            for value in values:
                with refused(Status.INVALID_VALUE):
                    run(feed | {name: np.array(value)})
    assert np.isnan(feed["cache"]).all()


def test_a_model_cannot_name_a_private_operator():
    model, _ = node_model("PackedAttention", [np.zeros(1, np.float32)], domain=PRIVATE)
    with refused(Status.UNSUPPORTED_OPERATOR, PRIVATE):
        load(model)


@pytest.mark.slow
@pytest.mark.parametrize("other", OTHER_TARGETS, ids=lambda each: each.cpu)
def test_the_kernels_compile_for_other_processors(rng, other):
    assert_compiles(packed_function(Sequences(rng).feed((0, 0, 1))), other)
    assert_compiles(decompose(optimize(load(decoder_layer(rng, np.float32)))), other)
