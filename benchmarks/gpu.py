"""The `cuda` backend beside PyTorch with `torch.compile` and CUDA graphs, from host arrays to host arrays."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.common import Timings, against, markdown_table, time_turn
from benchmarks.runners import check_answer
from foxfire import Session

NETWORKS = ("resnet50", "bert-base")
_TARGETS = {1: 1.0, 32: 0.8}
_TOLERANCES = {"exact": 1e-4, "fast": 1e-2}
_ROUNDS = 15
_WARM_UP_RUNS = 3  # The first times the tiles, and the second makes the graph.

_Ask = Callable[..., Any]


@contextmanager
def _peer(python: str, *settings: object) -> Iterator[_Ask]:
    """Gives a function that calls a method of `gpu_peer.Peer`."""
    command = [python, "-m", "benchmarks.gpu_peer", json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(*request: object) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise click.ClickException("PyTorch's process ended; its error is above")
            return json.loads(answer)

        yield ask


def _time(ours: Callable[[], object], ask: _Ask, rounds: int) -> Timings:
    turns = {"foxfire": partial(time_turn, ours), "pytorch": partial(ask, "turn"), "control": partial(ask, "turn")}
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(_WARM_UP_RUNS):
        ours()
    for _ in range(rounds):
        for name, turn in turns.items():
            times[name].append(turn())
    return Timings(times)


@click.command()
@click.option("--precision", type=click.Choice(list(_TOLERANCES)), default="exact", help="fast lets both use tf32.")
@click.option("--peer-python", default=sys.executable, help="A Python that has PyTorch and transformers.")
@click.option("--rehearse", is_flag=True, help="Go through it without a GPU, on small networks. It gives no times.")
def main(precision: str, peer_python: str, rehearse: bool) -> None:
    """Time ResNet-50 and BERT-base (128 tokens), with seeded weights."""
    device, rows = f"cuda:precision={precision}{',simulate=on' if rehearse else ''}", []
    with tempfile.TemporaryDirectory() as folder, _peer(peer_python, folder, precision, rehearse) as ask:
        for network in NETWORKS:
            ask("load", network)
            with Session(Path(folder, f"{network}.onnx"), devices=[device]) as session:
                for batch, target in {1: 0.0}.items() if rehearse else _TARGETS.items():
                    ask("prepare", batch)
                    case, ours = f"{network} b{batch}", partial(session.run, None, {**np.load(f"{folder}/inputs.npz")})
                    error = check_answer(case, ours(), [np.load(f"{folder}/answer.npy")], _TOLERANCES[precision])
                    timings = _time(ours, ask, 1 if rehearse else _ROUNDS)
                    rows.append([case, f"{error:.0e}", *([""] * 4 if rehearse else _figures(timings, target))])
        click.echo(ask("describe"))
    click.echo(markdown_table(["case", "error", "Foxfire ms", "PyTorch ms", "ratio", "control"], rows))


def _figures(timings: Timings, target: float) -> list[str]:
    ratio, control = timings.ratio("pytorch", "foxfire"), timings.ratio("control", "pytorch")
    milliseconds = [f"{1000 * timings.seconds(name):.2f}" for name in ("foxfire", "pytorch")]
    return [*milliseconds, f"{ratio:.2f} {against(ratio, at_least=target)}", f"{control:.2f}"]


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.gpu")
