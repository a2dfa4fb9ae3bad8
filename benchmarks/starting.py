"""A new process with a warm cache, beside one of ONNX Runtime: the time to its first answer, and its memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np

from benchmarks import runners
from benchmarks.common import against, hardware, markdown_table
from benchmarks.models import DECODERS, MODELS
from foxfire.graph.loader import load
from foxfire_server import demo
from foxfire_server.checking.samples import sample_inputs

# It imports what a user's program would, and nothing of the benchmarks. All processes share the monotonic clock.
_PROGRAM = """
import sys, time
import numpy as np
model, threads, inputs, outputs = sys.argv[1:]
feed = dict(np.load(inputs))
{importing}
imported = time.monotonic()
session = {opening}
loaded = time.monotonic()
answers = session.run(None, feed)
answered = time.monotonic()
for _ in range(2):
    session.run(None, feed)
with open("/proc/self/statm") as sizes:
    pages = sizes.read().split()[1]
np.savez(outputs, *answers)
print([imported, loaded, answered, int(pages), time.monotonic()])
"""
_PROGRAMS = {
    "onnxruntime": _PROGRAM.format(
        importing="from onnxruntime import InferenceSession, SessionOptions\n"
        "options = SessionOptions()\noptions.intra_op_num_threads, options.log_severity_level = int(threads), 3",
        opening="InferenceSession(model, options, providers=['CPUExecutionProvider'])",
    ),
    "foxfire": _PROGRAM.format(importing="from foxfire import Session", opening="Session(model, threads=int(threads))"),
}
_DECODER = "smollm2-int4"
# Its products round their activations to 8 bits, so a last-bit difference in a float can move one by a whole step.
_DECODER_TOLERANCE = 0.1
_CASES = {"digits": "", "minilm": "b1s16", "resnet50": "b1", _DECODER: ""}


@dataclass(frozen=True)
class Start:
    """Times are in milliseconds. `loading` includes whatever the runtime imports only then."""

    to_answer: float
    loading: float
    first_run: float
    leaving: float
    resident_mib: float
    answers: list[np.ndarray]


def _start(runtime: str, model: Path, threads: int, folder: Path) -> Start:
    environment = os.environ | {"FOXFIRE_CACHE_DIR": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    arguments = [model, str(threads), folder / "inputs.npz", folder / "outputs.npz"]
    started = time.monotonic()
    printed = subprocess.check_output([sys.executable, "-c", _PROGRAMS[runtime], *arguments], env=environment)
    ended = time.monotonic()
    imported, loaded, answered, pages, finished = json.loads(printed)
    with np.load(folder / "outputs.npz") as outputs:
        answers = list(outputs.values())
    spans = (answered - started, loaded - imported, answered - loaded, ended - finished)
    return Start(*(1000 * span for span in spans), pages * os.sysconf("SC_PAGE_SIZE") / 2**20, answers)


def _measure(name: str, threads: int, rounds: int) -> list[tuple[Start, Start]]:
    """Foxfire's start and the peer's, for each round. A round before those fills the caches."""
    model = demo.MODEL if name == "digits" else (MODELS | DECODERS)[name].path
    feed = MODELS[name].feed(_CASES[name]) if _CASES[name] else sample_inputs(load(model, weights=False), {})
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        np.savez(folder / "inputs.npz", **feed)
        pairs = [
            (_start("foxfire", model, threads, folder), _start("onnxruntime", model, threads, folder))
            for _ in range(1 + rounds)
        ]
    (cold, peer), *warm = pairs
    runners.check_answer(name, cold.answers, peer.answers, _DECODER_TOLERANCE if name == _DECODER else 1e-4)
    for ours, _ in warm:
        runners.check_answer(f"{name} from the cache", ours.answers, cold.answers, tolerance=0)
    return warm


def _rows(name: str, pairs: list[tuple[Start, Start]]) -> Iterator[list[str]]:
    for what, field, target in (
        ("start to first answer, ms", "to_answer", 2),
        ("of which loading", "loading", 2 if name == _DECODER else None),
        ("of which the first run", "first_run", None),
        ("exit, ms", "leaving", None),
        ("resident, MiB", "resident_mib", 1.3 if name == "minilm" else None),
    ):
        figures = [(getattr(ours, field), getattr(peer, field)) for ours, peer in pairs]
        medians = [f"{statistics.median(each):.0f}" for each in zip(*figures, strict=True)]
        ratio = statistics.median(ours / peer for ours, peer in figures)
        yield [f"{name}: {what}", *medians, f"{ratio:.2f}", against(ratio, at_most=target)]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(_CASES))
@click.option("--threads", "-t", type=click.IntRange(1), default=2)
@click.option("--rounds", "-r", type=click.IntRange(1), default=5)
def main(names: list[str], threads: int, rounds: int) -> None:
    rows = [row for name in names or _CASES for row in _rows(name, _measure(name, threads, rounds))]
    table = markdown_table(["cost", "Foxfire", "ONNX Runtime", "ours over theirs", "target"], rows)
    click.echo(f"{hardware()}; threads {threads}\n\n{table}")


if __name__ == "__main__":
    main()
