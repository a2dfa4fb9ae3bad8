"""Requests per second, requests per second of CPU, and p99 latency beside Triton, with perf_analyzer over gRPC."""

import argparse
import csv
import itertools
import os
import shutil
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import onnx.parser
import psutil

from benchmarks.common import against, hardware, markdown_table
from benchmarks.models import MODELS
from foxfire.dtypes import Array
from foxfire_proto.open_inference import messages
from foxfire_server.checking.comparison import TOLERANCE, relative_error
from tests.serving.wire import Stub
from tests.support.server import Server, wait_until

TRITON_ENVIRONMENT = Path(__file__).resolve().parents[1] / ".venv-triton"
TRITON, ONE_PROCESS, BASELINE = "Triton", "Foxfire", "Baseline"
# Each of perf_analyzer's threads has a client, and by default six clients share a connection.
_A_CONNECTION_EACH = {"TRITON_CLIENT_GRPC_CHANNEL_MAX_SHARE_COUNT": "1"}


@dataclass(frozen=True)
class Case:
    """The targets are Foxfire's requests per second over Triton's, in one process and with workers."""

    model: str
    target: float
    inputs: str = ""
    streaming: bool = False
    workers_target: float | None = None

    def feed(self) -> dict[str, Array]:
        return MODELS[self.model].feed(self.inputs) if self.inputs else {"x": np.ones((1, 16), np.float32)}


CASES = {
    "identity": Case("identity", 0.6, workers_target=0.7),
    "identity-streamed": Case("identity", 1.0, streaming=True, workers_target=1.0),
    "minilm-b1s16": Case("minilm", 1.0, "b1s16"),
    "resnet18-b1": Case("resnet18", 1.2, "b1"),
}


class Contender(NamedTuple):
    address: str
    pid: int

    def cpu_seconds(self) -> float:
        """Of all its processes: workers, and the one in which Triton runs a Python model."""
        parent = psutil.Process(self.pid)
        times = [each.cpu_times() for each in (parent, *parent.children(recursive=True))]
        return sum(each.user + each.system for each in times)

    def answered(self, model: str) -> int:
        with Stub(self.address) as stub:
            return int(stub.statistics(model).inference_stats.success.count)


class Turn(NamedTuple):
    per_second: float
    per_cpu_second: float
    p99_ms: float


def model_file(case: Case, folder: Path) -> Path:
    path = folder / f"{case.model}.onnx"
    if case.inputs:
        path.symlink_to(MODELS[case.model].path)
    else:
        graph = "identity (float[N,16] x) => (float[N,16] y) { y = Identity(x) }"
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}'), path)
    return path


def describe_to_triton(path: Path, foxfire: Stub, repository: Path, spin: bool) -> None:
    """The same tensors as Foxfire reports, for the Python backend."""
    version = repository / path.stem / "1"
    version.mkdir(parents=True)
    (version / "model.onnx").symlink_to(path.resolve())
    shutil.copy(Path(__file__).with_name("triton_model.py"), version / "model.py")
    ours = foxfire.call("ModelConfig", name=path.stem).config
    config = messages.ModelConfig(
        backend="python",
        max_batch_size=ours.max_batch_size,
        input=ours.input,
        output=ours.output,
        parameters={"spin": {"string_value": str(int(spin))}},
    )
    (version.parent / "config.pbtxt").write_text(str(config))


@contextmanager
def triton(repository: Path) -> Iterator[Contender]:
    """The server in NVIDIA's nvidia-pytriton wheel, on a free loopback port."""
    home = next(TRITON_ENVIRONMENT.glob("lib/*/site-packages/pytriton/tritonserver"), None)
    if home is None:
        sys.exit("Triton is missing; run this with: make bench-serving")
    stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    for program in (home / "bin" / "tritonserver", Path(shutil.copy(stub, home / "backends" / "python"))):
        program.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        home / "bin" / "tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={home}/backends",
    ]
    command += ["--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1", f"--grpc-port={port}"]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    environment["PATH"] = f"{TRITON_ENVIRONMENT}/bin:{os.environ['PATH']}"  # Its Python takes its packages from there.
    log = repository.with_suffix(".log")
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:

        def is_ready() -> bool:
            assert process.poll() is None, log.read_text()
            with suppress(grpc.RpcError), Stub(f"127.0.0.1:{port}") as probe:
                return bool(probe.call("ServerReady").ready)
            return False

        try:
            wait_until(is_ready, "Triton")
            yield Contender(f"127.0.0.1:{port}", process.pid)
        finally:
            process.terminate()


@contextmanager
def contenders(path: Path, options: argparse.Namespace, folder: Path) -> Iterator[dict[str, Contender]]:
    with ExitStack() as stack:
        servers = {ONE_PROCESS: stack.enter_context(Server(path))}
        if options.workers > 1:
            servers[f"{options.workers} workers"] = stack.enter_context(Server(path, "--workers", options.workers))
        if (checkout := options.baseline) is not None:
            packages = [checkout.resolve(strict=True) / each for each in ("runtime", "server", "proto")]
            environment = {"PYTHONPATH": os.pathsep.join(map(str, packages))}
            servers[BASELINE] = stack.enter_context(Server(path, env=environment))
        with Stub(servers[ONE_PROCESS].grpc) as stub:
            describe_to_triton(path, stub, folder / "triton", not options.no_spin)
        peer = stack.enter_context(triton(folder / "triton"))
        yield {TRITON: peer} | {name: Contender(each.grpc, each.pid) for name, each in servers.items()}


