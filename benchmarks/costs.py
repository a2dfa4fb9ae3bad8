"""What the compiled code costs besides its runs: a first load, memory, new shapes, batches and idle time."""

import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from benchmarks import runners
from benchmarks.common import against, hardware, interleave, markdown_table
from benchmarks.models import MODELS

Row = tuple[str, str, str]
_CASES = {"resnet50": "b1", "minilm": "b1s128"}


@dataclass(frozen=True)
class Start:
    """A new process's time to load a model, and its resident MiB after three runs."""

    seconds: float
    resident: float


def _resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def _import(runtime: str) -> None:
    """Foxfire imports its backend and kernels at the first load."""
    importlib.import_module(runtime)
    if runtime == "foxfire":
        for module in ("session", "graph.loader", "host.building", "backends.compiling", "backends.cpu.lowering.rules"):
            importlib.import_module(f"foxfire.{module}")
        importlib.import_module("foxfire.operators.record").all_operators()


def _start_here(runtime: str, name: str, threads: int, cache: str) -> Start:
    os.environ["FOXFIRE_CACHE_DIR"] = cache
    _import(runtime)
    model = MODELS[name]
    feed, start = model.feed(_CASES[name]), time.perf_counter()
    run = getattr(runners, runtime)(model.path, threads)
    seconds = time.perf_counter() - start
    for _ in range(3):
        run(feed)
    return Start(seconds, _resident_mib())


def _start(runtime: str, name: str, threads: int, cache: str) -> Start:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_start_here, runtime, name, threads, cache).result()


def loading(threads: int) -> Iterator[Row]:
    from foxfire import check

    for name in _CASES:
        with tempfile.TemporaryDirectory() as cache:
            peer, first = [_start(each, name, threads, cache) for each in ("onnxruntime", "foxfire")]
        beside = f"(ONNX Runtime {peer.seconds:.2f})"
        yield f"{name}: first load", f"{first.seconds:.2f} s {beside}", against(first.seconds, at_most=8)
        packed, plain = (check(MODELS[name].path, backend).memory_bytes for backend in ("cpu", "interpreter"))
        extra = max(0, packed - plain) / 2**20
        yield f"{name}: weights' growth by Winograd and packing", f"{extra:.0f} MiB", ""
        ratio = (first.resident - extra) / peer.resident
        figure = f"{first.resident:.0f} MiB (ONNX Runtime {peer.resident:.0f}); {ratio:.2f} without that growth"
        yield f"{name}: resident after a first load", figure, against(ratio, at_most=1.3)


def _milliseconds(run: runners.Runner, feed: runners.Feed) -> float:
    start = time.perf_counter()
    run(feed)
    return 1000 * (time.perf_counter() - start)


def shapes(threads: int) -> Iterator[Row]:
    model = MODELS["minilm"]
    run, feed = runners.foxfire(model.path, threads), model.feed("b1s128")
    runners.check_answer("Foxfire", run(feed), runners.onnxruntime(model.path, threads)(feed))
    added = []
    for length in range(9, 40):
        shorter = {name: array[:, :length].copy() for name, array in feed.items()}
        first, *later = (_milliseconds(run, shorter) for _ in range(4))
        added.append(first - statistics.median(later))
    median = statistics.median(added)
    yield "minilm: an unseen shape adds", f"{median:.2f} ms (at worst {max(added):.2f})", against(median, at_most=10)


def batches(threads: int) -> Iterator[Row]:
    for name, case in (("resnet18", "b1"), ("minilm", "b1s128")):
        model = MODELS[name]
        run, row = runners.foxfire(model.path, threads), model.feed(case)
        feeds = {size: {key: array.repeat(size, 0) for key, array in row.items()} for size in (1, 2, 3, 5, 10)}
        (expected,) = runners.onnxruntime(model.path, threads)(row)
        for size, feed in feeds.items():
            runners.check_answer(f"Foxfire at batch {size}", run(feed), [expected.repeat(size, 0)])
        timings = interleave({str(size): partial(run, feed) for size, feed in feeds.items()}, seconds=6)
        per_row = {size: timings.ratio(str(size), "1") / size for size in feeds if size > 1}
        figure = ", ".join(f"b{size} {ratio:.2f}" for size, ratio in per_row.items())
        yield f"{name}: time for a row, over that at batch 1", figure, against(max(per_row.values()), at_most=1.1)


def idle(threads: int) -> Iterator[Row]:
    model = MODELS["minilm"]
    run = runners.foxfire(model.path, threads)
    run(model.feed("b1s128"))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(2)
    percent = 100 * (time.process_time() - before) / 2
    yield "CPU when idle", f"{percent:.3f}% of a core", against(percent, at_most=0.1)


PARTS = {"idle": idle, "loading": loading, "shapes": shapes, "batches": batches}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--threads", "-t", type=click.IntRange(1), default=2)
def main(parts: list[str], threads: int) -> None:
    rows = [row for part in parts or PARTS for row in PARTS[part](threads)]
    click.echo(f"{hardware()}; threads {threads}\n\n{markdown_table(['cost', 'measured', 'target'], rows)}")


if __name__ == "__main__":
    main()
