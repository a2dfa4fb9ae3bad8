import json

import numpy as np
import pytest

from tests.serving.pipelines.estate import save_python, save_scripted
from tests.serving.wire import Code, X, arrays_of, assert_refused, fails, json_request, request

equal = np.testing.assert_array_equal


def test_a_step_gets_its_configuration_and_its_own_modules(server, stub):
    equal(stub.infer("scripted", {"x": X})["y"], 3 * X + 0.5, strict=True)
    metadata = server.request("GET", "/v2/models/scripted").json()
    assert (metadata["platform"], metadata["inputs"][0]["shape"]) == ("python", [-1, 4])
    assert server.metric("nv_inference_request_success", model="scripted") >= 1


FAILURES = {
    "raise": (Code.INTERNAL, "ValueError: no good"),
    "refuse": (Code.INVALID_ARGUMENT, "too blue"),
    "forget": (Code.INTERNAL, "got NoneType"),
    "crash": (Code.INTERNAL, "with status 7"),
}


@pytest.mark.parametrize("action", FAILURES)
def test_a_failure_is_that_of_its_request_alone(stub, action):
    with fails(*FAILURES[action]):
        stub.infer("scripted", {"x": X}, do=action)
    for _ in range(3):
        equal(stub.infer("scripted", {"x": X})["y"], 3 * X + 0.5)


def test_a_batch_that_raises_is_tried_singly_and_a_reload_takes_new_code(server, stub, root, name):
    save_scripted(root / name, "dynamic_batching { max_queue_delay_microseconds: 60000000 }")
    stub.load(name)
    half = np.tile(X, (4, 1))
    counted = list(stub.stream(request(name, {"x": half}, do="count") for _ in range(2)))
    assert [arrays_of(each.infer_response)["y"][0, 0] for each in counted] == [2, 2]
    bad, good = stub.stream(iter([request(name, {"x": half}, do="raise"), request(name, {"x": half})]))
    assert "no good" in bad.error_message
    equal(arrays_of(good.infer_response)["y"], 3 * half + 0.5)

    save_scripted(root / name, factor=5)
    stub.load(name)
    equal(stub.infer(name, {"x": X})["y"], 5 * X + 0.5)
    stub.call("RepositoryModelUnload", model_name=name)
    said = [each["message"] for each in server.events("message from a Python step") if each["model"] == name]
    assert said == [f"finalized {name}_0_0"] * 2
    assert not list((root / name).rglob("__pycache__"))


def test_a_deadline_ends_the_request_and_tells_the_model(stub):
    for _ in range(3):  # One more than there are instances.
        with fails(Code.DEADLINE_EXCEEDED):
            stub.send(request("scripted", {"x": X}, do="linger"), timeout=0.05)
    equal(stub.infer("scripted", {"x": X})["y"], 3 * X + 0.5)


def test_a_step_can_call_another_model(stub):
    equal(stub.infer("scripted", {"x": X}, do="call", other="affine")["y"], 3 * (2 * X + 1) + 0.5)
    with fails(Code.INTERNAL, "'absent' is not found"):
        stub.infer("scripted", {"x": X}, do="call", other="absent")


BACKWARDS = """
@staticmethod
def auto_complete_config(config):
    config.add_input({"name": "file", "data_type": "TYPE_STRING", "dims": [-1]})
    config.add_output({"name": "backwards", "data_type": "TYPE_STRING", "dims": [-1]})
    return config
async def execute(self, requests):
    files = requests[0].inputs()[0].as_numpy()
    return [pb.InferenceResponse([pb.Tensor("backwards", np.array([each[::-1] for each in files], object))])]
"""


def test_strings_are_any_bytes_and_the_model_may_complete_its_configuration(server, stub, root, name):
    save_python(root / name, BACKWARDS, config=None)
    stub.load(name)
    response = stub.send(request(name, {"file": np.array([b"\xff\xd8\0"], object)}))
    assert response.raw_output_contents == [b"\3\0\0\0\0\xd8\xff"]

    def post(text):
        return server.request("POST", f"/v2/models/{name}/infer", json_request({"file": np.array([text], object)}))

    assert post("abc").json()["outputs"][0]["data"] == ["cba"]
    assert_refused(post("\u017e"), 400, "binary_data")


SENDING = """
def execute(self, requests):
    import threading
    response = pb.InferenceResponse([pb.Tensor("y", -requests[0].inputs()[0].as_numpy())])
    send = requests[0].get_response_sender().send
    threading.Timer(0.01, send, [response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL]).start()
"""


def test_a_response_may_be_sent_after_execute_has_returned(stub, root, name):
    save_python(root / name, SENDING)
    stub.load(name)
    equal(stub.infer(name, {"x": X})["y"], -X)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def execute(self:", "not valid Python"),
        ("def execute(self, requests): ...\ndef initialize(self, args): import absent", "No module named 'absent'"),
    ],
)
def test_a_step_that_cannot_start_fails_its_load(server, root, name, body, cause):
    save_python(root / name, body)
    reply = server.request("POST", f"/v2/repository/models/{name}/load")
    assert reply.status >= 400 and cause in reply.json()["error"]


def test_code_never_comes_from_an_upload(stub, name):
    code, config = b"raise SystemExit", json.dumps({"backend": "python"})
    with fails(Code.INVALID_ARGUMENT, "model.onnx"):
        stub.load(name, config=config, **{"file:1/model.py": code})
    with fails(Code.PERMISSION_DENIED, "never taken from an upload"):
        stub.load(name, config=config, **{"file:1/model.onnx": code})
