"""Requests per second and p99 latency beside Triton, as perf_analyzer measures them over gRPC."""

import argparse
import csv
import os
import shutil
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import onnx.parser

from benchmarks.common import against, hardware, markdown_table
from benchmarks.models import MODELS
from foxfire.dtypes import Array
from foxfire_proto.open_inference import messages
from foxfire_server.checking.comparison import TOLERANCE, relative_error
from tests.serving.wire import Stub, request
from tests.support.server import Server, wait_until

TRITON_ENVIRONMENT = Path(__file__).resolve().parents[1] / ".venv-triton"


@dataclass(frozen=True)
class Case:
    """`target` is Foxfire's requests per second over Triton's."""

    model: str
    target: float
    inputs: str = ""
    streaming: bool = False

    def feed(self) -> dict[str, Array]:
        return MODELS[self.model].feed(self.inputs) if self.inputs else {"x": np.ones((1, 16), np.float32)}


CASES = {
    "identity": Case("identity", 0.6),
    "identity-streamed": Case("identity", 1.0, streaming=True),
    "minilm-b1s16": Case("minilm", 1.0, "b1s16"),
    "resnet18-b1": Case("resnet18", 1.2, "b1"),
}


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
def triton(repository: Path) -> Iterator[str]:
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
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def measure(case: Case, address: str, concurrency: int, seconds: float, folder: Path) -> tuple[float, float]:
    """Requests per second, and p99 in milliseconds. perf_analyzer averages three windows."""
    command = [Path(sys.executable).with_name("perf_analyzer"), "-m", case.model, "-i", "grpc", "-u", address]
    command += ["--concurrency-range", str(concurrency), "-p", str(round(seconds * 1000 / 3.6)), "-s", "999"]
    command += ["--input-data", folder / "inputs", "-f", folder / "report.csv", *["--streaming"] * case.streaming]
    for name, array in case.feed().items():
        (folder / "inputs" / name).write_bytes(array.tobytes())
        command += ["--shape", f"{name}:{','.join(map(str, array.shape[1:]))}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    (row,) = csv.DictReader((folder / "report.csv").read_text().splitlines())
    return float(row["Inferences/Second"]), float(row["p99 latency"]) / 1000


def check_answers(case: Case, addresses: Mapping[str, str]) -> None:
    answers = []
    for address in addresses.values():
        with Stub(address) as stub:
            answers.append(stub.infer(case.model, case.feed()))
            for _ in range(10):  # To warm both up.
                stub.send(request(case.model, case.feed()))
    assert relative_error(*answers) <= TOLERANCE, f"the servers disagree on {case.model}"


def compare(name: str, options: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    case, path = CASES[name], model_file(CASES[name], folder)
    (folder / "inputs").mkdir()
    with Server(path) as server, Stub(server.grpc) as stub:
        describe_to_triton(path, stub, folder / "triton", not options.no_spin)
        with triton(folder / "triton") as peer:
            addresses = {"foxfire": server.grpc, "triton": peer}
            check_answers(case, addresses)
            for concurrency in options.concurrency:
                turns = {each: list[tuple[float, float]]() for each in addresses}
                for number in range(options.rounds):
                    for each in sorted(addresses, reverse=number % 2 == 1):
                        turns[each].append(measure(case, addresses[each], concurrency, options.seconds, folder))
                ratios = [ours[0] / theirs[0] for ours, theirs in zip(*turns.values(), strict=True)]
                (ours, our_p99), (theirs, their_p99) = (np.median(each, axis=0) for each in turns.values())
                ratio = statistics.median(ratios)
                figures = [f"{ours:.0f}", f"{theirs:.0f}", f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]
                verdict = against(ratio, at_least=case.target)
                yield [name, str(concurrency), *figures, verdict, f"{our_p99:.1f}", f"{their_p99:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3, help="turns of each server")
    parser.add_argument("--seconds", type=float, default=2.5, help="the length of a turn")
    parser.add_argument("--no-spin", action="store_true", help="stop ONNX Runtime's idle threads from spinning")
    options, rows = parser.parse_args(), []
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(name, options, Path(folder))
    headings = ["Case", "Concurrency", "Foxfire req/s", "Triton req/s", "Ratio", "Target", "p99 ms", "Triton's p99"]
    print(markdown_table(headings, rows), hardware(), sep="\n\n")


if __name__ == "__main__":
    main()
