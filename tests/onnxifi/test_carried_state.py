import asyncio
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from foxfire import Status
from foxfire_client import Carried, aio
from tests.support.graphs import parse_model, refused

# Its state is the number that the digits so far spell, so it shows their order.
SPELLER = parse_model(
    """g (int64[1] digit, int64[1] before) => (int64[1] number, int64[1] after) {
        shifted = Mul(before, ten) after = Add(shifted, digit) number = Identity(after)
    }""",
    ten=np.int64(10),
)
CARRIED = {"before": "after"}


def test_in_process(local):
    graph = local.init_graph("", SPELLER, carried=CARRIED)
    sequence = local.init_sequence(graph, {"before": [7]})
    events = [local.set_io_and_run(graph, {"digit": np.array([n])}, sequence=sequence, priority=-n) for n in (1, 2)]
    local.release_sequence(sequence)
    assert [local.wait_event(each).outputs["number"].item() for each in events] == [71, 712]
    with refused(Status.INVALID_STATE, "unknown sequence"):
        local.set_io_and_run(graph, {"digit": np.array([1])}, sequence=sequence)
    local.release_graph(graph)


def test_on_a_server(server, client):
    pair = Carried("before", "after", initial=np.array([9]), visible=True)
    with client.init_graph(SPELLER, carried=[pair]) as graph, client.init_graph(SPELLER, carried=CARRIED) as other:
        assert [each.name for each in graph.inputs] == ["digit"]
        used = server.metric("foxfire_device_memory_used_bytes")
        with graph.init_sequence() as first, graph.init_sequence({"before": np.array([4])}) as second:
            assert graph.run({"digit": [1]}, sequence=first) == {"number": 91, "after": 91}
            assert graph.set_io_and_run({"digit": [2]}, sequence=second).wait().outputs["number"] == 42
            graph.set_io({"digit": [3]})
            assert graph.run_graph(sequence=first).wait().outputs["number"] == 913
            with refused(Status.INVALID_STATE, "is not one of"):
                other.run({"digit": [1]}, sequence=first)
        assert server.metric("foxfire_device_memory_used_bytes") == used
        for sequence, cause in ((None, "needs a sequence"), (first, "unknown sequence")):
            with refused(Status.INVALID_STATE, cause):
                graph.run({"digit": [1]}, sequence=sequence)


def test_with_asyncio(server):
    async def spell():
        async with aio.Client(server.grpc) as client:
            graph = await client.init_graph(SPELLER, carried=CARRIED)
            async with await graph.init_sequence() as sequence:
                return [(await graph.run({"digit": [n]}, sequence=sequence))["number"].item() for n in (1, 2)]

    assert asyncio.run(spell()) == [1, 12]


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_voice_detector(server, monkeypatch, capsys, is_remote):
    """The hum ends at 2.0 s, and only the carried state holds on to it."""
    monkeypatch.setattr(sys, "argv", ["voice.py", *["--server", server.grpc] * is_remote])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/voice.py"), run_name="__main__")
    assert capsys.readouterr().out == "voice from 1.0 s to 2.3 s\n"
