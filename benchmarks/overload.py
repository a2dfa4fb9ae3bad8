"""A server at its default limits under ten times the long runs that it can serve: its answers, memory and health.

Short runs of another model go on beside them. It is measured as one process, and then with workers.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import against, hardware, markdown_table
from tests.serving import flood, models
from tests.serving.wire import Stub
from tests.support.server import Server

SECONDS = 10
CONNECTIONS = 16
HEALTH_MILLISECONDS = 100
SHORT_RUN_MILLISECONDS = 50  # At the 99th percentile.


def measure(folder: Path, workers: int) -> list[list[object]]:
    with Server(folder, "--workers", workers) as server:
        with Stub(server.grpc) as stub:  # One connection reaches one worker.
            capacity, idle = workers * flood.capacity(stub), server.usage()
        before = server.metric("nv_inference_request_success", model="heavy")
        result = flood.flood(server, 10 * capacity, SECONDS, CONNECTIONS, beside="affine")
        counted = server.metric("nv_inference_request_success", model="heavy") - before
    print(
        f"--workers {workers} serves {capacity:.0f} a second, and was sent {result.rate:.0f}: {dict(result.outcomes)}."
    )
    print(f"Resident memory went from {idle.resident_bytes >> 20} to {result.peak_bytes >> 20} MiB.\n")
    if not result.outcomes.keys() <= {"right", "UNAVAILABLE"} or counted != result.outcomes["right"]:
        raise SystemExit(
            "a request had a wrong answer, an error other than UNAVAILABLE, or was counted as answered and lost"
        )
    rows: list[list[object]] = []
    for probe, times in result.probes.items():
        _, p99, worst = figures = 1000 * np.percentile(times, [50, 99, 100])
        is_run = probe == "short run"
        verdict = (
            against(p99, at_most=SHORT_RUN_MILLISECONDS) if is_run else against(worst, at_most=HEALTH_MILLISECONDS)
        )
        rows.append([workers, probe, len(times), *(f"{each:.1f}" for each in figures), verdict])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    counts = parser.parse_args().workers
    with tempfile.TemporaryDirectory() as name:
        flood.save_model(folder := Path(name))
        models.save(models.affine(), folder / "affine.onnx")
        rows = [row for workers in counts for row in measure(folder, workers)]
    headings = ["Workers", "Probe", "Probes", "Median ms", "p99 ms", "Worst ms", "Target"]
    print(markdown_table(headings, rows), hardware(), sep="\n\n")


if __name__ == "__main__":
    main()
