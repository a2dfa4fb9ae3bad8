"""Made-up inputs fit the model, a decoder's lengths included."""

import numpy as np
import pytest

from foxfire import Session, Status
from foxfire.graph.loader import load
from foxfire_server.checking.samples import sample_inputs
from tests.support.graphs import parse_model, refused

TABLE = np.ones((2, 24), np.float32)


def spelled_out(ids="int64[B,S] ids", mask="float[B,T] m", cache="float[B,3,P,8] k", present="float[B,3,?,8] all"):
    """As PyTorch and Optimum export it. The mask must cover the past and the new tokens exactly."""
    text = f"""g ({ids}, {mask}, {cache}) => (float[B,3,?,?] scores, {present}) {{
        e = Gather(table, ids) split = Reshape(e, heads) q = Transpose<perm = [0, 2, 1, 3]>(split)
        all = Concat<axis = -2>({cache.split()[-1]}, q) keys = Transpose<perm = [0, 1, 3, 2]>(all) p = MatMul(q, keys)
        wide = Unsqueeze({mask.split()[-1]}, middle) scores = Add(p, wide) }}"""
    return parse_model(text, table=TABLE, heads=np.int64([0, 0, 3, 8]), middle=np.int64([1, 2]))


def grouped(lengths="int64[B,T] attention_mask"):
    """As onnxruntime-genai's builder writes it, with the size of a head left free."""
    from_mask = """n = ReduceSum<keepdims = 0>(attention_mask, one) n32 = Cast<to = 6>(n) last = Sub(n32, one32)
        total = ReduceMax<keepdims = 0>(n32)"""
    text = f"""g (int64[B,S] ids, {lengths}, float[B,3,P,D] k, float[B,3,P,D] v)
        => (float[B,S,24] y, float[B,3,T,D] k2, float[B,3,T,D] v2) {{ {from_mask * ("mask" in lengths)}
        q = Gather(table, ids)
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads = 3, kv_num_heads = 3>(q, q, q, k, v, last, total) }}"""
    model = parse_model(text, table=TABLE, one=np.int64([1]), one32=np.int32(1))
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def merged():
    """Optimum's two graphs under an If."""
    text = """g (float[B,S,8] x, float[B,T] m, float[B,P,8] k, bool[1] cached) => (float[B,?,8] y, float[B,?,8] k2) {
        wide = Unsqueeze(m, last)
        y, k2 = If(cached) <
            then_branch = a () => (float[B,?,8] ya, float[B,?,8] ka) { ka = Concat<axis = 1>(k, x) ya = Mul(ka, wide) },
            else_branch = b () => (float[B,?,8] yb, float[B,?,8] kb) { kb = Identity(x) yb = Mul(x, wide) }> }"""
    return parse_model(text, last=np.int64([2]))


UNNAMED = {"ids": "int64[?,?] ids", "mask": "float[?,?] m", "cache": "float[?,?,?,?] k"}
ONE_NAME = {"mask": "float[B,S] mask", "cache": "float[B,3,S,8] k"}
# The model, the shapes and dimensions that are given, and the shapes that are made.
DECODERS = {
    "the first step": (spelled_out(), {}, {}, [(1, 16), (1, 16), (1, 3, 0, 8)]),
    "a later step": (spelled_out(), {}, {"P": 9, "B": 2}, [(2, 1), (2, 10), (2, 3, 9, 8)]),
    "a second prompt": (spelled_out(), {"ids": (1, 4)}, {"P": 9}, [(1, 4), (1, 13), (1, 3, 9, 8)]),
    "a given total": (spelled_out(present="float[B,3,T,8] all"), {}, {"T": 9, "S": 2}, [(1, 2), (1, 9), (1, 3, 7, 8)]),
    "one token only": (spelled_out(ids="int64[B,1] ids"), {}, {}, [(1, 1), (1, 1), (1, 3, 0, 8)]),
    "no names": (spelled_out(**UNNAMED), {}, {}, [(1, 16), (1, 16), (1, 3, 0, 8)]),
    "no names, later": (spelled_out(**UNNAMED), {"k": (1, 3, 5, 8)}, {}, [(1, 1), (1, 6), (1, 3, 5, 8)]),
    "one name for all": (spelled_out(**ONE_NAME), {"k": (1, 3, 5, 8)}, {}, [(1, 1), (1, 6), (1, 3, 5, 8)]),
    "grouped": (grouped(), {}, {}, [(1, 16), (1, 16), (1, 3, 0, 8), (1, 3, 0, 8)]),
    "grouped, later": (grouped(), {"k": (1, 3, 5, 8)}, {}, [(1, 1), (1, 6), (1, 3, 5, 8), (1, 3, 5, 8)]),
    "stated lengths": (grouped("int32[B] last, int32 total"), {}, {}, [(1, 16), (1,), (), (1, 3, 0, 8), (1, 3, 0, 8)]),
    "merged": (merged(), {}, {}, [(1, 16, 8), (1, 16), (1, 0, 8), (1,)]),
    "merged, later": (merged(), {}, {"P": 3}, [(1, 1, 8), (1, 4), (1, 3, 8), (1,)]),
}


@pytest.mark.parametrize(("model", "shapes", "dims", "expected"), DECODERS.values(), ids=DECODERS)
def test_a_decoder_runs_on_them(model, shapes, dims, expected):
    feed = sample_inputs(load(model), shapes, dims)
    assert [value.shape for value in feed.values()] == expected
    assert np.isfinite(Session(model, backend="interpreter").run(None, feed)[0]).all()


def test_values_that_state_lengths_agree_with_them():
    feed = sample_inputs(load(grouped("int32[B] last, int32 total")), dims={"P": 5})
    assert (feed["last"].tolist(), feed["total"].tolist()) == ([5], 6)
    assert [sample_inputs(load(merged()), dims={"P": past})["cached"].item() for past in (0, 3)] == [False, True]


def test_a_mask_shorter_than_the_tokens_is_refused():
    with refused(Status.INVALID_SHAPE, "3 is too short"):
        sample_inputs(load(grouped()), dims={"S": 4, "T": 3})


OTHERS = {
    "an image": ("(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }", [(1, 3, 224, 224)]),
    "free channels": ("(float[N,C,H,W] x) => (float[N,2,H,W] y) { y = Conv(x, w) }", [(1, 3, 224, 224)]),
    "a mask with one head": (
        "(float[N,1,S,S] m, float[N,S] x) => (float[N,1,S,S] y) { y = Add(m, x) }",
        [(1, 1, 16, 16), (1, 16)],
    ),
    "joined, but no cache": (
        "(float[N,A,8] a, float[N,B,8] b) => (float[N,?,8] y) { c = Concat<axis = 1>(a, b) y = Relu(c) }",
        [(1, 16, 8), (1, 16, 8)],
    ),
    "a series' past": ("(float[N,past,4] past_values) => (float[N,?,4] y) { y = Relu(past_values) }", [(1, 16, 4)]),
    "a sequence": ("(seq(float[N,L]) x) => (seq(float[N,L]) y) { y = Identity(x) }", [(1, 1, 16)]),
}


@pytest.mark.parametrize(("text", "expected"), OTHERS.values(), ids=OTHERS)
def test_other_models(text, expected):
    feed = sample_inputs(load(parse_model(f"g {text}", w=np.ones((2, 3, 1, 1), np.float32))))
    assert [np.shape(value) for value in feed.values()] == expected
