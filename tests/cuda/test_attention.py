"""Attention, fused and spelled out, against the interpreter; and a decoder whose cache stays on the card."""

import numpy as np
import pytest

from foxfire import Status, Support
from foxfire.backends import create_backend
from foxfire.backends.cuda import CudaBackend
from foxfire.graph.loader import load
from foxfire.host.manager import HostManager
from foxfire.operators.record import MICROSOFT
from foxfire.text.decoding import Decoder
from foxfire.values import to_host
from tests.cpu import test_attention as cases
from tests.cpu.test_attention import decoder_feed, decoder_layer, standard
from tests.cpu.test_products import MASKS
from tests.cuda.support import Compiled, StrictMachine, assert_close, assert_compiles
from tests.support.cpu import normal, spoiled
from tests.support.decoders import Oracle, prompt_of, tiny_decoder
from tests.support.graphs import node_model, parse_model, refused

SMALL = {"heads": (2, 1), "sizes": (19, 9)}
STANDARD = {
    "causal, after a past": lambda rng: standard(rng, 37, 37, 70, is_causal=1, **SMALL),
    "one token over a long past": lambda rng: standard(rng, 1, 1, 530, heads=(3, 1), sizes=(8, 8), is_causal=1),
    "a window": lambda rng: standard(rng, 75, 75, left_window_size=9, right_window_size=3, **SMALL),
    "lengths, and queries before the first key": lambda rng: standard(
        rng, 9, 70, lengths=np.array([4, 67]), is_causal=1, **SMALL
    ),
    "a capped bias": lambda rng: standard(rng, 5, 37, mask=normal(rng, 4, 5, 37), softcap=1.5, scale=-0.4),
    "a short mask with blind rows": lambda rng: standard(rng, 7, 70, mask=normal(rng, 2, 1, 7, 3) > 0.5, **SMALL),
    "no queries": lambda rng: standard(rng, 0, 5),
    "no keys": lambda rng: standard(rng, 3, 0),
}


@pytest.mark.parametrize("case", STANDARD.values(), ids=STANDARD)
def test_standard_attention(rng, case):
    model, feed = case(rng)
    Compiled(model).check(feed)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(19, 9), (19, 35), (70, 19), (5, 130)], ids=str)
def test_every_tile(rng, sizes):
    mask = normal(rng, 2, 1, 21, 75)
    model, feed = standard(rng, 21, 21, 54, mask, heads=(2, 1), sizes=sizes, is_causal=1, left_window_size=40)
    Compiled(model).check_every_tile(feed)


@pytest.mark.slow
def test_nan_and_infinity_reach_only_the_queries_that_read_them(rng):
    model, feed = standard(rng, 3, 520, **SMALL)
    compiled = Compiled(model)
    for name in feed:
        compiled.check(feed | {name: spoiled(rng, feed[name])})


def test_wide_heads_are_emulated(rng):
    model, feed = standard(rng, 2, 3, sizes=(257, 4))
    compiled = Compiled(model, emulated=["Attention"])
    assert ["at most 256" in each.reason for each in compiled.assessment.verdicts.values()] == [True]
    compiled.check(feed)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in cases.DIALECTS if not any(word in name for word in cases.SPECIAL)])
def test_the_microsoft_dialects(name):
    op_type, inputs, attributes, outputs = cases.DIALECTS[name]
    constants = [1, 7] if op_type == "QAttention" else []
    model, feed = node_model(op_type, inputs, attributes, domain=MICROSOFT, outputs=outputs, constants=constants)
    Compiled(model, emulated=["QAttention"]).check(feed, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "attributes"), [(np.float32, {}), (np.float16, {"local_window_size": 7})])
def test_group_query_attention_is_native_from_prompt_to_token(rng, dtype, attributes):
    compiled = Compiled(decoder_layer(rng, dtype, **attributes))
    for step in ((11, 0, [11, 4]), (1, 70, [71, 4]), (3, 9, [12])):
        compiled.check(decoder_feed(rng, dtype, *step))


@pytest.mark.slow
def test_lengths_that_do_not_fit_the_cache_are_refused(rng):
    compiled, feed = Compiled(decoder_layer(rng, np.float32)), decoder_feed(rng, np.float32, 1, 5, [6])
    for mask in ([[0] * 6], [[9] * 6], [[1] * 8]):
        with refused(Status.INVALID_VALUE, "GroupQueryAttention"):
            compiled.run(feed | {"mask": np.array(mask)})
    compiled.check(feed)


