"""A server at its default limits under ten times the load that it can serve: its answers, memory and health."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import against, hardware, markdown_table
from tests.serving import flood
from tests.serving.wire import Stub
from tests.support.server import Server

SECONDS = 10
HEALTH_MILLISECONDS = 100


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Server(flood.save_model(Path(folder))) as server:
        with Stub(server.grpc) as stub:
            capacity, idle = flood.capacity(stub), server.usage()
        result = flood.flood(server, 10 * capacity, SECONDS)
    print(f"It serves {capacity:.0f} requests a second, and was sent {result.rate:.0f}: {dict(result.outcomes)}.")
    print(f"Resident memory went from {idle.resident_bytes >> 20} to {result.peak_bytes >> 20} MiB.\n")
    rows = []
    for protocol, times in result.probes.items():
        figures = 1000 * np.percentile(times, [50, 99, 100])
        verdict = against(figures[-1], at_most=HEALTH_MILLISECONDS)
        rows.append([protocol, len(times), *(f"{each:.1f}" for each in figures), verdict])
    print(
        markdown_table(["Health", "Probes", "Median ms", "p99 ms", "Worst ms", "Target"], rows), hardware(), sep="\n\n"
    )


if __name__ == "__main__":
    main()
