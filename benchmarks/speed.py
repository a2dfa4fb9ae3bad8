"""Latency beside ONNX Runtime and, when it is installed, OpenVINO. A ratio is the peer's time over Foxfire's."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks import runners
from benchmarks.chart import speed_chart
from benchmarks.common import CONTROL, against, hardware, interleave, markdown_table
from benchmarks.models import GROUPS, MODELS, Model
from benchmarks.models.exact import exact_answer
from benchmarks.precision import fast_report

_FASTER_PEER_TARGET = 1.1  # For the core group's mean.


@dataclass(frozen=True)
class Result:
    model: str
    case: str
    threads: int
    rounds: int
    error: float
    milliseconds: dict[str, float]
    ratios: dict[str, float]
    control: float

    @property
    def label(self) -> str:
        return f"{self.model} {self.case}"


def measure(
    model: Model, cases: Sequence[str], threads: int, backend: str, openvino: bool, rounds: int | None
) -> Iterator[Result]:
    ours, peer = runners.foxfire(model.path, threads, backend), runners.onnxruntime(model.path, threads)
    other = _load_openvino(model, threads) if openvino else None
    for case in cases:
        feed = model.feed(case)
        expected = peer(feed)
        if model.magnifies_rounding:
            expected = exact_answer(model.path, feed)
        error = runners.check_answer(f"{model.name} {case}: Foxfire", ours(feed), expected, model.tolerance)
        calls = {"foxfire": partial(ours, feed), "onnxruntime": partial(peer, feed)}
        if other:
            try:
                runners.check_answer("OpenVINO", other(feed), expected, model.tolerance)
                calls["openvino"] = partial(other, feed)
            except (runners.WrongAnswer, RuntimeError) as fault:
                _leave_out_openvino(model, fault)
        timings = interleave(calls, control="onnxruntime", rounds=rounds, seconds=1.5)
        yield Result(
            model.name,
            case,
            threads,
            rounds=len(timings.rounds["foxfire"]),
            error=error,
            milliseconds={name: 1000 * timings.seconds(name) for name in calls},
            ratios={name: timings.ratio(name, "foxfire") for name in calls if name != "foxfire"},
            control=timings.ratio(CONTROL, "onnxruntime"),
        )


def _load_openvino(model: Model, threads: int) -> runners.Runner | None:
    try:
        return runners.openvino(model.path, threads)
    except RuntimeError as fault:
        _leave_out_openvino(model, fault)
        return None


def _leave_out_openvino(model: Model, fault: Exception) -> None:
    click.echo(f"{model.name}: OpenVINO is left out: {' '.join(str(fault).split())[:200]}", err=True)


def case_table(results: Sequence[Result], targets: bool) -> str:
    headings = ["case", "threads", "Foxfire ms", "ONNX Runtime ms", "ratio", "target"]
    headings += ["OpenVINO ms", "ratio", "control", "error"]
    rows = []
    for result in results:
        times, ratio = result.milliseconds, result.ratios["onnxruntime"]
        target = against(ratio, at_least=MODELS[result.model].cases.get(result.case) if targets else None)
        row = [result.label, result.threads, f"{times['foxfire']:.3f}", f"{times['onnxruntime']:.3f}"]
        row += [f"{ratio:.2f}", target]
        row += [f"{times['openvino']:.2f}", f"{result.ratios['openvino']:.2f}"] if "openvino" in times else ["", ""]
        rows.append([*row, f"{result.control:.2f}", f"{result.error:.0e}"])
    return markdown_table(headings, rows)


def mean_table(results: Sequence[Result], targets: bool) -> str:
    """Geometric means. A mean is held against its target only when every case of its group was run."""
    rows = []
    for group, threads in dict.fromkeys((MODELS[result.model].group, result.threads) for result in results):
        chosen = [each for each in results if MODELS[each.model].group == group and each.threads == threads]
        cases = {(model.name, case) for model in MODELS.values() if model.group == group for case in model.cases}
        judged = targets and cases == {(each.model, each.case) for each in chosen}
        mean = statistics.geometric_mean(each.ratios["onnxruntime"] for each in chosen)
        row = [f"{group}, {len(chosen)} of {len(cases)} cases", threads, f"{mean:.2f}"]
        row += [against(mean, at_least=GROUPS[group] if judged else None), "", ""]
        if any("openvino" in each.ratios for each in chosen):
            mean = statistics.geometric_mean(min(each.ratios.values()) for each in chosen)
            target = _FASTER_PEER_TARGET if judged and group == "core" else None
            row[-2:] = [f"{mean:.2f}", against(mean, at_least=target)]
        rows.append(row)
    return markdown_table(["geometric mean", "threads", "ONNX Runtime", "target", "faster peer", "target"], rows)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--group", "-g", "groups", multiple=True, type=click.Choice(GROUPS), default=["core"])
@click.option("--model", "-m", "names", multiple=True, type=click.Choice(MODELS), help="Instead of a group.")
@click.option("--case", "-c", "cases", multiple=True, help="Only these cases, such as b1s128.")
@click.option("--threads", "-t", "thread_counts", multiple=True, type=click.IntRange(1), default=[1, 2])
@click.option("--rounds", "-r", type=click.IntRange(1), help="By default 7, and more for quick cases.")
@click.option("--backend", default="cpu")
@click.option("--fast", is_flag=True, help="Measure precision=fast instead, on its own five cases at one thread.")
@click.option("--openvino/--no-openvino", default=runners.has_openvino)
@click.option("--output", type=Path, default="build/benchmarks/speed", help="Writes this .json, .md and .svg.")
def main(
    groups: Sequence[str],
    names: Sequence[str],
    cases: Sequence[str],
    thread_counts: Sequence[int],
    rounds: int | None,
    backend: str,
    fast: bool,
    openvino: bool,
    output: Path,
) -> None:
    if openvino and not runners.has_openvino():
        raise click.UsageError("install OpenVINO without its telemetry package: pip install --no-deps openvino")
    versions = [f"{name} {version(name)}" for name in ["foxfire", "onnxruntime", *["openvino"] * openvino]]
    setting = f"{hardware()}; {', '.join(versions)}; backend {backend}"
    if fast:
        try:
            return click.echo(f"{setting}\n\n{fast_report(openvino, rounds)}")
        except (runners.WrongAnswer, FileNotFoundError) as fault:
            raise click.ClickException(str(fault)) from None
    models = [MODELS[name] for name in names] or [model for model in MODELS.values() if model.group in groups]
    work = [(model, [case for case in model.cases if not cases or case in cases]) for model in models]
    work = [(model, chosen) for model, chosen in work if chosen]
    if not work:
        raise click.UsageError(f"none of these models has a case {' or '.join(cases)}")
    results = []
    try:
        for threads in dict.fromkeys(thread_counts):
            for model, chosen in work:
                for result in measure(model, chosen, threads, backend, openvino, rounds):
                    click.echo(f"{result.label}, threads {threads}: {result.ratios['onnxruntime']:.2f}", err=True)
                    results.append(result)
    except (runners.WrongAnswer, FileNotFoundError) as fault:
        raise click.ClickException(str(fault)) from None

    targets = backend == "cpu"
    report = f"{setting}\n\n{case_table(results, targets)}\n\n{mean_table(results, targets)}"
    click.echo(report)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.with_suffix(".md").write_text(report + "\n")
    saved = [*map(asdict, results)]
    output.with_suffix(".svg").write_text(speed_chart(saved))
    output.with_suffix(".json").write_text(json.dumps({"setting": setting, "results": saved}))


if __name__ == "__main__":
    main()
