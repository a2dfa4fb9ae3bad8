"""What the host manager costs and gains: a check, a run, tracing and batching, each beside its absence."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper

import foxfire
from benchmarks import runners
from benchmarks.common import CONTROL, Timings, against, hardware, interleave, markdown_table
from benchmarks.models import MODELS
from foxfire.context import RunContext
from foxfire.graph.loader import load
from foxfire.host.manager import HostManager
from foxfire.passes import optimize

Row = tuple[str, str, str]
_CONCURRENCY = 32
_WIDTHS = (784, 512, 512, 10)


def _model(nodes: list[onnx.NodeProto], shapes: dict[str, list[int | str]], weights: list[onnx.TensorProto]) -> bytes:
    """Its inputs are those of `shapes`, and its output is y."""
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "overhead", inputs, [output], weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def _one_node(op_type: str, **shapes: list[int | str]) -> bytes:
    return _model([helper.make_node(op_type, list(shapes), ["y"])], shapes, [])


def _perceptron() -> bytes:
    random, nodes, weights, source = np.random.default_rng(0), [], [], "x"
    for index, shape in enumerate(itertools.pairwise(_WIDTHS)):
        weight = random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        weights.append(numpy_helper.from_array(weight, f"w{index}"))
        nodes.append(helper.make_node("MatMul", [source, f"w{index}"], [f"p{index}"]))
        source = "y" if index == len(_WIDTHS) - 2 else f"h{index}"
        nodes.append(helper.make_node("Relu", [f"p{index}"], [source]))
    return _model(nodes, {"x": ["N", _WIDTHS[0]]}, weights)


def checking(backend: str, threads: int) -> Iterator[Row]:
    models = {
        "Relu": _one_node("Relu", x=["N", 64]),
        "MatMul": _one_node("MatMul", x=["N", 768], w=[768, 768]),
        "Conv": _one_node("Conv", x=["N", 64, 56, 56], w=[64, 64, 3, 3]),
    }
    checks = {name: partial(foxfire.check, model, backend, threads) for name, model in models.items()}
    for name, check in checks.items():
        if not (report := check()).ok:
            raise click.ClickException(f"{name}: {report.message}")
    timings = interleave(checks)
    for name in checks:
        milliseconds = 1000 * timings.seconds(name)
        yield f"a check of one {name}, from bytes", f"{milliseconds:.2f} ms", against(milliseconds, at_most=2)


def running(backend: str, threads: int) -> Iterator[Row]:
    model, feed = _one_node("Relu", x=["N", 64]), {"x": np.linspace(-1, 1, 64, dtype=np.float32)[None]}
    with HostManager([backend], threads=threads) as host, foxfire.Session(model, backend, threads) as session:
        executable = host.devices[0].backend.compile(optimize(load(model)))
        network = host.add(load(model), name="relu")
        calls: dict[str, Callable[[], object]] = {
            "bare": lambda: executable.run(feed, ["y"], RunContext())["y"],
            "Session.run": lambda: session.run(None, feed)[0],
            "a run handed to another thread": lambda: network.submit(feed).result()["y"],
        }
        peer = runners.onnxruntime(model, threads)
        calls["onnxruntime"] = lambda: peer(feed)[0]
        for call in calls.values():
            np.testing.assert_array_equal(call(), np.maximum(feed["x"], 0))
        timings = interleave(calls)
    bare = 1e6 * timings.seconds("bare")
    times = 1 / timings.ratio("onnxruntime", "Session.run")
    figure = f"{1e6 * timings.seconds('Session.run'):.0f} us, {times:.1f} times ONNX Runtime's"
    yield "Session.run of one Relu takes", figure, against(times, at_most=2.5)
    for name in list(calls)[1:-1]:
        added = 1e6 * timings.seconds(name) - bare
        yield f"{name} adds", f"{added:.0f} us to the Executable's {bare:.0f}", against(added, at_most=100)


def tracing(backend: str, threads: int) -> Iterator[Row]:
    model = MODELS["minilm"]
    session, feed, trace = foxfire.Session(model.path, backend, threads), model.feed("b1s128"), foxfire.Trace()
    runners.check_answer("Foxfire", session.run(None, feed, trace=trace), runners.onnxruntime(model.path, 1)(feed))
    calls = {"plain": lambda: session.run(None, feed), "traced": lambda: session.run(None, feed, trace=foxfire.Trace())}
    timings = interleave(calls, control="plain", rounds=60)
    added, noise = (100 * (timings.ratio(name, "plain") - 1) for name in ("traced", CONTROL))
    figure = f"{added:.1f}% for {len(trace.spans)} spans (untraced against itself: {noise:.1f}%)"
    yield "tracing minilm b1s128 adds", figure, against(added, at_most=3)


def _seconds_per_request(session: foxfire.Session, requests: list[runners.Feed], expected: np.ndarray) -> float:
    """Each of `requests` is sent again and again by a thread of its own."""
    counts, answers = [0] * len(requests), np.zeros_like(expected)
    start, stop = threading.Barrier(len(requests) + 1), threading.Event()

    def call(index: int) -> None:
        start.wait()
        while not stop.is_set():
            (answer,) = session.run(None, requests[index])
            counts[index] += 1
        answers[index] = answer[0]

    threads = [threading.Thread(target=call, args=[index]) for index in range(len(requests))]
    for thread in threads:
        thread.start()
    start.wait()
    began = time.perf_counter()
    time.sleep(0.4)
    stop.set()
    for thread in threads:
        thread.join()
    seconds = time.perf_counter() - began
    runners.check_answer("Foxfire", [answers], [expected])
    return seconds / sum(counts)


def batching(backend: str, threads: int) -> Iterator[Row]:
    model, x = _perceptron(), np.random.default_rng(1).standard_normal((_CONCURRENCY, _WIDTHS[0]), np.float32)
    (expected,) = foxfire.Session(model, "interpreter").run(None, {"x": x})
    requests = [{"x": row[None]} for row in x]
    sessions = {name: foxfire.Session(model, backend, threads, batching=name == "on") for name in ("off", "on")}
    rounds = [[_seconds_per_request(each, requests, expected) for each in sessions.values()] for _ in range(7)]
    timings = Timings(dict(zip(sessions, map(list, zip(*rounds, strict=True)), strict=True)))
    gain = timings.ratio("off", "on")
    figure = f"{gain:.1f} times: {1 / timings.seconds('off'):.0f} to {1 / timings.seconds('on'):.0f} requests/s"
    what = f"batching a {'-'.join(map(str, _WIDTHS))} perceptron, {_CONCURRENCY} callers"
    yield what, figure, against(gain, at_least=2)


PARTS = {"check": checking, "run": running, "tracing": tracing, "batching": batching}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--backend", default="cpu")
@click.option("--threads", "-t", type=click.IntRange(1), default=2)
def main(parts: list[str], backend: str, threads: int) -> None:
    rows = [row for part in parts or PARTS for row in PARTS[part](backend, threads)]
    table = markdown_table(["cost", "measured", "target"], rows)
    click.echo(f"{hardware()}; {backend}, threads {threads}\n\n{table}")


if __name__ == "__main__":
    main()
