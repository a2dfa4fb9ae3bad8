import numpy as np
import pytest

from tests.serving.models import save_folder
from tests.serving.pipelines import estate
from tests.serving.pipelines.estate import control, digits, digits_config, save_ensemble, save_python, step, tensor
from tests.serving.wire import Code, arrays_of, fails, json_request, request
from tests.support.graphs import parse_model
from tests.support.server import wait_until


def message(model, id, digit, start=False, end=False, **options):
    inputs = {"digit": np.array([[digit]], np.int64)}
    return request(model, inputs, sequence_id=id, sequence_start=start, sequence_end=end, **options)


def send(stub, *arguments, **options):
    return {name: array.item() for name, array in arrays_of(stub.send(message(*arguments, **options))).items()}


def numbers(stub, messages):
    return [
        each.error_message or arrays_of(each.infer_response)["number"].item() for each in stub.stream(iter(messages))
    ]


def test_state_and_controls_reach_the_model_and_not_the_client(server, stub):
    assert send(stub, "digits", 7, 1, start=True) == {"number": 1, "started": 1, "ended": -1, "same_id": 7}
    assert send(stub, "digits", 8, 9, start=True)["number"] == 9
    body = json_request({"digit": np.array([[2]])}, parameters={"sequence_id": 7})
    assert server.request("POST", "/v2/models/digits/infer", body).json()["outputs"][0]["data"] == [12]
    assert send(stub, "digits", 7, 3, end=True) == {"number": 123, "started": 0, "ended": 0.5, "same_id": 7}
    with fails(Code.INVALID_ARGUMENT, "must specify the START flag"):
        send(stub, "digits", 7, 4)
    assert send(stub, "digits", 8, 5, start=True, end=True)["number"] == 5
    assert [each.name for each in stub.call("ModelMetadata", name="digits").inputs] == ["digit"]


REFUSED = {
    "no id": ({"digit": [[1]]}, {}, "non-zero or non-empty correlation ID"),
    "two rows": ({"digit": [[1], [2]]}, {"sequence_id": 20}, "batch-size 1"),
    "a string for a numeric control": ({"digit": [[1]]}, {"sequence_id": "20"}, "a number that fits int64"),
    "its own state": ({"digit": [[1]], "before": [[5]]}, {"sequence_id": 20}, "no input 'before'"),
    "a new start that lacks an input": ({}, {"sequence_id": 20, "sequence_start": True}, "'digit' is missing"),
    "an end that lacks an input": ({}, {"sequence_id": 20, "sequence_end": True}, "'digit' is missing"),
    "a flag in words": ({"digit": [[1]]}, {"sequence_id": 20, "sequence_end": "no"}, "true or false"),
}


