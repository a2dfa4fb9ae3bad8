"""How long a small request waits beside a long run, and what a run that nobody interrupts pays for giving way."""

import contextlib
import functools
import itertools
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import onnx

from benchmarks.common import CONTROL, Timings, against, hardware, markdown_table
from benchmarks.models import DECODERS
from benchmarks.runners import WrongAnswer
from foxfire.context import RunContext
from foxfire.graph.loader import load
from foxfire.host.manager import Batching, HostManager, Network
from foxfire.passes import optimize
from foxfire.text.decoding import Decoder
from tests.support.host import layers, model_of, rows
from tests.support.server import Server

_WIDTH = 2048
_ROUNDS = 120
_PROMPT_TOKENS = 768
_TRIPS = {"cpu": 10_000_000, "interpreter": 100_000}
_LOOP = """g (float[1] x, int64 n) => (float[1] y) <bool go = {1}> {
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[1] a) => (bool d, float[1] e) { d = Identity(c) e = Cos(a) }>
}"""


class Case(NamedTuple):
    """`long` computes for about a second or more, and gives its answer. `small` is of another model unless given."""

    long: Callable[[], bytes]
    small: Callable[[], object] | None = None


def _add(host: HostManager, model: onnx.ModelProto, batching: Batching | None = None) -> Network:
    return host.add(load(model), name=f"m{len(host.networks)}", batching=batching)


def _product(host: HostManager) -> Case:
    """One step."""
    network, x = _add(host, layers(1, _WIDTH)), rows(6 * _WIDTH, _WIDTH)
    return Case(lambda: _sample(network.run({"x": x})["y"]))


def _batch(host: HostManager) -> Case:
    network, x = _add(host, layers(24, 512), Batching(8192, max_delay=1)), rows(8192, 512)

    def long() -> bytes:
        runs = [network.submit({"x": part}) for part in np.split(x, 8)]
        return b"".join(_sample(run.result()["y"]) for run in runs)

    return Case(long)


def _same_model(host: HostManager) -> Case:
    network, x = _add(host, layers(24, 512)), rows(8192, 512)
    return Case(lambda: _sample(network.run({"x": x})["y"]), lambda: network.run({"x": x[:1]}))


def _loop(host: HostManager) -> Case:
    network, trips = _add(host, model_of(_LOOP)), _TRIPS[host.devices[0].spec.backend]
    return Case(lambda: _sample(network.run({"x": np.ones(1, np.float32), "n": np.array(trips)})["y"]))


def _prompt(host: HostManager) -> Case:
    decoder, firsts = Decoder(host, load(DECODERS["smollm2-int4"].path), name="decoder"), itertools.count(1000)

    def long() -> bytes:
        """Each prompt is new, or the cache would have it. So there is no answer to compare."""
        list(decoder.start([next(firsts), *range(100, 99 + _PROMPT_TOKENS)], max_tokens=1))
        return b""

    return Case(long)


@contextlib.contextmanager
def _in_process(make: Callable[[HostManager], Case], backend: str, threads: int) -> Iterator[Case]:
    with HostManager([backend], threads=threads) as host:
        case, other, feed = make(host), _add(host, layers(1, 16)), {"x": rows(1, 16)}
        yield Case(case.long, case.small or (lambda: other.run(feed)))


@contextlib.contextmanager
def _served_loop(backend: str, threads: int) -> Iterator[Case]:
    def ask(name: str, trips: int) -> bytes:
        x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
        n = {"name": "n", "datatype": "INT64", "shape": [], "data": [trips]}
        reply = server.request("POST", f"/v2/models/{name}/infer", {"inputs": [x, n]})
        if reply.status != 200:
            raise WrongAnswer(reply.body.decode())
        return reply.body

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{name}.onnx") for name in ("long", "small")]
        for path in paths:
            onnx.save(model_of(_LOOP), path)
        with Server(*paths, "--device", backend, "--threads", threads) as server:
            yield Case(lambda: ask("long", _TRIPS[backend]), lambda: ask("small", 1))


