import gc
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from foxfire import FoxfireError, Session, Status, system
from foxfire.graph.loader import load
from foxfire.host.devices.spec import parse_devices
from foxfire.host.manager import HostManager
from foxfire.host.running import sharing
from foxfire.limits import LIMITS
from tests.support.host import layers, model_of, rows, wait_for

LAYER = 64 * 64 * 4
on_linux = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")


@pytest.mark.parametrize(
    ("text", "size"),
    [("400MiB", 400 << 20), ("1.5 gb", 1_500_000_000), ("2Gi", 2 << 30), ("64k", 64_000), ("4096", 4096)],
)
def test_a_specification_is_read_as_people_type_it(text, size):
    (spec,) = parse_devices([f" cpu: threads = 1, memory={text}, ops=Conv + Relu,"])
    assert (spec.name, spec.threads, spec.memory, spec.ops) == ("cpu0", 1, size, {"Conv", "Relu"})


BAD_SPECS = {
    "gpu": "there is no backend 'gpu'",
    "cpu:memroy=1GB": "there is no option 'memroy'",
    "cpu:memory=lots": "memory must be a size such as 400MiB",
    "cpu:memory=0": "memory must be a size",
    "cpu:threads=0": "threads must be a whole number",
    "cpu:threads=1,threads=2": "threads is given twice",
    "cpu:ops=Conv,Relu": "joined with +",
    "cpu:cores=9999": "cores must be cores such as",
    "cpu:fallback=maybe": "on or off",
    "cpu:name=a\nb": "name must be",
    "cpu:name=interpreter0": "2 devices are named 'interpreter0'",
}


@pytest.mark.parametrize(("text", "words"), BAD_SPECS.items())
def test_a_bad_specification_names_the_cause(text, words):
    with pytest.raises(FoxfireError) as caught:
        parse_devices([text, "interpreter"])
    assert words in str(caught.value)


