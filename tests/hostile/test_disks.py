"""Real servers whose disk is full, or whose code cache is damaged, shared or half written."""

import resource
import signal
import subprocess
import sys

import pytest

from foxfire_client import Client
from foxfire_server.demo import MODEL, load_digits
from tests.support.graphs import run_model
from tests.support.oracle import assert_same
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

FEED = {"image": load_digits("held_out")[0]}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOXFIRE_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/*/*"))


def assert_answers(server):
    with Client(server.grpc) as client, client.init_graph(MODEL) as graph:
        assert_same(list(graph.run(FEED).values()), run_model(MODEL, FEED))


def test_a_full_disk(cache, tmp_path):
    with Server("--trace-dir", tmp_path / "traces", "--capture-dir", tmp_path / "captures") as server:
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))  # Every write now fails.
        for _ in range(3):
            assert_answers(server)
        assert not cache()
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert_answers(server)
        assert cache()
        wait_until(lambda: any(file.stat().st_size for file in tmp_path.glob("traces/*")), "a trace", 30)


def test_two_servers_fill_one_cache_and_a_third_finds_it_damaged(cache):
    with Server(MODEL, ready=False) as first, Server(MODEL, ready=False) as second:
        for server in first, second:
            server.wait_ready()
            assert_answers(server)
    whole = {entry: entry.read_bytes() for entry in cache()}
    assert len(whole) > 3
    for index, (entry, data) in enumerate(whole.items()):
        entry.write_bytes([b"", data[:-20], data[: len(data) // 2].ljust(len(data), b"\0")][index % 3])
    with Server(MODEL) as third:
        assert_answers(third)
    assert cache() == list(whole)
    kernels = [entry for entry in whole if entry.parent.name.startswith("objects")]
    assert [entry.read_bytes() for entry in kernels] == [whole[entry] for entry in kernels]
    repaired = [entry.stat().st_ino for entry in cache()]
    with Server(MODEL) as fourth:
        assert_answers(fourth)
    assert [entry.stat().st_ino for entry in cache()] == repaired


def test_a_server_killed_while_it_writes_an_entry(cache):
    script = """if True:
        import os
        from foxfire_server.cli import main
        def die(draft, _, src_dir_fd, dst_dir_fd):
            os.ftruncate(os.open(draft, os.O_WRONLY, dir_fd=src_dir_fd), 100)
            os.kill(os.getpid(), 9)
        os.replace = die
        main()"""
    command = [sys.executable, "-c", script, "serve", MODEL, "--grpc-port=0", "--http-port=0"]
    assert subprocess.run(command, timeout=180).returncode == -signal.SIGKILL
    assert [entry.stat().st_size for entry in cache()] == [100]
    with Server(MODEL) as server:
        assert_answers(server)