CASES = {
    "product": functools.partial(_in_process, _product, "cpu"),
    "batch": functools.partial(_in_process, _batch, "cpu"),
    "same-model": functools.partial(_in_process, _same_model, "cpu"),
    "prompt": functools.partial(_in_process, _prompt, "cpu"),
    "served-loop": functools.partial(_served_loop, "cpu"),
    "interpreted-product": functools.partial(_in_process, _product, "interpreter"),
    "interpreted-loop": functools.partial(_in_process, _loop, "interpreter"),
    "served-interpreted-loop": functools.partial(_served_loop, "interpreter"),
}


def _sample(value: object) -> bytes:
    """A copy of it all would hold Python's lock, and be timed as a wait."""
    return np.asarray(value).ravel()[::1009].tobytes()


def _waits(case: Case, seconds: float) -> list[str]:
    assert case.small is not None
    small, start = case.small, time.perf_counter()
    expected = case.long()
    alone, end = time.perf_counter() - start, time.perf_counter() + seconds
    small()
    answers: list[bytes] = []

    def keep_busy() -> None:
        while time.perf_counter() < end:
            answers.append(case.long())

    thread, waits, gaps = threading.Thread(target=keep_busy), [], random.Random(0)
    thread.start()
    while thread.is_alive():
        gap = gaps.uniform(0, 0.01)
        due = time.perf_counter() + gap  # Time spent waiting for Python's lock to send it counts too.
        time.sleep(gap)
        small()
        waits.append(1000 * (time.perf_counter() - due))
    if set(answers) != {expected}:
        raise WrongAnswer("a run that gave way has another answer")
    median, p99 = np.percentile(waits, [50, 99])
    return [f"{alone:.1f}", str(len(waits)), f"{median:.1f}", f"{p99:.1f}", against(p99, at_most=50)]


def waiting(names: list[str], threads: int, seconds: float) -> Iterator[list[str]]:
    for name in names:
        with CASES[name](threads) as case:
            yield [name, *_waits(case, seconds)]


def _call_by_call(calls: dict[str, Callable[[], object]]) -> Timings:
    """Single calls in a random order, since the machine's speed drifts by more than 1% within a turn of several."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    orders = random.Random(0)
    for _ in range(_ROUNDS):
        for name in orders.sample(list(calls), len(calls)):
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
    return Timings(times)


def undisturbed(threads: int) -> str:
    """A bare Executable has no scheduler, no turns and no alarm."""
    model, feed = layers(24, 512), {"x": rows(512, 512)}
    with HostManager(["cpu"], threads=threads) as host:
        executable, network = host.devices[0].backend.compile(optimize(load(model))), _add(host, model)
        calls = {"bare": lambda: executable.run(feed, ["y"], RunContext()), "host": lambda: network.run(feed)}
        if len({_sample(call()["y"]) for call in calls.values()}) > 1:
            raise WrongAnswer("the host and the bare Executable differ")
        timings = _call_by_call(calls | {CONTROL: calls["bare"]})
    lost, noise = (100 * (timings.ratio(name, "bare") - 1) for name in ("host", CONTROL))
    return (
        f"A run of {1000 * timings.seconds('bare'):.0f} ms that nobody interrupts takes {lost:.1f}% longer than the "
        f"bare Executable (that against itself: {noise:.1f}%): {against(lost, at_most=1)}"
    )


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(CASES))
@click.option("--threads", "-t", type=click.IntRange(1), default=2)
@click.option("--seconds", type=float, default=1.0, help="For each case, at least.")
def main(cases: list[str], threads: int, seconds: float) -> None:
    headings = ["long run", "alone, s", "small requests", "median, ms", "p99, ms", "target"]
    table = markdown_table(headings, list(waiting(cases or list(CASES), threads, seconds)))
    click.echo(f"{hardware()}; threads {threads}\n\n{table}\n\n{undisturbed(threads)}")


if __name__ == "__main__":
    main()
