"""`benchmarks.speed --fast`: precision=fast at one thread, beside each peer with its own default precision."""

import statistics
from dataclasses import dataclass
from functools import partial
from unittest import mock

import click

from benchmarks import runners
from benchmarks.common import CONTROL, against, interleave, markdown_table
from benchmarks.models import MODELS, Model
from foxfire import Session
from foxfire.backends import cpu
from foxfire.backends.cpu.machine.target import Target, host_target
from foxfire_server.checking.comparison import relative_error

CASES = {"resnet50": "b1", "minilm": "b1s128", "distilbert": "b1s128", "vit": "b1", "dinov2-small": "b1"}
_MOST_ERROR = 2e-3
_WITH_VNNI, _WITH_AVX2, _OVER_OPENVINO = 1.8, 1.4, 1.0
_AVX2_NOTE = "ONNX Runtime cannot be held to AVX2: in the column for AVX2 it still uses all that the processor has."


@dataclass(frozen=True)
class Figures:
    """A ratio is a peer's time over Foxfire's. Those that were not measured are missing."""

    label: str
    ratios: dict[str, float]
    others: list[str]


def _held_to_avx2(model: Model) -> runners.Runner:
    narrow = Target(host_target().triple, "haswell", "+avx,+avx2,+fma,+f16c")
    with mock.patch.object(cpu, "host_target", lambda: narrow):
        return partial(Session(model.path, devices=["cpu:threads=1,precision=fast"]).run, None)


def _measure(model: Model, case: str, openvino: bool, rounds: int | None) -> Figures:
    ours = {"foxfire": runners.foxfire(model.path, 1, precision="fast")}
    if host_target().has("avx2") and host_target().has_vnni:
        ours["avx2"] = _held_to_avx2(model)
    peers = {"onnxruntime": runners.onnxruntime(model.path, 1)}
    if openvino:
        peers["openvino"] = runners.openvino(model.path, 1, in_float32=False)
    feed = model.feed(case)
    expected = peers["onnxruntime"](feed)
    error = max(runners.check_answer(model.name, run(feed), expected, _MOST_ERROR) for run in ours.values())
    peer_error = f"{relative_error(peers['openvino'](feed), expected):.0e}" if openvino else ""
    calls = {name: partial(run, feed) for name, run in (ours | peers).items()}
    timings = interleave(calls, control="onnxruntime", rounds=rounds, seconds=8)
    ratios = {name: timings.ratio(name, "foxfire") for name in peers}
    if "avx2" in ours:
        ratios["avx2"] = timings.ratio("onnxruntime", "avx2")
    milliseconds, control = 1000 * timings.seconds("foxfire"), timings.ratio(CONTROL, "onnxruntime")
    return Figures(
        f"{model.name} {case}", ratios, [f"{milliseconds:.1f}", f"{error:.0e}", peer_error, f"{control:.2f}"]
    )


def fast_report(openvino: bool, rounds: int | None) -> str:
    results = []
    for name, case in CASES.items():
        results.append(_measure(MODELS[name], case, openvino, rounds))
        click.echo(f"{results[-1].label}: {results[-1].ratios['onnxruntime']:.2f}", err=True)
    means = {name: statistics.geometric_mean(each.ratios[name] for each in results) for name in results[0].ratios}
    columns = {
        "onnxruntime": ("ONNX Runtime", _WITH_VNNI if host_target().has_vnni else _WITH_AVX2),
        "avx2": ("the same, Foxfire with AVX2", _WITH_AVX2),
        "openvino": ("OpenVINO", _OVER_OPENVINO),
    }
    columns = {name: column for name, column in columns.items() if name in means}
    rows = []
    for each in (*results, Figures("geometric mean", means, [""] * 4)):
        judged = [(each.ratios[name], target) for name, (_, target) in columns.items()]
        rows.append([each.label, *(f"{ratio:.2f} {against(ratio, at_least=target)}" for ratio, target in judged)])
        rows[-1] += each.others
    headings = ["case", *(heading for heading, _ in columns.values()), "Foxfire ms", "error", "OpenVINO's", "control"]
    return markdown_table(headings, rows) + (f"\n\n{_AVX2_NOTE}" if "avx2" in means else "")
