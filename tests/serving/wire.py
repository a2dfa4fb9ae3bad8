"""An Open Inference client that sends whatever a test tells it to."""

from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from foxfire.dtypes import type_code
from foxfire_proto import STATUS_NAME_KEY, codec
from foxfire_proto.open_inference import SERVICE, messages
from tests.serving.models import DATATYPES, FOREVER
from tests.support.server import PATIENCE_SECONDS, wait_until

Code = grpc.StatusCode
X = np.array([[1, 4, 2, 3]], np.float32)
_NAMES = {code: name for name, code in DATATYPES.items()}


def parameters(**values):
    fields = {bool: "bool_param", int: "int64_param", str: "string_param", bytes: "bytes_param", float: "double_param"}
    return {key: {fields[type(value)]: value} for key, value in values.items()}


def request(model, inputs, outputs=(), version="", id="", **options):
    """`outputs` are names, or a dict from names to their parameters."""
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    wanted = outputs if isinstance(outputs, dict) else {name: {} for name in outputs}
    return messages.ModelInferRequest(
        model_name=model,
        model_version=version,
        id=id,
        parameters=parameters(**options),
        inputs=[{"name": k, "datatype": _NAMES[type_code(v.dtype)], "shape": v.shape} for k, v in arrays.items()],
        outputs=[{"name": name, "parameters": parameters(**each)} for name, each in wanted.items()],
        raw_input_contents=[codec.encode(array) for array in arrays.values()],
    )


def json_request(inputs, **fields):
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    tensors = [
        {"name": name, "datatype": _NAMES[type_code(array.dtype)], "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in arrays.items()
    ]
    return {"inputs": tensors, **fields}


def arrays_of(response):
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {each.name: codec.decode(DATATYPES[each.datatype], each.shape, data) for each, data in pairs}


def _encode(message):
    return message if isinstance(message, bytes) else message.SerializeToString()


class Stub:
    def __init__(self, address, credentials=None):
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        if credentials is None:
            self.channel = grpc.insecure_channel(address, options)
        else:
            self.channel = grpc.secure_channel(address, credentials, options)
        self.send = self.method("ModelInfer")
        path, decode = f"/{SERVICE.full_name}/ModelStreamInfer", messages.ModelStreamInferResponse.FromString
        self.stream = self.channel.stream_stream(path, _encode, decode)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def method(self, name):
        decode = getattr(messages, f"{name}Response").FromString
        return self.channel.unary_unary(f"/{SERVICE.full_name}/{name}", _encode, decode)

    def call(self, method, metadata=None, **fields):
        message = getattr(messages, f"{method}Request")(**fields)
        return self.method(method)(message, timeout=PATIENCE_SECONDS, metadata=metadata)

    def infer(self, *arguments, **options):
        return arrays_of(self.send(request(*arguments, **options), timeout=PATIENCE_SECONDS))

    def load(self, name, **values):
        self.call("RepositoryModelLoad", model_name=name, parameters=parameters(**values))

    def index(self):
        return {(each.name, each.version): each for each in self.call("RepositoryIndex").models}

    def statistics(self, name):
        return self.call("ModelStatistics", name=name).model_stats[0]


def spin_request(turns=FOREVER, **options):
    return request("spin", {"n": np.int64(turns), "x": np.ones(1, np.float32)}, **options)


def is_held(stub, **options):
    """Whether a run of `spin` keeps the next one waiting for 20 ms."""
    try:
        stub.send(spin_request(1, timeout=20_000, **options), timeout=PATIENCE_SECONDS)
    except grpc.RpcError as error:
        return "Request timeout expired" in error.details()
    return False


@contextmanager
def occupied(server, stub):
    """The device is busy inside the block, so that whatever is less urgent waits in the queue."""
    call = stub.send.future(spin_request(priority=1))
    try:

        def is_busy():
            assert not call.done(), call.exception()
            return is_held(stub) and not server.metric("foxfire_host_queue_depth")

        wait_until(is_busy, "the device to be busy")
        yield call
    finally:
        call.cancel()


@contextmanager
def fails(code, *words, status=None):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    error = caught.value
    assert error.code() == code, error.details()
    assert all(word in error.details() for word in words), error.details()
    assert "\n" not in error.details()
    assert status in (None, dict(error.trailing_metadata() or ()).get(STATUS_NAME_KEY))


def assert_refused(reply, code, *words):
    assert reply.status == code, reply.body
    assert reply.headers["Content-Type"] == "application/json"
    assert all(word in reply.json()["error"] for word in words), reply.body
