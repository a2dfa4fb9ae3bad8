"""`foxfire bench`: latency, and where it goes."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from foxfire.tracing import Trace, TraceLevel
from foxfire_server.cli import options
from foxfire_server.cli.common import json_option, print_json, print_table

_MIN_RUNS, _PROFILED_RUNS, _STEPS_SHOWN = 3, 10, 15


@click.command("bench")
@options.model_argument
@options.input_options
@click.option("--seconds", type=click.FloatRange(0, 86_400), default=2.0, help="Keep running for this long.")
@click.option("--runs", type=click.IntRange(1), help="Run this many times instead.")
@click.option("--profile", is_flag=True, help="Also show the time of each operator, from separate traced runs.")
@options.device_options
@options.threads_option
@options.plan_option
@json_option
def command(
    model: Path,
    inputs: Sequence[str],
    shapes: options.Shapes,
    seconds: float,
    runs: int | None,
    profile: bool,
    devices: Sequence[str],
    threads: int | None,
    plan: str | None,
    as_json: bool,
) -> None:
    """Time a model, one request after another. INPUT is as in run."""
    from foxfire.graph.loader import load
    from foxfire.host.manager import HostManager
    from foxfire.host.placing.plan import read_plan

    with HostManager(devices, threads=threads) as host:
        start = time.perf_counter()
        function = load(model)
        network = host.add(function, name=model.stem, plan=read_plan(plan))
        load_seconds = time.perf_counter() - start
        feed = options.gather_inputs(function, inputs, shapes)
        feed = network.binder.bind_inputs(feed)  # Lists from JSON become arrays once, outside the timing.
        (first,) = _time(lambda: network.run(feed), 1, 0)
        times = sorted(_time(lambda: network.run(feed), runs or _MIN_RUNS, 0 if runs else seconds))
        result: dict[str, Any] = {
            "threads": {device.name: device.spec.threads for device in host.devices},
            "load_ms": 1000 * load_seconds,
            "first_run_ms": first,
            "runs": len(times),
            "min_ms": times[0],
            "median_ms": statistics.median(times),
            "p99_ms": times[len(times) * 99 // 100],
            "runs_per_second": 1000 * len(times) / sum(times),
        }
        if profile:
            trace, traced = Trace(TraceLevel.OPERATOR), min(len(times), _PROFILED_RUNS)
            for _ in range(traced):
                network.run(feed, trace=trace)
            result |= _profile(trace, traced)
    if as_json:
        print_json(result)
    else:
        _show(result)


def _time(run: Callable[[], object], at_least: int, seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < at_least:
        run()
        times.append(1000 * (time.perf_counter() - start))
    return times


def _profile(trace: Trace, runs: int) -> dict[str, Any]:
    """Mean milliseconds in a run, by operator and by step. A step may cover several fused nodes."""
    steps: Counter[tuple[str, str]] = Counter()
    operators: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for span in trace.spans:
        op_type = span.args.get("op_type", span.name)
        steps[op_type, span.args.get("nodes") or span.name] += span.duration_ns
        operators[op_type] += span.duration_ns
        counts[op_type] += 1
    scale = 1e6 * runs
    return {
        "operators": [
            {"op_type": op_type, "steps": counts[op_type] // runs, "ms": total / scale}
            for op_type, total in operators.most_common()
        ],
        "steps": [
            {"op_type": op_type, "nodes": nodes, "ms": total / scale} for (op_type, nodes), total in steps.most_common()
        ],
    }


def _show(result: dict[str, Any]) -> None:
    if "operators" in result:
        total = sum(each["ms"] for each in result["operators"]) or 1

        def cost(each: dict[str, Any]) -> list[str]:
            return [f"{each['ms']:9.3f}", f"{each['ms'] / total:6.1%}", each["op_type"]]

        slowest = result["steps"][:_STEPS_SHOWN]
        headings = [f"{'ms':>9}", " share", "operator"]
        print_table([*headings, "slowest steps"], [[*cost(each), each["nodes"]] for each in slowest])
        click.echo()
        print_table([*headings, "steps"], [[*cost(each), each["steps"]] for each in result["operators"]])
        click.echo()
    threads = ", ".join(f"{count} on {name}" for name, count in result["threads"].items())
    click.echo("Loaded in {load_ms:.0f} ms; the first run took {first_run_ms:.3f} ms.".format_map(result))
    click.echo("Median {median_ms:.3f} ms, fastest {min_ms:.3f} ms, p99 {p99_ms:.3f} ms.".format_map(result))
    click.echo(f"{result['runs']} runs, {result['runs_per_second']:.1f} a second; threads: {threads}.")
