"""Seeded mutations of good requests. Each must get an answer or a refusal that blames the request."""

import copy
import json
import os
import random

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor

from foxfire_proto.open_inference import messages
from tests.serving import models
from tests.serving.wire import Code, X, json_request, parameters, request

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 600))
NUMBERS = [0, 1, -1, 2, 3, 4, 64, 255, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 62, (1 << 63) - 1, -(1 << 63)]
TEXTS = ["", "x", "y", "1", "../x", "\0", "ž\n", "a" * 5000, "affine", "scores", "zipmap", "lookup", *models.DATATYPES]
KEYS = ["priority", "timeout", "classification", "binary_data", "binary_data_size", "binary_data_output", "config"]
KEYS += ["sequence_id", "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset", "file:1/model.onnx"]
VALUES = [*NUMBERS, *TEXTS, None, True, 1.5, 1e308, float("nan"), 10**30, "\ud800", [], {}, [[]], [[1], 2], {"a": []}]
FEEDS = [
    ("affine", {"x": X}),
    ("scores", {"x": X[:0]}),
    ("zipmap", {"x": X[:, :2]}),
    ("lookup", {"i": np.array([1, 2])}),
    ("scalar", {"x": np.float32([1, 2]), "k": np.float32(3)}),
    *(("identities", {name: models.example(name)}) for name in models.DATATYPES),
]
REFUSALS = {Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.UNIMPLEMENTED, Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE}
seeds = pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 5))])


def first_output(model, feed):
    return f"{next(iter(feed))}_out" if model == "identities" else "table" if model == "zipmap" else "y"


def damage(data, rng):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([0, 1, 1, 4, len(data)])
    return data[:start] + rng.choice([b"", rng.randbytes(1), b"\xff" * 4, data[start:end] * 2]) + data[end:]


def mutate_message(message, rng):
    field = rng.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if field.name == "parameters":
        ((kind, choice),) = parameters(each=rng.choice([*NUMBERS, *TEXTS, True, 1.5]))["each"].items()
        if hasattr(entry := value[rng.choice(KEYS)], kind):
            setattr(entry, kind, choice)
    elif field.message_type and not field.is_repeated:
        mutate_message(value, rng)
    elif field.message_type:
        mutate_message(rng.choice(value) if value and rng.random() < 0.8 else value.add(), rng)
    else:
        pools = {FieldDescriptor.TYPE_STRING: TEXTS, FieldDescriptor.TYPE_BYTES: [b"", rng.randbytes(16), bytes(8)]}
        new = rng.choice(pools.get(field.type, NUMBERS))
        try:
            if field.is_repeated:
                start = rng.randrange(len(value) + 1)
                value[start : start + rng.randrange(2)] = [new] * rng.randrange(2)
            else:
                setattr(message, field.name, new)
        except ValueError:  # The field cannot hold that number.
            message.ClearField(field.name)


def mutate_json(holder, rng):
    keys = list(holder) if isinstance(holder, dict) else range(len(holder))
    if isinstance(holder, dict) and (not keys or rng.random() < 0.15):
        holder["parameters"] = {rng.choice(KEYS): copy.deepcopy(rng.choice(VALUES)) for _ in range(2)}
    elif keys:
        key = rng.choice(keys)
        if isinstance(holder[key], dict | list) and rng.random() < 0.8:
            mutate_json(holder[key], rng)
        elif rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(VALUES))


@pytest.fixture
def unharmed(server, stub):
    yield
    assert not server.events("server fault") and not server.metric("foxfire_errors_total", status="INTERNAL_ERROR")
    assert np.array_equal(stub.infer("affine", {"x": X})["z"], -X)


@seeds
def test_mutated_grpc_requests(stub, unharmed, seed):
    rng, codes = random.Random(seed), set()
    others = {
        "ModelMetadata": {"name": "affine"},
        "ModelConfig": {"name": "scores", "version": "1"},
        "ModelStatistics": {"name": "versioned"},
        "SystemSharedMemoryStatus": {},
    }
    for _ in range(ROUNDS):
        model, feed = rng.choice(FEEDS)
        method, message = "ModelInfer", request(model, feed, [first_output(model, feed)])
        if rng.random() < 0.1:
            method = rng.choice(list(others))
            message = getattr(messages, f"{method}Request")(**others[method])
        for _ in range(rng.randrange(3)):
            mutate_message(message, rng)
        data = message.SerializeToString(deterministic=True)
        data = damage(data, rng) if rng.random() < 0.4 else data
        try:
            stub.method(method)(data, timeout=60)
            codes.add(Code.OK)
        except grpc.RpcError as error:
            assert error.code() in REFUSALS, (data, error)
            codes.add(error.code())
    assert codes >= {Code.OK, Code.INVALID_ARGUMENT, Code.NOT_FOUND}


@seeds
def test_mutated_rest_requests(server, unharmed, seed):
    rng, codes = random.Random(seed), set()
    for _ in range(ROUNDS):
        model, feed = rng.choice(FEEDS)
        fields, binary = json.loads(json.dumps(json_request(feed, outputs=[{"name": first_output(model, feed)}]))), b""
        if rng.random() < 0.3:
            binary = request(model, feed).raw_input_contents[0]
            fields["inputs"][0] |= {"data": None, "parameters": {"binary_data_size": len(binary)}}
        for _ in range(rng.randrange(3)):
            mutate_json(fields, rng)
        head = json.dumps(fields).encode()
        length = rng.choice([len(head)] * 150 + NUMBERS)
        data = damage(head + binary, rng) if rng.random() < 0.2 else head + binary
        reply = server.request("POST", f"/v2/models/{model}/infer", data, {"Inference-Header-Content-Length": length})
        assert reply.status in (200, 400, 413, 501, 503), (data, reply.body)
        codes.add(reply.status)
    assert codes >= {200, 400}


@seeds
def test_mutated_load_requests(stub, unharmed, name, seed):
    rng, outcomes = random.Random(seed), set()
    upload = {"file:1/model.onnx": models.affine().SerializeToString()}
    good = {
        "max_batch_size": 4,
        "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [2, 2], "reshape": {"shape": [4]}}],
        "output": [{"name": "y", "dims": [-1]}],
        "version_policy": {"latest": {"num_versions": 1}},
        "dynamic_batching": {"default_priority_level": 1, "default_queue_policy": {"max_queue_size": 2}},
        "model_warmup": [{"batch_size": 2, "count": 1, "inputs": {"x": {"dims": [2, 2], "zero_data": True}}}],
    }
    for _ in range(ROUNDS // 10):
        mutate_json(config := copy.deepcopy(good), rng)
        try:
            stub.load(name, config=json.dumps(config), **upload)
            outcomes.add(Code.OK)
        except grpc.RpcError as error:
            assert error.code() in REFUSALS, (config, error)
            outcomes.add(error.code())
    assert outcomes >= {Code.OK, Code.INVALID_ARGUMENT}
