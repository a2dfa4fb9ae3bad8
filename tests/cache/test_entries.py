"""What makes an entry stale, and what a cache in a bad state costs."""

import json
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import foxfire
from foxfire import Session, Status, progress
from foxfire.cache import folder, keys, sources
from foxfire.cache.entries import FOLDER
from foxfire.cache.sources import model_source
from foxfire.graph.outline import outline
from foxfire.graph.protobuf.storage import File
from foxfire.host import building
from foxfire.host.manager import HostManager
from foxfire.limits import LIMITS
from foxfire.onnxifi.quantized import find_scales
from tests.cpu import test_unplanned as unplanned
from tests.support.graphs import define, parse_model, refused
from tests.support.host import PATIENCE

WIDTH = 600  # Enough for the weights to be mapped.
FEED = {"x": np.ones((1, WIDTH), np.float32)}


def product(weight=1):
    text = f"g (float[N,{WIDTH}] x) => (y) {{ y = MatMul(x, w) }}"
    return parse_model(text, w=np.full((WIDTH, WIDTH), weight, np.float32))


def load(model, weight=1, **options):
    """What the cache did for a `product`, which must give the right answer."""
    with Session(model, **{"threads": 1} | options) as session:
        np.testing.assert_allclose(session.run(None, FEED)[0], WIDTH * weight, rtol=1e-3)
        return session._network.cache_use.state


def largest(entries):
    return max(entries.iterdir(), key=lambda entry: entry.stat().st_size)