def test_key_lengths_out_of_range_are_refused(rng):
    model, feed = standard(rng, 2, 5, lengths=np.array([1, 5]), **SMALL)
    compiled = Compiled(model)
    for lengths in ([1, 6], [-1, 5], [2**40, 1]):
        with refused(Status.INVALID_VALUE, "out of range for 5 tokens"):
            compiled.run(feed | {"in6": np.array(lengths)})


def spelled(weighing, kind="float", size=20, value_size=17):
    text = f"""g ({kind}[B,S,2,{size}] q, {kind}[B,T,2,{size}] k, {kind}[B,T,2,{value_size}] v, {kind}[B,1,1,T] mask)
        => ({kind}[B,S,2,{value_size}] y) {{
        qh = Transpose<perm=[0,2,1,3]>(q) kh = Transpose<perm=[0,2,3,1]>(k) vh = Transpose<perm=[0,2,1,3]>(v)
        p = MatMul(qh, kh) {weighing} o = MatMul(w, vh) y = Transpose<perm=[0,2,1,3]>(o) }}"""
    number = np.float32 if kind == "float" else np.float16
    return parse_model(text, root=number(4), zero=number(0), low=number(-np.inf))


def spelled_feed(rng, batch, queries, keys, dtype=np.float32):
    """After the first, the sequences see no key."""
    mask = np.where(rng.random((batch, 1, 1, keys)) < 0.3, -np.inf, 0).astype(dtype)
    mask[1:] = -np.inf
    q, k, v = (
        normal(rng, batch, count, 2, size, dtype=dtype) for count, size in ((queries, 20), (keys, 20), (keys, 17))
    )
    return {"q": q, "k": k, "v": v, "mask": mask}


def kernels_of(compiled):
    return [step.call.kernel.name for step in compiled.steps if step.label.nodes[0][1] == "MatMul"]


@pytest.mark.parametrize("weighing", MASKS.values(), ids=MASKS)
def test_spelled_out_attention_is_one_step(rng, weighing):
    compiled = Compiled(spelled(weighing))
    assert kernels_of(compiled) == ["attention"]
    for sizes in [(0, 2, 2), (2, 0, 3), (1, 2, 0), (1, 1, 1), (2, 7, 67)]:
        compiled.check(feed := spelled_feed(rng, *sizes))
    compiled.check(feed | {"q": spoiled(rng, feed["q"]), "mask": feed["mask"][:1, ..., :1]})


@pytest.mark.slow
@pytest.mark.parametrize("weighing", MASKS.values(), ids=MASKS)
def test_spelled_out_attention_in_float16(rng, weighing):
    compiled = Compiled(spelled(weighing, "float16"))
    assert kernels_of(compiled) == ["attention"]
    compiled.check(spelled_feed(rng, 2, 7, 67, np.float16), 4e-3)


@pytest.mark.slow
def test_the_guard_after_softmax_hides_nan_scores_but_not_nan_values(rng):
    guard = "m = Add(p, mask) s = Softmax(m) n = IsNaN(s) w = Where(n, zero, s)"
    feed = spelled_feed(rng, 2, 3, 520)
    feed["q"][0, 0, 0, 0], feed["v"][0, 300, 0, 3], feed["mask"][1, 0, 0, 280] = np.nan, np.inf, np.inf
    Compiled(spelled(guard)).check(feed)


@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 2)], ids=str)
def test_spelled_out_attention_of_any_rank_has_an_epilogue(rng, batch):
    sizes = "".join(f"{dim}," for dim in batch)
    text = f"""g (float[{sizes}S,5] q, float[5,T] k, float[T,3] v) => (y) {{
        p = MatMul(q, k) w = Softmax(p) o = MatMul(w, v) y = Relu(o) }}"""
    Compiled(parse_model(text)).check({"q": normal(rng, *batch, 4, 5), "k": normal(rng, 5, 7), "v": normal(rng, 7, 3)})


