"""What only a real card uses: cubins and their cache, and the calls of NVIDIA's driver, here against a stand-in."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import triton

from foxfire import Status
from foxfire.backends.cuda.machine import binaries, moving
from foxfire.backends.cuda.machine.binaries import binaries_of
from foxfire.backends.cuda.machine.calls import Tile
from tests.cuda.support import SHARED_BYTES
from tests.support.graphs import refused

pytestmark = pytest.mark.slow
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for the driver needs a C compiler")
HERE = Path(__file__).parent
PREAMBLE = """
import ctypes, gc, os, numpy as np, foxfire
from foxfire import Status
from tests.support.graphs import refused, run_model
from tests.support.host import layers, model_of, rows

model, feed = model_of("g (float[N] x) => (float[N] y) { y = Neg(x) }"), {"x": np.float32([1, 2])}

def refuses(*words, device="cuda", status=Status.BACKEND_UNAVAILABLE):
    with refused(status, *words):
        foxfire.Session(model, devices=[device])
"""


def run_python(*arguments, **variables):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=HERE.parents[1], env=os.environ | variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_parameters_are_those_that_the_cubin_declares(tmp_path, capability):
    for program, binary in zip(moving.PROGRAMS, binaries_of(moving.PROGRAMS, capability, 2), strict=True):
        (tmp_path / "cubin").write_bytes(binary.image)
        dump = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-elf", tmp_path / "cubin"], text=True)
        assert re.search(rf"sm={capability}", dump)
        assert len(re.findall(r"EIATTR_KPARAM_INFO", dump)) == binary.parameter_count >= len(program.parameters)


def test_a_damaged_or_unwritable_cache_only_costs_time(monkeypatch, tmp_path):
    compiled, compile_one = [], binaries._compile
    monkeypatch.setattr(binaries, "_compile", lambda *given: (compiled.append(given), compile_one(*given))[1])
    (unwritable := tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(unwritable))
    monkeypatch.setenv("FOXFIRE_CACHE_DIR", str(tmp_path))

    def compilations():
        compiled.clear()
        assert binaries_of(moving.PROGRAMS[:1], 80)[0].image.startswith(b"\x7fELF")
        return len(compiled)

    assert [compilations(), compilations()] == [1, 0]
    (entry,) = tmp_path.glob("*/*")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert [compilations(), compilations()] == [1, 0]
    monkeypatch.setenv("FOXFIRE_CACHE_DIR", str(unwritable))
    assert [compilations(), compilations()] == [1, 1]
    assert os.environ["TRITON_CACHE_DIR"] == str(unwritable)


def test_a_failure_to_compile_is_one_line(monkeypatch, tmp_path):
    clear = moving.PROGRAMS[0]
    with refused(Status.INTERNAL_ERROR, "cannot compile the kernel clear for sm_80", "power of 2"):
        binaries_of([clear._replace(tile=Tile.of(BLOCK=3))], 80)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with refused(Status.NO_SYSTEM_RESOURCES, "needs a temporary folder"):
        binaries_of([clear._replace(tile=Tile.of(BLOCK=4))], 80)


def test_a_missing_driver_or_card_is_one_line():
    script = """
try:
    ctypes.CDLL("libcuda.so.1")
except OSError:
    refuses("needs NVIDIA's driver")
else:
    refuses("NVIDIA's driver")
"""
    run_python("-c", PREAMBLE + script, CUDA_VISIBLE_DEVICES="")


@needs_cc
def test_what_the_driver_reports():
    script = """
from foxfire.backends.cuda.machine.simulation import SimulatedDriver
from tests.cuda.stand_in import StandIn
from tests.cuda.support import assert_close

driver = StandIn().install()
for fact, value, words in [
    ("cards", [], ["finds no GPU"]),
    ("start_error", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", ["did not start", "DRIVER_MISMATCH"]),
    ("version", 11080, ["CUDA 12 or later", "11.8"]),
    ("capability", (7, 5), ["8.0 or later", "(Stand-in) has 7.5"]),
]:
    usual = getattr(driver, fact)
    setattr(driver, fact, value)
    refuses(*words)
    setattr(driver, fact, usual)
refuses("no gpu=2", "finds 2", device="cuda:gpu=2")

first, driver.cards[0] = driver.cards[0], SimulatedDriver(1 << 20)
refuses("has only 1048576 bytes free", status=Status.NO_DEVICE_MEMORY)
driver.cards[0] = first

with foxfire.Session(model, devices=["cuda:gpu=1"]) as session:
    for _ in range(3):
        assert session.run(None, feed)[0].tolist() == [-1, -2]
    assert {context for context, _, _ in driver.objects.values()} == {2} and not driver.contexts

    room, driver.cards[1]._free_bytes = driver.cards[1]._free_bytes, 0
    with refused(Status.NO_DEVICE_MEMORY, "the GPU has"):
        session.run(None, {"x": np.ones(1 << 16, np.float32)})
    driver.cards[1]._free_bytes = room
    assert session.run(None, feed)[0].tolist() == [-1, -2]

    if not (child := os.fork()):
        refuses("forked")
        with refused(Status.BACKEND_UNAVAILABLE, "forked"):
            session.run(None, feed)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

# Products ask for more shared memory than a kernel has by default, and have tiles to time.
wide, batch = layers(1, 256), {"x": rows(64, 256)}
with foxfire.Session(wide, devices=["cuda"]) as session:
    for _ in range(2):
        assert_close(session.run(None, batch)[0], run_model(wide, batch)[0])
    assert any(kind == "module" and each.allowed_shared > 48 << 10 for _, kind, each in driver.objects.values())

with foxfire.Session(model, devices=["cuda:gpu=0", "cuda:gpu=1"], plan="replicated") as session:
    assert session.report.partitions[0].devices == ("cuda0", "cuda1")
    assert session.run(None, feed)[0].tolist() == [-1, -2]
del session
gc.collect()
assert not driver.objects, driver.objects
"""
    run_python("-W", "ignore::DeprecationWarning", "-c", PREAMBLE + script)


@needs_cc
def test_the_machines_tests_pass_through_the_real_bindings():
    arguments = "-q", "-p", "tests.cuda.stand_in", "-p", "no:cacheprovider", HERE / "test_machine.py"
    run_python("-m", "pytest", *arguments, FOXFIRE_TEST_CUDA="cuda")