def overwrite(path, old, new):
    """In place, and with its time set back."""
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(np.float32(old).tobytes(), np.float32(new).tobytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def wait_for_a_later_time(path):
    """The clock of files moves in steps of some milliseconds."""
    probe = path.with_name("probe")
    probe.touch()
    while probe.stat().st_ctime_ns <= path.stat().st_ctime_ns:
        probe.touch()


def test_a_model_is_known_by_its_contents(save):
    path = save(product())
    assert [load(path), load(save(product(), "copy.onnx"))] == ["stored", "found"]
    overwrite(path, 1, 2)
    assert [load(path, 2), load(path, 2)] == ["stored", "found"]


def test_and_by_those_of_its_data_files(save):
    path = save(product(), save_as_external_data=True, location="data")
    assert [load(path), load(path)] == ["stored", "found"]
    overwrite(path.with_name("data"), 1, 2)
    assert load(path, 2) == "stored"
    path.with_name("data").unlink()
    with refused(Status.INVALID_MODEL, "no such file"):
        Session(path)


def test_an_entry_lets_no_link_leave_the_models_folder(save, tmp_path):
    path = save(product(), "inner/model.onnx", save_as_external_data=True, location="data")
    load(path)
    path.with_name("data").rename(tmp_path / "data")
    path.with_name("data").symlink_to(tmp_path / "data")
    with refused(Status.INVALID_MODEL, "leaves the model's folder"):
        Session(path, threads=1)


def test_a_file_that_changes_during_its_load_leaves_no_entry(save):
    path = save(product())
    source = model_source(path)
    assert source.key is not None
    wait_for_a_later_time(path)
    overwrite(path, 1, 2)
    with HostManager(threads=1) as host, refused(Status.INVALID_MODEL, "changed"):
        host.add(source, name="m")
    overwrite(path, 2, 1)
    assert load(path) == "stored"


def test_weights_that_a_run_reads_from_the_file_are_never_another_models(save):
    path = save(unplanned.recurrent_model())
    moved, data = path.with_name("moved.onnx"), path.read_bytes()
    expected = Session(path).run(None, unplanned.UNPLANNED)
    with Session(path) as session:
        assert session._network.cache_use.state == "found"
        status = path.rename(moved).stat()
        np.testing.assert_equal(session.run(None, unplanned.UNPLANNED), expected)
        wait_for_a_later_time(moved)
        moved.write_bytes(flipped(data, len(data) // 2))
        os.utime(moved, ns=(status.st_atime_ns, status.st_mtime_ns))
        with refused(Status.INVALID_MODEL, "changed while the model still needed it"):
            session.run(None, unplanned.UNPLANNED)


def test_a_change_that_no_time_shows_leaves_no_entry_after_an_earlier_check(save, monkeypatch):
    monkeypatch.setattr(File, "_last_touched_ns", lambda file: file._touched_ns)
    path = save(product())
    source = model_source(path)
    source.fact(outline)
    overwrite(path, 1, 2)
    with HostManager(threads=1) as host:
        assert "changed" in host.add(source, name="m").cache_use.reason


def test_a_further_fact_reads_neither_the_model_nor_foxfires_code_again(save, entries, monkeypatch):
    source = model_source(save(product()))
    source.fact(outline)
    before = len(os.listdir(entries))
    monkeypatch.setattr(sources, "_digest", lambda _: pytest.fail("the model was read"))
    monkeypatch.setattr(keys, "_read_code", lambda _: pytest.fail("the code was read"))
    source.fact(find_scales)
    assert len(os.listdir(entries)) == before + 1


def test_options_limits_libraries_and_code_are_in_the_key(save, monkeypatch):
    path = save(product())
    for options in ({}, {"threads": 2}, {"precision": "fast"}, {"plan": "replicated"}, {"devices": ["cpu:name=a"]}):
        assert [load(path, **options), load(path, **options)] == ["stored", "found"]
    monkeypatch.setattr(keys, "_INSTALLATION", "another")
    assert load(path) == "stored"
    monkeypatch.setattr(LIMITS, "max_tensor_bytes", 4096)
    with refused(Status.NO_SYSTEM_MEMORY):
        load(path)


def test_the_digest_of_the_code_follows_every_source_file(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.setattr(foxfire, "__file__", str(tmp_path / "__init__.py"))
    digests = set()
    for text in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "inner" / "module.py").write_text(text)
        digests.add(keys._read_code("foxfire"))
    assert len(digests) == 2
    (tmp_path / "inner" / "table.npz").write_text("data")
    assert keys._read_code("foxfire") not in digests
    monkeypatch.setitem(sys.modules, "imported_after_the_upgrade", sys)
    assert not keys.is_installation_unchanged()
    assert any(f"numpy-{np.__version__}" in each for each in keys._read_versions())


def test_a_custom_operator_is_not_stored_and_hides_entries_that_lack_it(save):
    model = parse_model("g (float[1] x) => (y) { y = test.Cached(x) }" + define("Cached (p) => (q)", "q = Neg(p)"))
    path, feed = save(model), {"x": np.float32([2])}
    assert Session(path).run(None, feed)[0] == -2
    for factor in (3, 4):
        foxfire.register_operator("Cached", domain="test")(lambda x, factor=factor: x * factor)
        assert Session(path).run(None, feed)[0] == Session(model).run(None, feed)[0]
    lone = Session(save(parse_model("g (float[1] x) => (y) { y = test.Cached(x) }")))
    assert lone.run(None, feed)[0] == 8
    assert "custom operator" in lone._network.cache_use.reason


def test_a_model_that_is_no_file_is_never_written(entries):
    assert [load(product()), load(product().SerializeToString())] == ["skipped", "skipped"]
    assert not entries.exists()


def test_another_backend_loads_as_ever(save):
    assert load(save(product()), backend="interpreter") == "skipped"


def test_an_entry_takes_its_memory_from_the_device(save):
    path = save(product())
    with HostManager(["cpu:memory=2MB"]) as host:
        first = host.add(model_source(path), name="first")
        with refused(Status.NO_DEVICE_MEMORY):
            host.add(model_source(path), name="second")
        first.release()
        assert host.devices[0].used_bytes == 0
        assert host.add(model_source(path), name="third").cache_use.state == "found"
        assert host.devices[0].used_bytes >= 4 * WIDTH * WIDTH


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: flipped(data, 9999), lambda data: flipped(data, -99)],
    ids=["empty", "cut off", "in the weights", "in the steps"],
)
def test_a_damaged_entry_is_replaced(save, entries, damage):
    path = save(product())
    load(path)
    entry = largest(entries)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [load(path), load(path)] == ["stored", "found"]


def test_an_entry_under_another_key_is_not_used(save, entries):
    one, two = save(product(), "one.onnx"), save(product(2), "two.onnx")
    load(one)
    first = largest(entries).rename(entries.parent / "aside")
    load(two, 2)
    first.replace(largest(entries))
    assert load(two, 2) == "stored"


def test_what_others_can_write_is_not_used(save, entries):
    path = save(product())
    load(path)
    largest(entries).chmod(0o666)
    assert load(path) == "stored"
    entries.chmod(0o777)
    assert load(path) == "skipped"
    entries.chmod(0o700)
    entries.symlink_to(entries.rename(entries.with_name(entries.name + "-moved")))
    assert load(path) == "skipped"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make root's folder")
def test_another_user_reads_what_root_has_stored(save, monkeypatch):
    path = save(product())
    load(path)
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert load(path) == "found"


def test_a_folder_of_another_user_is_not_used_whatever_its_name(save, entries, monkeypatch):
    path = save(product())
    load(path)
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    entries.rename(FOLDER.path())
    assert load(path) == "skipped"


def test_a_full_or_unwritable_cache_only_costs_time(save, entries, monkeypatch):
    path = save(product())
    entries.write_text("a file")
    assert load(path) == "skipped"
    entries.unlink()
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result((4096, 4096, 100, 10, 10, 0, 0, 0, 0, 255)))
    assert load(path) == "skipped"
    assert largest(entries).stat().st_size < 4096


