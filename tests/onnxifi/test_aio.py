"""The asyncio client, against a server process."""

import asyncio
import inspect

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import foxfire_client
from foxfire_client import Descriptor, Status, aio
from tests.support.graphs import refused
from tests.support.onnxifi import ENDLESS, counting_loop, difference, doubling

X = np.float32([1, 2])


@pytest.fixture
def play(server):
    async def connected(scene):
        async with aio.Client(server.grpc) as client:
            await scene(client)

    return lambda scene: asyncio.run(connected(scene))


@pytest.mark.parametrize("name", aio.__all__)
def test_it_has_the_methods_of_the_blocking_client(name):
    blocking, awaited = (
        {key: value for key, value in inspect.getmembers(getattr(module, name)) if not key.startswith("_")}
        for module in (foxfire_client, aio)
    )
    assert awaited.keys() == blocking.keys()
    assert all(map(inspect.iscoroutinefunction, awaited.values()))


def test_check_load_and_run_many_at_once(play, tmp_path):
    onnx.save(doubling(), path := tmp_path / "model.onnx")

    async def scene(client):
        assert (await client.check(path)).status == Status.SUCCESS
        async with await client.init_graph(path) as graph:
            answers = await asyncio.gather(*(graph.run({"x": X * k}) for k in range(40)))
            result = await (await graph.set_io_and_run({"x": X}, trace=True)).wait(timeout=60)
        assert_array_equal([each["y"] for each in answers], [2 * k * X for k in range(40)])
        assert "Add" in {span.args.get("op_type") for span in result.trace.spans}
        with refused(Status.INVALID_GRAPH):
            await graph.run({"x": X})
        assert_array_equal((await (await client.model("double")).run([X]))["y"], [2, 4])

    play(scene)


def test_errors_keep_their_status(play, tmp_path):
    async def scene(client):
        assert (await client.check(tmp_path / "missing.onnx")).status == Status.INVALID_MODEL
        with refused(Status.INVALID_PROTOBUF, "HTML"):
            await client.init_graph(b"<html>")
        with refused(Status.INVALID_NAME, "'c'"):
            await client.init_graph(difference(), [Descriptor(name, np.zeros(1 << 20)) for name in "cde"])
        with refused(Status.INVALID_MEMORY_LOCATION, "weight 'b'"):
            await client.init_graph(difference(), [Descriptor("b")])
        with refused(Status.MISMATCHING_SHAPE, "input 'x'"):
            await (await client.model("double")).run([X[None]])

    play(scene)


def test_a_wait_does_not_block_the_loop(play):
    async def scene(client):
        async with await client.init_graph(doubling()) as graph:
            fence = await client.init_event()
            await graph.set_io([X])
            waiting = asyncio.create_task((await graph.run_graph(fence)).wait())
            await asyncio.sleep(0.02)
            assert not waiting.done()
            await fence.signal()
            assert_array_equal((await waiting).outputs["y"], [2, 4])

    play(scene)


def test_cancelling_the_task_stops_its_run(play):
    async def scene(client):
        async with await client.init_graph(counting_loop()) as graph:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(graph.run(ENDLESS), 0.2)
            assert (await graph.run({"steps": 3}, timeout=60))["count"] == 3

    play(scene)
