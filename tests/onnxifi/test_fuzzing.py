"""Seeded mutations of well-formed ONNXIFI requests, sent to a server process on the `cpu` backend.

FOXFIRE_FUZZ_ROUNDS multiplies their number.
"""

import os
import random
from collections import Counter

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from foxfire import Status
from foxfire.onnxifi import Descriptor, Quantization
from foxfire_proto.messages import SERVICE, pb
from tests.support.graphs import make_model, parse_model
from tests.support.onnxifi import PATIENCE_SECONDS, Remote, difference, doubling, parts_of, status_of, with_io
from tests.support.server import Server

pytestmark = pytest.mark.slow
ROUNDS = int(os.environ.get("FOXFIRE_FUZZ_ROUNDS", "1"))
A = np.arange(6, dtype=np.float32).reshape(2, 3)
NUMBERS = [
    0,
    1,
    2,
    3,
    7,
    8,
    9,
    16,
    22,
    64,
    255,
    -1,
    -128,
    2**31 - 1,
    2**31,
    2**32,
    2**62,
    2**63 - 1,
    -(2**63),
    2**64 - 1,
]
FLOATS = [0.0, -1.0, 1e-45, 3e38, float("inf"), float("nan")]
TEXTS = ["", "a", "x", "y", "q", "trace_level", "..", "a\nb", "\0", "ž" * 3000, "{", '{"partitions": [{}]}']


@pytest.fixture(scope="module")
def remote():
    limits = ("--max-tensor-bytes=16000000", "--max-wait-seconds=1", "--allow-shared-memory")
    with Server(*limits) as server, Remote(server.grpc) as connected:
        yield connected
        graph = connected.init_graph("", doubling())
        assert_array_equal(connected.wait_event(connected.set_io_and_run(graph, [A[0]])).outputs["y"], [0, 2, 4])
        assert [entry for entry in server.events() if entry["level"] == "error"] == []


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for child in value if field.is_repeated else [value]:
                yield from messages_in(child)


def scalar_for(field, old, rng):
    if field.type == field.TYPE_BYTES:
        return mutate_bytes(old or b"\0" * 4, rng)
    choices = {field.TYPE_STRING: TEXTS, field.TYPE_FLOAT: FLOATS, field.TYPE_BOOL: [True, False]}
    return rng.choice(choices.get(field.type, NUMBERS))


def holds_messages(map_field):
    return map_field.message_type.fields_by_name["value"].message_type is not None


def mutate_field(message, rng):
    """Set, clear, repeat or drop one field of one message in the tree."""
    target = rng.choice([each for each in messages_in(message) if each.DESCRIPTOR.fields] or [None])
    if target is None:
        return
    field = rng.choice(target.DESCRIPTOR.fields)
    value = getattr(target, field.name)
    try:
        if rng.random() < 0.15:
            target.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry and holds_messages(field):
            mutate_field(value[rng.choice(TEXTS)], rng)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value[rng.choice(NUMBERS)] = rng.choice(NUMBERS)
        elif field.message_type and field.is_repeated:
            value.append(rng.choice(value)) if value else value.add()
        elif field.message_type:
            value.SetInParent()
        elif field.is_repeated and value and rng.random() < 0.6:
            value[rng.randrange(len(value))] = scalar_for(field, None, rng)
        elif field.is_repeated:
            value.append(scalar_for(field, None, rng))
        else:
            setattr(target, field.name, scalar_for(field, value, rng))
    except (ValueError, OverflowError):  # The number does not fit the field.
        pass