@pytest.mark.parametrize(("factor", "steps"), [(-0.6, 1), (0.0, 3)])
def test_scaled_queries_and_keys_take_no_steps_of_their_own(rng, factor, steps):
    text = """g (float[B,S,2,5] x) => (float[B,S,2,5] y) {
        q = Transpose<perm=[0,2,1,3]>(x) k = Transpose<perm=[0,2,3,1]>(x) a = Mul(q, root) b = Mul(root, k)
        p = MatMul(a, b) w = Softmax(p) o = MatMul(w, q) y = Transpose<perm=[0,2,1,3]>(o) }"""
    compiled = Compiled(parse_model(text, root=np.float32(factor)))
    assert len(compiled.steps) == steps
    compiled.check({"x": normal(rng, 2, 7, 2, 5)})


@pytest.mark.parametrize("weighing", ["w = LogSoftmax(p)", "s = Softmax(p) w = Mul(s, root)"])
def test_other_formulas_between_products_take_three_steps(rng, weighing):
    compiled = Compiled(spelled(weighing))
    assert kernels_of(compiled) == ["product", "rows", "product"]
    compiled.check(spelled_feed(rng, 1, 3, 5))


def packed_feed(rng, *lengths, dtype=np.float32):
    widths = cases.HEADS * cases.SIZE, cases.KV_HEADS * cases.SIZE, cases.KV_HEADS * cases.VALUE_SIZE
    feed = {name: normal(rng, 1, sum(lengths), width, dtype=dtype) for name, width in zip("qkv", widths, strict=True)}
    return feed | {"offsets": np.cumsum([0, *lengths]), "sinks": normal(rng, cases.HEADS, dtype=dtype)}


@pytest.mark.slow
@pytest.mark.parametrize(("tile", "dtype", "attributes"), [(0, np.float32, {}), (9, np.float16, {"right": 0})])
def test_packed_sequences_see_only_themselves(rng, tile, dtype, attributes):
    feed = packed_feed(rng, 23, 0, 0, 1, 37, 2, dtype=dtype)
    feed["v"][0, 23] = np.nan
    run = cases.runner(CudaBackend(StrictMachine(tile), "exact"), feed, **attributes)
    expected = cases.runner(create_backend("interpreter", 1), feed, **attributes)
    assert_close(to_host(run(feed)), expected(feed))


@pytest.mark.slow
def test_bad_offsets_are_refused(rng):
    feed = packed_feed(rng, 2, 3)
    run = cases.runner(CudaBackend(StrictMachine(), "exact"), feed)
    for offsets in (*cases.BAD_INDICES["offsets"], [0], [0, 2**62, 5]):
        with refused(Status.INVALID_VALUE, "offsets must rise"):
            run(feed | {"offsets": np.array(offsets)})


def test_a_cache_in_pages_is_left_to_the_host(rng):
    function = cases.packed_function(cases.Sequences(rng).feed((0, 0, 1)))
    (verdict,) = CudaBackend(StrictMachine(), "exact").assess(function).verdicts.values()
    assert (verdict.support, "not in pages" in verdict.reason) == (Support.EMULATED, True)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["spelled", "standard", "group query"])
def test_a_decoder_keeps_its_cache_on_the_card(device, attention, monkeypatch):
    model, prompt, downloaded = tiny_decoder(attention), prompt_of(5), []
    host = HostManager([device])
    try:
        decoder = Decoder(host, load(model), name="tiny")
        memory = host.devices[0].memory
        download = memory.download
        monkeypatch.setattr(memory, "download", lambda tensor: downloaded.append(tensor.shape) or download(tensor))
        assert list(decoder.start(prompt, max_tokens=3)) == Oracle(model).greedy(prompt, 3)
    finally:
        host.close()
    assert downloaded
    assert not [shape for shape in downloaded if len(shape) == 4]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("float", 128), ("float16", 64)])
def test_spelled_out_attention_compiles_for_every_card(kind, size):
    assert_compiles(spelled(MASKS["added"], kind, size, size))


@pytest.mark.slow
def test_the_other_kernels_compile_for_every_card(rng):
    assert_compiles(decoder_layer(rng, np.float32, local_window_size=7))
    assert_compiles(cases.packed_function(packed_feed(rng, 2, 3)))
    assert_compiles(standard(rng, 3, 5, mask=normal(rng, 4, 3, 5), sizes=(256, 256))[0])
