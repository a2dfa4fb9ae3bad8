"""`foxfire demo`: the whole way from a model file to an answer over gRPC."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from foxfire.errors import FoxfireError, Status
from foxfire_server.cli.check import show_report
from foxfire_server.cli.common import json_option, print_json

_SHADES = " .:*#"
_DRAWN = 4


@click.command("demo")
@click.option("--trace", "trace_file", type=Path, default="foxfire-trace.json", help="Where to write the trace.")
@json_option
def command(trace_file: Path, as_json: bool) -> None:
    """Start a server and classify handwritten digits through it. Needs no network."""
    from foxfire_client import Client
    from foxfire_server.cli.targets import check_targets
    from foxfire_server.demo import MODEL, load_digits

    def say(text: str) -> None:
        if not as_json:
            click.echo(text)

    check_targets([trace_file], others=MODEL.parent.iterdir())
    images, labels = load_digits("held_out")
    with _server() as address, Client(address) as client:
        say(f"Started a server on {address}, and asked it to check a small convolutional classifier.\n")
        report = client.check(MODEL)
        if not as_json:
            show_report(report, summary=False)
        with client.init_graph(MODEL) as graph:
            answers = graph.run({"image": images}, timeout=60)["logits"].argmax(axis=1)
            trace = graph.set_io_and_run({"image": images[:1]}, trace=True).wait(timeout=60).trace
    correct = int((answers == labels).sum())
    say(f"\nThe server compiled it, and read {len(labels)} digits that it was not trained on. The first few:\n")
    for row in range(images.shape[2]):
        say("   ".join("".join(2 * _SHADES[round(4 * ink)] for ink in image[0, row]) for image in images[:_DRAWN]))
    say("   ".join(f"reads {answer}".center(16) for answer in answers[:_DRAWN]))
    say(f"\nAccuracy: {correct / len(labels):.1%} ({correct} of {len(labels)}).")
    assert trace is not None
    trace.save(trace_file)
    say(f"Wrote the trace of one request to {click.format_filename(trace_file)}; open it at https://ui.perfetto.dev.")
    if as_json:
        print_json({"accuracy": correct / len(labels), "samples": len(labels), "trace": str(trace_file)})


@contextmanager
def _server() -> Iterator[str]:
    """A server process on free loopback ports, untouched by the settings of any real one."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FOXFIRE_") or k == "FOXFIRE_CACHE_DIR"}
    serve = [sys.executable, "-P", "-m", "foxfire_server.cli", "serve", "--grpc-port=0", "--http-port=0", "--json"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=log, env=environment) as process,
    ):
        try:
            ready = process.stdout and process.stdout.readline()
            addresses = json.loads(ready or "{}")
            if "grpc" not in addresses:
                process.wait()
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"the demo's server did not start: {cause}")
            yield addresses["grpc"]
        finally:
            process.terminate()