def test_idle_entries_leave_half_of_a_small_disk_and_keep_no_new_one_out(save, entries, monkeypatch):
    def disk(_):
        free = 5_000_000 - sum(entry.stat().st_size for entry in entries.iterdir())
        return os.statvfs_result((1, 1, 5_000_000, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "fstatvfs", disk)
    paths = {weight: save(product(weight), f"{weight}.onnx") for weight in (1, 2, 3)}
    assert [load(paths[each], each) for each in (1, 2, 3, 3)] == ["stored", "stored", "skipped", "skipped"]
    for entry in entries.iterdir():
        os.utime(entry, (1, 1))
    assert [load(paths[each], each) for each in (2, 3, 3, 2)] == ["found", "skipped", "stored", "found"]


def test_only_its_user_can_read_an_entry_in_a_folder_that_others_may_enter(save, entries):
    entries.mkdir(0o755)
    assert load(save(product())) == "stored"
    assert {entry.stat().st_mode & 0o077 for entry in entries.iterdir()} == {0}


def test_a_user_without_a_home_leaves_nothing_in_the_working_folder(save, tmp_path, monkeypatch):
    path = save(product())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOXFIRE_CACHE_DIR", "~/cache")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert folder.root() == tmp_path / "home" / "cache"
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert load(path) == "skipped"
    assert os.listdir(tmp_path) == [path.name]


def test_the_entry_that_was_used_longest_ago_goes_and_its_model_runs_on(save, entries, monkeypatch):
    monkeypatch.setattr(LIMITS, "max_cache_bytes", 10 * WIDTH * WIDTH)
    paths = {weight: save(product(weight), f"{weight}.onnx") for weight in (1, 2, 3)}
    load(paths[1])
    evicted = Session(paths[2], threads=1)
    for entry in entries.iterdir():
        os.utime(entry, (1, 1))
    assert [load(paths[1]), load(paths[3], 3), load(paths[1])] == ["found", "stored", "found"]
    assert sum(entry.stat().st_size for entry in entries.iterdir()) <= LIMITS.max_cache_bytes
    assert evicted.run(None, FEED)[0][0, 0] == 2 * WIDTH
    assert load(paths[2], 2) == "stored"


def test_the_number_of_entries_is_bounded_and_what_a_killed_process_left_goes(entries):
    entries.mkdir(0o700)
    for age, name in enumerate(["left.draft", "left.lock", "new", "older", "oldest"]):
        (entries / name).touch()
        os.utime(entries / name, (100 - age, 100 - age))
    FOLDER.trim(1000, 2)
    assert sorted(os.listdir(entries)) == ["new", "older"]


def test_two_loads_at_once_compile_once(save, monkeypatch):
    path, both_wait, lock = save(product()), threading.Barrier(2, timeout=PATIENCE), folder._lock
    monkeypatch.setattr(folder, "_lock", lambda descriptor: (both_wait.wait(), lock(descriptor)))
    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(load, [path, path])) == ["found", "stored"]


def test_loads_that_waited_in_vain_go_on_together(entries, monkeypatch):
    all_wait, both_work = threading.Barrier(3, timeout=PATIENCE), threading.Barrier(2, timeout=PATIENCE)
    waited = set()

    def reach(_):
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            all_wait.wait()

    def work():
        with FOLDER.turn("key"):
            return both_work.wait()

    monkeypatch.setattr(progress, "reach", reach)
    with ThreadPoolExecutor(2) as threads:
        with FOLDER.turn("key"):
            works = [threads.submit(work) for _ in range(2)]
            all_wait.wait()
        assert {each.result() for each in works} == {0, 1}


def test_a_load_says_that_it_waits_for_another_and_does_not_for_ever(save, monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    caplog.set_level(logging.INFO, progress.LOGGER.name)
    path, build, states = save(product()), building.build, []

    def build_after_another_load(*arguments):
        monkeypatch.setattr(building, "build", build)
        monkeypatch.setattr(folder, "MAX_WAIT_SECONDS", 0.05)
        states.append(load(path))
        return build(*arguments)

    monkeypatch.setattr(building, "build", build_after_another_load)
    assert [load(path), *states, load(path)] == ["stored", "stored", "found"]
    assert "waiting for another load" in caplog.text


@pytest.mark.slow
def test_processes_that_start_together_map_one_file(save, tmp_path):
    script = f"""if True:
        import json, sys, numpy as np, foxfire
        session = foxfire.Session(sys.argv[1], threads=1)
        (y,) = session.run(None, {{"x": np.ones((1, {WIDTH}), np.float32)}})
        mapped = [line.split()[4:] for line in open("/proc/self/maps") if "/models-" in line]
        print(json.dumps([session._network.cache_use.state, y.min().item(), mapped, "onnx_ir" in sys.modules]))"""
    command = [sys.executable, "-c", script, save(product())]
    environment = os.environ | {"FOXFIRE_CACHE_DIR": str(tmp_path / "cache")}
    with ThreadPoolExecutor(3) as threads:
        printed = threads.map(lambda _: subprocess.check_output(command, env=environment, timeout=300), range(3))
    states, answers, mappings, _ = zip(*map(json.loads, printed), strict=True)
    assert (sorted(states), answers) == (["found", "found", "stored"], (WIDTH,) * 3)
    assert len(mappings[0]) == 1
    assert mappings == (mappings[0],) * 3
    assert json.loads(subprocess.check_output(command, env=environment)) == ["found", WIDTH, mappings[0], False]