def measure(case: Case, server: Contender, concurrency: int, seconds: float, folder: Path) -> Turn:
    """perf_analyzer averages three windows. The CPU time and the count that it is divided by span the whole turn."""
    command = [Path(sys.executable).with_name("perf_analyzer"), "-m", case.model, "-i", "grpc", "-u", server.address]
    command += ["--concurrency-range", str(concurrency), "-p", str(round(seconds * 1000 / 3.6)), "-s", "999"]
    command += ["--input-data", folder / "inputs", "-f", folder / "report.csv", *["--streaming"] * case.streaming]
    for name, array in case.feed().items():
        (folder / "inputs" / name).write_bytes(array.tobytes())
        command += ["--shape", f"{name}:{','.join(map(str, array.shape[1:]))}"]
    answered_before, cpu_before = server.answered(case.model), server.cpu_seconds()
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | _A_CONNECTION_EACH)
    cpu_seconds, answered = server.cpu_seconds() - cpu_before, server.answered(case.model) - answered_before
    assert result.returncode == 0, result.stdout + result.stderr
    (row,) = csv.DictReader((folder / "report.csv").read_text().splitlines())
    return Turn(float(row["Inferences/Second"]), answered / cpu_seconds, float(row["p99 latency"]) / 1000)


def check_answers(case: Case, servers: Iterable[Contender]) -> None:
    answers = []
    for server in servers:
        for _ in range(10):  # To warm it up, and on new connections so as to reach each worker.
            with Stub(server.address) as stub:
                answers.append(stub.infer(case.model, case.feed()))
    assert all(relative_error(each, answers[0]) <= TOLERANCE for each in answers), f"servers disagree on {case.model}"


def ratio_cells(ratios: Sequence[float], target: float | None) -> list[str]:
    ratio = statistics.median(ratios)
    verdict = "" if target is None else against(ratio, at_least=target)
    return [f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})", verdict]


def describe(case: Case, turns: Mapping[str, Sequence[Turn]]) -> Iterator[list[str]]:
    """A row for each server. A ratio is between turns of one round."""
    targets = {TRITON: None, BASELINE: None, ONE_PROCESS: case.target}
    for name, own in turns.items():
        median = Turn(*np.median(own, axis=0))
        ratios = [ours.per_second / theirs.per_second for ours, theirs in zip(own, turns[TRITON], strict=True)]
        row = [name, f"{median.per_second:.0f}", *ratio_cells(ratios, targets.get(name, case.workers_target))]
        row += [f"{median.p99_ms:.1f}", f"{median.per_cpu_second:.0f}"]
        if BASELINE in turns:
            pairs = zip(own, turns[BASELINE], strict=True)
            row += ratio_cells([ours.per_cpu_second / theirs.per_cpu_second for ours, theirs in pairs], None)[:1]
        yield row


def compare(names: Sequence[str], options: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    """The cases are of one model."""
    (folder / "inputs").mkdir()
    with contenders(model_file(CASES[names[0]], folder), options, folder) as servers:
        check_answers(CASES[names[0]], servers.values())
        for name, concurrency in itertools.product(names, options.concurrency):
            turns = {each: list[Turn]() for each in servers}
            for number in range(options.rounds):
                for each in sorted(servers, reverse=number % 2 == 1):
                    turns[each].append(measure(CASES[name], servers[each], concurrency, options.seconds, folder))
            yield from ([name, str(concurrency), *row] for row in describe(CASES[name], turns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3, help="turns of each server")
    parser.add_argument("--seconds", type=float, default=2.5, help="the length of a turn")
    parser.add_argument("--workers", type=int, default=2, help="also serve with so many workers, if more than 1")
    parser.add_argument("--baseline", type=Path, help="another checkout of Foxfire, to serve from as well")
    parser.add_argument("--path", action="store_true", help="only the identity at concurrency 8, in shorter turns")
    parser.add_argument("--no-spin", action="store_true", help="stop ONNX Runtime's idle threads from spinning")
    if parser.parse_args().path:
        parser.set_defaults(cases=["identity", "identity-streamed"], concurrency=[8], seconds=1.8)
    options, rows = parser.parse_args(), []
    for _, names in itertools.groupby(options.cases, lambda name: CASES[name].model):
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(list(names), options, Path(folder))
    headings = ["Case", "Concurrency", "Server", "Req/s", "Over Triton's", "Target", "p99 ms", "Req/s of CPU"]
    headings += ["Over the baseline's"] if options.baseline else []
    print(markdown_table(headings, rows), hardware(), sep="\n\n")


if __name__ == "__main__":
    main()