@pytest.mark.parametrize(("inputs", "parameters", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_refused_request_changes_nothing(stub, inputs, parameters, cause):
    send(stub, "digits", 20, 4, start=True)
    with fails(Code.INVALID_ARGUMENT, cause):
        stub.infer("digits", inputs, **parameters)
    assert send(stub, "digits", 20, 2, end=True)["number"] == 42


def test_sequences_are_batched_and_each_keeps_its_order(stub, root, name):
    config = digits_config(
        "oldest { max_queue_delay_microseconds: 60000000 } max_sequence_idle_microseconds: 600000000"
    )
    save_folder(root / name, {1: digits()}, config.replace("max_batch_size: 8", "max_batch_size: 2"))
    stub.load(name)
    sent = [message(name, id, id + n, start=n == 0, end=n == 2, priority=3 - n) for id in (1, 4) for n in range(3)]
    assert numbers(stub, sent) == [1, 12, 123, 4, 45, 456]
    assert stub.statistics(name).execution_count == 3


def test_string_ids_an_initial_state_from_a_file_and_expiry(stub, root, name):
    model = parse_model("g (int64[1,1] digit, int64[1] old) => (int64[1,1] number, int64[1] new) "
                        "{ new = Add(old, old) number = Add(new, digit) }")  # fmt: skip
    initial = 'initial_state { data_type: TYPE_INT64 dims: 1 data_file: "five" name: "five" }'
    state = f'state {{ input_name: "old" output_name: "new" data_type: TYPE_INT64 dims: 1 {initial} }}'
    outputs = tensor("output", "number", "1, 1", "INT64") + tensor("output", "new", "1", "INT64")
    folder = save_folder(root / name, {1: model}, f"{outputs} sequence_batching {{ {state} }}")
    (folder / "initial_state").mkdir()
    (folder / "initial_state/five").write_bytes(np.int64(5).tobytes())
    stub.load(name)
    assert numbers(stub, [message(name, "1", 1, start=True), message(name, 1, 1), message(name, "1", 2)])[::2] == [
        11,
        22,
    ]

    config = (folder / "config.pbtxt").read_text().replace("state {", "max_sequence_idle_microseconds: 1 state {", 1)
    (folder / "config.pbtxt").write_text(config)
    stub.load(name)
    assert send(stub, name, "brief", 1, start=True) == {"number": 11, "new": 10}
    wait_until(lambda: "START flag" in str(numbers(stub, [message(name, "brief", 0)])))


def test_a_state_may_leave_out_the_batch_axis_that_triton_would_complete(stub, root, name):
    save_folder(root / name, {1: digits()}, digits_config().replace(estate.ROWS, ""))
    stub.load(name)
    assert numbers(stub, [message(name, 1, 1, start=True), message(name, 1, 2, end=True)]) == [1, 12]


def test_a_reload_lets_open_sequences_finish(server, stub, root, name):
    save_folder(root / name, {1: digits()}, digits_config())
    stub.load(name)
    used = server.metric("foxfire_device_memory_used_bytes")
    send(stub, name, 1, 1, start=True)
    for version in (2, 3):
        save_folder(root / name, {version: digits()})
        stub.load(name)
    assert stub.send(message(name, 2, 5, start=True, end=True)).model_version == "3"
    last = stub.send(message(name, 1, 2, end=True))
    assert (last.model_version, arrays_of(last)["number"].item()) == ("1", 12)
    wait_until(lambda: server.metric("foxfire_device_memory_used_bytes") <= used, "the old version's release")


SPELLING = """
numbers = {}
def execute(self, requests):
    responses = []
    for request in requests:
        if pb.get_input_tensor_by_name(request, "start").as_numpy().item():
            self.numbers[request.correlation_id()] = 0
        number = 10 * self.numbers[request.correlation_id()] + pb.get_input_tensor_by_name(request, "digit").as_numpy()
        self.numbers[request.correlation_id()] = number
        responses.append(pb.InferenceResponse([pb.Tensor("number", number)]))
    return responses
"""
DIGIT_TO_NUMBER = estate.ROWS + tensor("input", "digit", "1", "INT64") + tensor("output", "number", "1", "INT64")


def test_a_python_step_and_an_ensemble_take_part_in_sequences(stub, root, name):
    batching = f"sequence_batching {{ max_sequence_idle_microseconds: 600000000 {control('start', 'START')} }}"
    save_python(root / f"{name}-python", SPELLING, f"{DIGIT_TO_NUMBER} {batching} instance_group {{ count: 2 }}")
    first = step(f"{name}-python", {"digit": "digit"}, {"number": "spelt"})
    second = step("digits", {"digit": "spelt"}, {"number": "number"})
    save_ensemble(root / name, first, second, signature=DIGIT_TO_NUMBER)
    stub.load(name)
    sent = [(id, id - 30 + n, n == 0, n == 2) for n in range(3) for id in (31, 34)]
    assert numbers(stub, [message(f"{name}-python", *each) for each in sent]) == [1, 4, 12, 45, 123, 456]
    assert numbers(stub, [message(name, *each) for each in sent]) == [1, 4, 22, 85, 343, 1306]


BAD_CONFIGS = {
    "an unknown control": (digits_config().replace('"start"', '"begin"'), "no input 'begin'"),
    "a control of another type": (digits_config(id_type="UINT64"), "input 'id': expected int64"),
    "one value": (digits_config().replace("[0, 1]", "[1]"), "control_input 'start': it needs two values"),
    "an unknown state": (digits_config().replace('"after"', '"later"'), "no output 'later'"),
    "an absent file": (digits_config(initial='initial_state { dims: 1 data_file: "gone" }'), "gone"),
    "a file elsewhere": (digits_config(initial='initial_state { dims: 1 data_file: "../a" }'), "path parts"),
    "a state as an input": (digits_config() + tensor("input", "before", "1", "INT64"), "cannot be listed"),
}


@pytest.mark.parametrize(("config", "cause"), BAD_CONFIGS.values(), ids=BAD_CONFIGS)
def test_a_configuration_that_does_not_fit_is_refused(stub, root, name, config, cause):
    save_folder(root / name, {1: digits()}, config)
    with fails(Code.INVALID_ARGUMENT, "failed to load", cause):
        stub.load(name)
