"""Well-formed models that ask for more than any machine has, against a real server."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from foxfire import FoxfireError, Status
from tests.support.graphs import define, doubling, external_tensor, parse_model, refused

pytestmark = pytest.mark.slow

FEED = {"x": np.ones((1, 1), np.float32), "n": np.array([1 << 19, 1 << 19])}
WEIGHTS = {
    "huge": [1 << 19, 1 << 19],
    "tall": [1 << 19, 1],
    "wide": [1, 1 << 19],
    "flat": [1],
    "yes": True,
    "one": 1,
    "trillion": 10**12,
    "pads": [0, 0, 1 << 19, 1 << 19],
    "word": np.array(["word"], object),
    "c0": np.ones(2, np.float32),
}


def model(body, functions=""):
    return parse_model(f"g (float[1,1] x, int64[2] n) => (y) {{ {body} }} {functions}", **WEIGHTS)


def run(client, model, **options):
    # The client sends bytes as they are, without reading them itself.
    with client.init_graph(model.SerializeToString()) as graph:
        return graph.run(FEED, **options)


def loop(start, body, outputs="w", results="y"):
    return f'{results} = Loop("", yes, {start}) <body = b (i, go, v) => (go, {outputs}) {{ {body} }}>'


ENDLESS = {
    "a body that computes": loop("x", "w = Neg(v)"),
    "an empty body": loop("x", "", "v"),
    "constants only": loop("one", "w = Neg(v)"),
    "a loop in a loop": loop("x", 'w = Loop(trillion, "", v) <body = c (j, on, u) => (on, u) {}>'),
}


@pytest.mark.parametrize("body", ENDLESS.values(), ids=ENDLESS)
def test_an_endless_loop_ends_at_its_timeout(client, body):
    with refused(Status.DEADLINE_EXCEEDED):
        run(client, model(body), timeout=0.2)


def test_an_endless_loop_without_a_timeout_ends_at_the_limit(client):
    with refused(Status.DEADLINE_EXCEEDED, "max_run_seconds"):
        run(client, model(loop("x", "w = Neg(v)")))


def chain(step, count):
    return " ".join(f"c{index + 1} = {step.replace('@', f'c{index}')}" for index in range(count))


VECTORS = "a = Expand(x, tall) b = Expand(x, wide)"
GREEDY = {
    "ConstantOfShape of a constant": "y = ConstantOfShape(huge)",
    "ConstantOfShape of an input": "y = ConstantOfShape(n)",
    "Expand of a constant": "y = Expand(one, huge)",
    "Expand of an input": "y = Expand(x, n)",
    "Expand and then reduce": "e = Expand(x, n) s = Exp(e) y = ReduceSum(s)",
    "Tile": "y = Tile(x, n)",
    "Range": "y = Range(one, trillion, one)",
    "Pad": "y = Pad(x, pads)",
    "Resize": 'y = Resize(x, "", "", n)',
    "OneHot": "y = OneHot(n, trillion, c0)",
    "broadcasting": f"{VECTORS} y = Add(a, b)",
    "an outer product": f"{VECTORS} y = MatMul(a, b)",
    "Einsum": f'{VECTORS} y = Einsum<equation = "ij,jk->ik">(a, b)',
    "Gather": f"{VECTORS} i = Cast<to = 7>(a) j = Sub(i, i) y = Gather(b, j)",
    "a folding bomb": f"{chain('Concat<axis = 0>(@, @)', 60)} y = Neg(c60)",
    "a loop that doubles": loop("x", "w = Concat<axis = 0>(v, v)"),
    "a loop that stacks": loop("x", "w = Expand(v, tall)", "v, w", "last, y"),
    "a loop that collects": "s = SequenceEmpty()" + loop("s", "e = Tile(x, tall) w = SequenceInsert(v, e)"),
    "a loop that doubles a string": loop("word", "w = StringConcat(v, v)"),
    "many large outputs": f"{VECTORS} y = SequenceConstruct({', '.join(['a'] * 1000)})",
}


@pytest.mark.parametrize("body", GREEDY.values(), ids=GREEDY)
def test_a_model_that_needs_too_much_memory_is_refused(client, body):
    with pytest.raises(FoxfireError, match=r"max_tensor_bytes|max_run_bytes|no device has room") as caught:
        run(client, model(body))
    assert caught.value.status in (Status.NO_SYSTEM_MEMORY, Status.NO_DEVICE_MEMORY)


def test_a_sparse_terabyte_is_refused(client):
    sparse = model("y = Add(x, s)")
    parts = numpy_helper.from_array(np.float32([1]), "s"), numpy_helper.from_array(np.array([0]))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, WEIGHTS["huge"]))
    with refused(Status.NO_SYSTEM_MEMORY, "max_tensor_bytes"):
        run(client, sparse)


FUNCTIONS = {
    "calls itself": (define("F0 (p) => (q)", "q = test.F0(p)"), Status.INVALID_MODEL),
    "max_nodes": (doubling(30), Status.NO_SYSTEM_RESOURCES),
    "max_nesting": (doubling(2000), Status.NO_SYSTEM_RESOURCES),
}


@pytest.mark.parametrize("cause", FUNCTIONS)
def test_functions_without_end_are_refused(client, cause):
    functions, status = FUNCTIONS[cause]
    with refused(status, cause):
        run(client, model("y = test.F0(x)", functions))


def test_arithmetic_on_dimensions_may_grow_without_bound(client):
    squares = " ".join(f"d{i + 1} = Mul(d{i}, e{i}) e{i + 1} = Add(d{i}, e{i})" for i in range(60))
    text = f"""g (float[A,B] x, int64[2] n) => (y) {{
        d0 = Shape<end = 1>(x) e0 = Shape<start = 1>(x) {squares} y = Abs(e60)
    }}"""
    d, e = np.ones((2, 1), np.int64)
    for _ in range(60):
        d, e = d * e, d + e
    assert run(client, parse_model(text))["y"] == abs(e)


def test_a_pattern_that_backtracks_does_not_hold_the_server(client):
    text = 'g (float[1,1] x, int64[2] n) => (y) { y = RegexFullMatch<pattern = "(a+)+b">(a) }'
    assert not run(client, parse_model(text, a=np.array(["a" * 100], object)), timeout=60)["y"].any()


@pytest.mark.parametrize("where", ["absolute", "above", "beside"])
def test_a_request_cannot_name_a_file_on_the_server(client, server, where):
    folder = Path(f"/proc/{server.pid}/cwd").resolve()
    for path in (folder / "secret", folder.parent / "secret"):
        path.write_bytes(b"12345678")
    location = {"absolute": folder / "secret", "above": "../secret", "beside": "secret"}[where]
    thief = model("y = Identity(stolen)")
    thief.graph.initializer.append(external_tensor("stolen", onnx.TensorProto.UINT8, [8], location))
    with refused(Status.INVALID_MODEL, "stolen"):
        run(client, thief)
