"""The shared compiler under a backend that has nothing of the cpu's, and whose tensors are not host arrays."""

import subprocess
import sys

import numpy as np
import pytest

from foxfire import Status, Support, Trace, TraceLevel
from foxfire.backends.cpu.codegen import operations
from foxfire.compiler.ir.formulas import ITEM_SIZES, OPERATION_NAMES
from foxfire.context import RunContext
from foxfire.graph.loader import load
from foxfire.passes import optimize
from foxfire.values import DeviceTensor, to_host
from tests.compiler.numpy_backend import OPERATIONS, NumpyBackend
from tests.support.graphs import parse_model, refused

X = np.float32([[1, -2, 3], [-4, 5, 9]])
WEIGHTS = {"w": np.float32([1, 2, 3]), "at": [2, -3], "zero": [0], "one": [1], "first": 0, "pads": [0, 1, 0, 1]}


class Model:
    def __init__(self, body, outputs="y", **weights):
        self.backend, self.names = NumpyBackend(), outputs.split(", ")
        function = optimize(load(parse_model(f"g (float[N,3] x) => ({outputs}) {{ {body} }}", **WEIGHTS, **weights)))
        verdicts = self.backend.assess(function).verdicts
        self.emulated = [node.op_type for node, each in verdicts.items() if each.support is not Support.NATIVE]
        self.executable = self.backend.compile(function)

    def run(self, x, trace=None):
        self.input = self.backend.memory.upload(x)
        return list(self.executable.run({"x": self.input}, self.names, RunContext(trace)).values())


NATIVE = {
    "formula": ("m = Mul(x, w) y = Relu(m)", lambda x: np.maximum(x * WEIGHTS["w"], 0)),
    "along rows": ("y = Softmax(x)", lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    "across rows": ("y = ReduceSum<keepdims=0>(x, zero)", lambda x: x.sum(0)),
    "views": ("t = Transpose(x) n = Neg(t) y = Concat<axis=0>(t, n)", lambda x: np.concatenate([x.T, -x.T])),
    "lookup": ("y = Gather<axis=1>(x, at)", lambda x: x[:, [2, 0]]),
    "table of a plan": ('y = Pad<mode="reflect">(x, pads)', lambda x: x[:, [1, 0, 1, 2, 1]]),
    "size": ("s = Shape<end=1>(x) f = Cast<to=1>(s) y = Add(x, f)", lambda x: x + len(x)),
}


@pytest.mark.parametrize(("body", "compute"), NATIVE.values(), ids=NATIVE)
def test_neutral_lowerings_run_on_the_device(body, compute):
    model = Model(body)
    assert model.emulated == []
    results = [(x, *model.run(x)) for x in (X, X[:1], X[:0], X)]
    assert model.backend.memory.downloads == 0
    for x, y in results:
        assert isinstance(y, DeviceTensor)
        np.testing.assert_allclose(to_host(y), compute(x), rtol=1e-6, strict=True)


def test_nodes_are_fused_and_traced():
    model, trace = Model("[scale] m = Mul(x, w) [soft] y = Softmax(m)"), Trace(TraceLevel.OPERATOR)
    model.run(X, trace)
    assert [span.args["nodes"] for span in trace.spans] == ["scale,soft"]


def test_only_what_an_emulated_node_reads_is_downloaded():
    model = Model("a = Abs(x) b = Neg(a) p = MatMul(b, w) u = Unsqueeze(p, one) y = Add(u, a)")
    (y,) = model.run(X)
    assert (model.emulated, model.backend.memory.downloads) == (["MatMul"], 1)
    np.testing.assert_array_equal(to_host(y), [[-13, -12, -11], [-37, -36, -32]])


def test_a_body_is_compiled_for_the_device():
    body = "b (int64 i, bool c, float[N,3] s) => (bool d, float[N,3] t) { d = Identity(c) t = Add(s, n) }"
    (y,) = Model(f"n = Neg(x) y = Loop(trips, , x) <body = {body}>", trips=3).run(X)
    np.testing.assert_array_equal(to_host(y), -2 * X)


def test_outputs_share_no_memory_with_inputs_or_each_other():
    model = Model("same = Flatten(x) n = Neg(x) again = Flatten(n)", "same, n, again")
    same, n, again = model.run(X)
    model.input.array[...] = n.array[...] = 0
    np.testing.assert_array_equal([to_host(same), to_host(again)], [X, -X])


def test_a_fault_names_its_node():
    with refused(Status.INVALID_VALUE, "'pick' (Gather)", "index 2", "size 2"):
        Model("[pick] g = Gather(x, at) y = Neg(g)").run(X)


def test_an_input_without_a_plan_is_emulated():
    model = Model("s = Shape<end=1>(x) less = Sub(s, two) to = Concat<axis=0>(less, one) y = Reshape(x, to)", two=[2])
    np.testing.assert_array_equal(to_host(model.run(X[:1])[0]), X[:1].T)


def test_each_backend_has_every_operation_and_type():
    assert OPERATIONS.keys() == operations.OPERATIONS.keys() == OPERATION_NAMES
    assert {name: kind.size for name, kind in operations.TYPES.items()} == ITEM_SIZES


@pytest.mark.slow
def test_a_second_backend_imports_no_llvm():
    program = (
        "import sys, tests.compiler.numpy_backend; assert not {'llvmlite', 'foxfire.backends.cpu'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
