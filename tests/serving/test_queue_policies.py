"""Priority levels and queue policies. The expected values follow Triton's model_config.proto."""

import json

import pytest
from google.protobuf import text_format

from foxfire import Status
from foxfire_proto.open_inference import messages
from foxfire_server.repository.queueing import Queueing, check_levels
from tests.serving import models
from tests.serving.wire import Code, arrays_of, fails, occupied, spin_request
from tests.support.graphs import refused
from tests.support.server import wait_until

LEVELS = "priority_levels: 3 default_priority_level: 2"
SECOND = "default_timeout_microseconds: 1000000"
FIXED = f"default_queue_policy {{ {SECOND} }}"
OVERRIDABLE = f"default_queue_policy {{ {SECOND} allow_timeout_override: true }}"
OWN_POLICY = f"{LEVELS} {FIXED} priority_queue_policy {{ key: 1 value {{ max_queue_size: 5 }} }}"
# dynamic_batching, the request's priority and timeout, and the options of its run beside a priority of 0.
CASES = {
    "nothing stated": ("", 1, 500_000, {"priority": -1, "queue_timeout": 0.5}),
    "any level without priority_levels": ("", 9, 0, {"priority": 7}),
    "the last level": (LEVELS, 3, 0, {"priority": 1}),
    "past the last level": (LEVELS, 4, 0, {}),
    "no override": (FIXED, 0, 500_000, {"queue_timeout": 1}),
    "no override and no default": ("default_queue_policy { allow_timeout_override: false }", 0, 500_000, {}),
    "an override shortens": (OVERRIDABLE, 0, 500_000, {"queue_timeout": 0.5}),
    "an override cannot lengthen": (OVERRIDABLE, 0, 2_000_000, {"queue_timeout": 1}),
    "delay": (f"default_queue_policy {{ {SECOND} timeout_action: DELAY }}", 0, 0, {"yield_after": 1}),
    "a level's own policy": (OWN_POLICY, 1, 500_000, {"priority": -1, "max_peers": 5}),
    "a level without one": (OWN_POLICY, 3, 0, {"priority": 1, "queue_timeout": 1}),
}


def batching(text):
    return text_format.Parse(text, messages.ModelDynamicBatching())


@pytest.mark.parametrize(("config", "priority", "timeout", "expected"), CASES.values(), ids=CASES)
def test_the_options_of_a_request(config, priority, timeout, expected):
    assert Queueing(messages.ModelConfig(dynamic_batching=batching(config))).options(priority, timeout) == {
        "priority": 0,
        **expected,
    }


@pytest.mark.parametrize(
    "config",
    [
        "priority_levels: 2",
        "priority_levels: 2 default_priority_level: 3",
        f"{LEVELS} priority_queue_policy {{ key: 4 }}",
    ],
)
def test_a_level_that_does_not_exist_is_refused(config):
    with refused(Status.INVALID_PROPERTY, "must be from 1 to priority_levels"):
        check_levels(batching(config))


@pytest.fixture
def enqueue(server, stub, name):
    """Loads a spinning model with these settings, and gives a function that returns once its request is queued."""

    def send(**options):
        depth = server.metric("foxfire_host_queue_depth")
        message = spin_request(**options)
        message.model_name = name
        call = stub.send.future(message)
        wait_until(lambda: call.done() or server.metric("foxfire_host_queue_depth") > depth)
        return call

    def load(**settings):
        file = {"file:1/model.onnx": models.spin().SerializeToString()}
        stub.load(name, config=json.dumps({"dynamic_batching": settings}), **file)
        return send

    return load


def test_a_delayed_request_lets_a_later_one_pass_and_still_runs(server, stub, enqueue):
    policy = {"timeout_action": "DELAY", "allow_timeout_override": True}
    send = enqueue(default_queue_policy=policy)
    with occupied(server, stub):
        endless, later = send(timeout=1), send(turns=1)
        delayed = send(turns=1, timeout=1)
    assert arrays_of(later.result(timeout=60))["y"] == 1 and not endless.done()
    endless.cancel()
    assert arrays_of(delayed.result(timeout=60))["y"] == 1


def test_a_full_level_leaves_room_in_the_others(server, stub, enqueue):
    send = enqueue(priority_levels=2, default_priority_level=2, default_queue_policy={"max_queue_size": 1})
    with occupied(server, stub):
        first, same_level, urgent = send(turns=1), send(turns=1, priority=7), send(turns=1, priority=1)
    with fails(Code.UNAVAILABLE, "Exceeds maximum queue size"):
        same_level.result()
    assert first.code() == urgent.code() == Code.OK