def mutate_bytes(data, rng):
    at = rng.randrange(len(data) + 1)
    return rng.choice([data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :], data[:at] + data[at // 2 :]])


def mutated(message, rng):
    copy = type(message).FromString(message.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        mutate_field(copy, rng)
    return mutate_bytes(copy.SerializeToString(), rng) if rng.random() < 0.1 else copy.SerializeToString()


def send(remote, method, request):
    """The status of a call, or of the run that it started. What it made is released."""
    described = SERVICE.methods_by_name[method]
    make = remote.channel.stream_unary if described.client_streaming else remote.channel.unary_unary
    try:
        answer = make(f"/{SERVICE.full_name}/{method}")(request, timeout=PATIENCE_SECONDS)
    except grpc.RpcError as failure:
        assert "\n" not in failure.details()
        return status_of(failure)
    answer = getattr(pb, described.output_type.name).FromString(answer)
    if method == "InitGraph":
        remote.release_graph(answer.graph)
    if method in ("SetIOAndRun", "RunGraph"):
        while (result := remote.wait_event_for(answer.handle, 0)) is None:
            pass
        remote.release_event(answer.handle)
        return result.status
    return Status(answer.status) if method == "GetBackendCompatibility" else Status.SUCCESS


def runs(remote):
    """A request for each kind of value and binding."""
    text = (
        "q (int8[2,3] q) => (float[2,3] y, int8[2,3] out) { y = DequantizeLinear(q, s) out = QuantizeLinear(y, s, z) }"
    )
    pairs = Quantization([1, 2, 3], [0, 1, 2])
    scores = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in ("words", "ids", "maybe")]
    nodes.append(helper.make_node("ConcatFromSequence", ["list"], ["list_out"], axis=0))
    nodes.append(helper.make_node("DictVectorizer", ["map"], ["map_out"], domain="ai.onnx.ml", string_vocabulary=["a"]))
    values = {
        "words": np.array(["a", "ž"], object),
        "ids": np.int64([1, 2]),
        "maybe": A,
        "list": [A, A],
        "map": {"a": 1.0},
    }
    kinds = make_model(
        nodes, values | {"maybe": optional, "map": scores}, [f"{name}_out" for name in values], dynamic=True
    )
    cases = [
        (difference(), [Descriptor("a", A[:1], partial=True), Descriptor("b", A)], ["plus"]),
        (doubling(), [Descriptor(value=np.int8([1, 2]), quantization=Quantization(1, 0))], [Descriptor()]),
        (
            parse_model(text, s=np.float32(0.5), z=np.int8(1)),
            [Descriptor("q", np.uint8(A[:1]), quantization=pairs, partial=True)],
            [Descriptor(name, dtype=np.uint8, quantization=pairs) for name in ("y", "out")],
        ),
        (kinds, values | {"ids": np.int32([1, 2])}, None),
    ]
    return [with_io(pb.RunRequest(graph=remote.init_graph("", model), options={}), *io) for model, *io in cases]


def check_outcomes(outcomes, at_least):
    assert Status.INTERNAL_ERROR not in outcomes
    assert outcomes[Status.SUCCESS] > 0
    assert len(outcomes) >= at_least, "the mutations are too shallow"


def test_mutated_runs(remote):
    rng, requests, outcomes = random.Random(1), runs(remote), Counter()
    assert [send(remote, "Run", each.SerializeToString()) for each in requests] == [Status.SUCCESS] * len(requests)
    for _ in range(2500 * ROUNDS):
        request, method = rng.choice(requests), rng.choice(["Run", "Run", "SetIOAndRun", "SetGraphIO"])
        if method == "SetGraphIO":
            binding = pb.SetGraphIORequest(graph=request.graph, inputs=request.inputs, outputs=request.outputs)
            outcomes[send(remote, method, mutated(binding, rng))] += 1
            request, method = pb.RunGraphRequest(graph=request.graph, options={}), "RunGraph"
        outcomes[send(remote, method, mutated(request, rng))] += 1
    check_outcomes(outcomes, at_least=12)


def test_mutated_uploads(remote):
    rng, outcomes = random.Random(2), Counter()
    offline = Descriptor("b", dtype=np.float32, shape=(2, 3), offline=True)
    weights = [
        [offline, Descriptor("b", A)],
        [Descriptor("b", np.int8(A), quantization=Quantization([1, 2], [0, 0], 0))],
    ]
    for _ in range(600 * ROUNDS):
        method = rng.choice(["InitGraph", "InitGraph", "GetBackendCompatibility"])
        parts = list(parts_of(difference(), rng.choice(weights) if method == "InitGraph" else ()))
        data, at = [part.SerializeToString() for part in parts], rng.randrange(len(parts))
        data[at : at + 1] = rng.choices(
            [[mutated(parts[at], rng)], [], [data[at]] * 2, [rng.choice(data)]], [9, 1, 1, 1]
        )[0]
        outcomes[send(remote, method, iter(data))] += 1
    check_outcomes(outcomes, at_least=10)


def test_mutations_of_every_other_call(remote):
    rng, outcomes = random.Random(3), Counter()
    for _ in range(1000 * ROUNDS):
        method = rng.choice([each for each in SERVICE.methods if not each.client_streaming])
        outcomes[send(remote, method.name, mutated(getattr(pb, method.input_type.name)(), rng))] += 1
    check_outcomes(outcomes, at_least=8)