def test_devices_of_one_backend_share_the_threads():
    specs = parse_devices(["cpu:threads=4", "cpu", "cpu", "interpreter"], threads=8)
    assert [(spec.name, spec.threads) for spec in specs] == [("cpu0", 4), ("cpu1", 2), ("cpu2", 2), ("interpreter0", 8)]


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Describes a host of 64 cores, and writes the files of our cgroup."""

    def describe(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(system, "core_quotas", system.core_quotas.__wrapped__)
        monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(system, "usable_cores", lambda: frozenset(range(64)))

    return describe


QUOTAS = {
    "none": ("0::/", {"cpu.max": "max 100000"}, 64),
    "two cores": ("0::/", {"cpu.max": "200000 100000"}, 2),
    "a fraction": ("0::/", {"cpu.max": "50000 100000"}, 1),
    "on a parent": ("0::/pod/app", {"pod/cpu.max": "350000 100000", "pod/app/cpu.max": "max 100000"}, 3),
    "version 1": ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    "version 1, none": ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
}


@pytest.mark.parametrize(("own", "files", "threads"), QUOTAS.values(), ids=QUOTAS)
def test_default_threads_follow_the_cpu_quota(container, own, files, threads):
    container(own, files)
    assert parse_devices(["cpu"])[0].threads == threads


def test_default_memory_follows_the_cgroups_limit(container):
    container("0::/", {"memory.max": "123456789"})
    assert HostManager(["cpu"]).devices[0].memory_bytes == 123456789


def test_five_models_under_a_quota_of_two_cores_compute_on_two_threads(container, operator, monkeypatch):
    monkeypatch.setattr(sharing, "TURN_NS", 10**12)  # A run that is paused has entered, but does not compute.
    container("0::/", {"cpu.max": "200000 100000"})
    callers, most = set(), []

    def enter(x):
        callers.add(threading.get_ident())
        return x

    def leave(x):
        most.append(len(callers))
        callers.remove(threading.get_ident())
        return x

    def helpers():
        return {thread for thread in threading.enumerate() if thread.name == "foxfire-compute"}

    operator("Enter", enter)
    operator("Leave", leave)
    model = model_of(
        """g (float[N,128] x) => (float[N,128] y) <float[N,128] a> {
            a = test.Enter(x) b = MatMul(a, w) c = MatMul(x, w) d = Add(b, c) y = test.Leave(d)
        }""",
        w=rows(128, 128),
    )
    before = helpers()
    sessions = [Session(model) for _ in range(5)]
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda session: session.run(None, {"x": rows(512, 128)}), sessions * 8))
    assert set(most) == {1}
    assert len(helpers() - before) <= 1


@on_linux
def test_a_run_keeps_to_its_devices_cores(backend, operator):
    allowed, seen = os.sched_getaffinity(0), []
    operator("Where", lambda x: seen.append(os.sched_getaffinity(0)) or x)
    model = model_of("g (float[1] x) => (float[1] y) { y = test.Where(x) }")
    Session(model, devices=[f"{backend}:cores={max(allowed)}"]).run(None, {"x": [1]})
    assert seen == [{max(allowed)}]
    assert os.sched_getaffinity(0) == allowed


def test_t15_placement_sees_what_each_device_really_has_free(new_host):
    host = new_host(f"interpreter:memory={4 * LAYER + 4096}", f"interpreter:memory={2 * LAYER + 4096}")
    first = host.add(load(layers(3, 64)), name="first")
    second = host.add(load(layers(3, 64)), name="second")
    assert [device.used_bytes for device in host.devices] == [4 * LAYER, 2 * LAYER]
    assert (len(first.report.partitions), len(second.report.partitions)) == (1, 2)
    np.testing.assert_array_equal(*(each.run({"x": rows(1, 64)})["y"] for each in (first, second)))
    assert host.check(load(layers(1, 64))).status == Status.NO_DEVICE_MEMORY
    first.release()
    assert host.check(load(layers(1, 64))).ok


def test_t15_intermediate_values_count(new_host):
    model = model_of(
        "g (float[1000,1] x, float[1000] z) => (float y) { [outer] h = Mul(x, z) y = ReduceSum<keepdims=0>(h) }"
    )
    assert new_host().check(load(model)).memory_bytes >= 4_000_000
    with pytest.raises(FoxfireError, match=r"3\.8 MiB of node 'outer'") as caught:
        new_host("interpreter:memory=1MiB").add(load(model), name="m")
    assert caught.value.status == Status.NO_DEVICE_MEMORY


def test_t15_racing_loads_never_overfill_the_devices(new_host):
    host = new_host(*[f"interpreter:memory={2 * LAYER + 4096}"] * 2)

    def add(_):
        try:
            return host.add(load(layers(1, 64)), name="m")
        except FoxfireError as error:
            return error.status

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(add, range(12))).count(Status.NO_DEVICE_MEMORY) == 8
    assert [device.used_bytes for device in host.devices] == [2 * LAYER] * 2


def test_a_load_that_fails_on_its_last_partition_leaves_nothing(new_host, monkeypatch):
    host = new_host(*[f"interpreter:memory={2 * LAYER + 4096}"] * 2)

    def exhausted(function):
        raise MemoryError

    monkeypatch.setattr(host.devices[1].backend, "compile", exhausted)
    with pytest.raises(FoxfireError) as caught:
        host.add(load(layers(4, 64)), name="m")
    assert caught.value.status == Status.NO_SYSTEM_MEMORY
    assert ([device.used_bytes for device in host.devices], host.networks) == ([0, 0], [])


@pytest.mark.parametrize(("memory", "limit", "words"), [("1MiB", 1 << 30, "has"), ("1GiB", 1 << 20, "max_run_bytes")])
def test_a_run_too_large_for_its_device_fails_alone(backend, new_host, monkeypatch, memory, limit, words):
    monkeypatch.setattr(LIMITS, "max_run_bytes", limit)
    host = new_host(f"{backend}:memory={memory}")
    network = host.add(load(layers(3, 64)), name="m")
    loaded = host.devices[0].used_bytes
    with pytest.raises(FoxfireError, match=words) as caught:
        network.run({"x": rows(8192, 64)})
    assert caught.value.status == Status.NO_DEVICE_MEMORY
    assert network.run({"x": rows(8, 64)})["y"].shape == (8, 64)
    assert host.devices[0].used_bytes == loaded


SQUARE = model_of("""g (float[N,1] x) => (float[1,N] y) {
    t = Transpose(x) sums = Add(x, t) shares = Softmax<axis = 0>(sums) y = MatMul(t, shares)
}""")


def test_the_models_of_a_device_share_its_idle_arena(new_host):
    host = new_host("cpu:threads=1")
    (device,), idle = host.devices, []
    for network in [host.add(load(SQUARE), name="m") for _ in range(3)]:
        np.testing.assert_allclose(network.run({"x": np.ones((512, 1), np.float32)})["y"], 1, rtol=1e-5)
        idle.append(device.idle_bytes)
    assert idle[0] == idle[1] == idle[2] >= 512 * 512 * 4
    network.release()
    assert device.idle_bytes == 0


@pytest.mark.parametrize("newcomer", ["a load", "a run"])
def test_an_idle_arena_is_given_up_when_its_room_is_needed(new_host, newcomer):
    host = new_host("cpu:threads=1,memory=3MiB")
    (device,) = host.devices
    negate = host.add(load(model_of("g (float[N] x) => (float[N] y) { y = Neg(x) }")), name="m")
    host.add(load(SQUARE), name="m").run({"x": np.ones((512, 1), np.float32)})
    assert device.idle_bytes >= 1 << 20
    if newcomer == "a load":
        host.add(load(layers(1, 768)), name="m")
    else:
        assert negate.run({"x": np.ones(600_000, np.float32)})["y"].sum() == -600_000
    assert device.idle_bytes < 1 << 19


def growth(exercise, warm_up, count):
    """The bytes that Python and NumPy keep after `count` more calls."""
    tracemalloc.start()
    try:
        sizes = []
        for steps in (range(warm_up), range(warm_up, warm_up + count)):
            for step in steps:
                exercise(step)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes[1] - sizes[0]
    finally:
        tracemalloc.stop()


@on_linux
@pytest.mark.slow
def test_loading_and_unloading_levels_off(backend, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(layers(2, 128).SerializeToString())

    def cycle(_):
        with Session(path, devices=[f"{backend}:threads=2"] * 2, plan="balanced") as session:
            session.run(None, {"x": rows(64, 128)}, timeout=60)

    def collected_threads():
        gc.collect()
        return threading.active_count()

    cycle(0)
    threads, descriptors = collected_threads(), len(os.listdir("/proc/self/fd"))
    assert growth(cycle, 10, 50) < 2 * 128 * 128 * 4
    wait_for(lambda: collected_threads() <= threads)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.slow
def test_two_thousand_input_shapes_level_off(backend):
    model = model_of("g (float[N,M] x) => (float[N,M] y) { h = Softmax(x) y = Add(h, x) }")
    session = Session(model, backend)

    def run(step):
        session.run(None, {"x": np.zeros((50 - step % 50, 1 + step // 50), np.float32)})

    assert growth(run, 500, 1500) < 200_000
