"""Values cross to and from a device with its own memory only at cuts, and on their way to the caller."""

import numpy as np
import pytest

from foxfire import FoxfireError, Status, Trace
from foxfire.graph.loader import load
from foxfire.host.manager import Batching
from tests.support import card
from tests.support.host import model_of

# Its values take 4, 8, 16 and 32 bytes a row, so the sizes tell which of them crossed.
WIDEN = model_of("""g (float[N,1] x) => (float[N,8] y) {
    [first] two = Concat<axis = 1>(x, x)
    [second] four = Concat<axis = 1>(two, two)
    [third] y = Concat<axis = 1>(four, four)
}""")
X = {"x": np.float32([[3]])}


def plan(*devices):
    nodes = ("first", "second", "third")
    return {"partitions": [{"device": device, "nodes": node} for device, node in zip(devices, nodes, strict=True)]}


def test_a_cards_tensor_refuses_to_be_an_array():
    with pytest.raises(TypeError, match="download"):
        np.asarray(card.CardMemory().upload(X["x"]))


def test_a_devices_default_memory_comes_from_its_backend(new_host):
    assert [device.memory_bytes for device in new_host("card", "card:memory=1MiB").devices] == [card.CAPACITY, 1 << 20]


# The devices of the three partitions, and then the bytes that go to and from card0, and to and from card1.
CROSSINGS = {
    "one card": (("card0", "card0", "card0"), [[4], [32], [], []]),
    "two cards": (("card0", "card0", "card1"), [[4], [16], [16], [32]]),
    "through the host": (("card0", "cpu0", "card0"), [[4, 16], [8, 32], [], []]),
    "ending on the host": (("interpreter0", "card1", "cpu0"), [[], [], [8], [16]]),
}


@pytest.mark.parametrize(("devices", "crossed"), CROSSINGS.values(), ids=CROSSINGS)
def test_a_value_moves_only_to_another_device_or_to_the_caller(new_host, devices, crossed):
    host = new_host("card", "card", "cpu:threads=1", "interpreter")
    network = host.add(load(WIDEN), name="m", plan=plan(*devices))
    np.testing.assert_array_equal(network.run(X)["y"], np.full((1, 8), 3, np.float32), strict=True)
    memories = [device.memory for device in host.devices[:2]]
    assert [sizes for memory in memories for sizes in (memory.uploaded, memory.downloaded)] == crossed


def test_a_batch_crosses_once_each_way(new_host):
    host = new_host("card")
    network = host.add(load(WIDEN), name="m", batching=Batching(max_batch_size=3, max_delay=3600))
    runs = [network.submit({"x": np.float32(values)}, trace=Trace()) for values in ([[1]], [[2], [3]])]
    assert [run.result()["y"][:, 0].tolist() for run in runs] == [[1], [2, 3]]
    assert (host.devices[0].memory.uploaded, host.devices[0].memory.downloaded) == ([12], [96])
    copies = {span.name: span.args["bytes"] for span in runs[0].trace.spans if "bytes" in span.args}
    assert copies == {"merge": "12", "transfer": "12", "download": "96", "split": "96"}


def test_uploaded_inputs_count_against_the_device(new_host):
    host = new_host("card:memory=1KiB")
    network = host.add(load(model_of("g (float[N] x) => (float[1] y) { y = ReduceSum(x) }")), name="m")
    with pytest.raises(FoxfireError) as caught:
        network.run({"x": np.ones(300, np.float32)})
    assert (caught.value.status, host.devices[0].memory.uploaded) == (Status.NO_DEVICE_MEMORY, [])
    assert network.run({"x": np.ones(200, np.float32)})["y"] == [200]
    assert host.devices[0].used_bytes == 0


class RaggedRows:
    """Lays texts of any lengths end to end."""

    settings = Batching(max_batch_size=5, max_delay=3600)

    def classify(self, feed):
        return feed["x"].shape[1], "any length"

    def join(self, name, feeds, context):
        return np.concatenate([feed[name] for feed in feeds], axis=1)

    def split(self, name, value, feeds):
        return np.split(value, np.cumsum([feed["x"].shape[1] for feed in feeds])[:-1], axis=1)


def test_a_batcher_of_the_callers_own_can_join_unequal_lengths(new_host):
    model = model_of("g (float[1,T] x) => (float[1,T] y) { y = Neg(x) }")
    network = new_host("card").add(load(model), name="m", batching=RaggedRows())
    runs = [network.submit({"x": [tokens]}) for tokens in ([1, 2], [3, 4, 5])]
    assert [(run.result()["y"].tolist(), run.batch_size) for run in runs] == [([[-1, -2]], 5), ([[-3, -4, -5]], 5)]
