"""Token-by-token decoding with a key-value cache. The cache only grows, so every timed step has a new shape."""

import click
import numpy as np

from benchmarks import runners
from benchmarks.common import CONTROL, against, hardware, interleave, markdown_table
from benchmarks.models import MODELS
from foxfire.dtypes import Array

_TOKENS_IN_A_TURN = 8


class Decoder:
    """Greedy decoding of a model whose outputs are the logits, and then the cache in the order of its inputs."""

    def __init__(self, run: runners.Runner, prompt: runners.Feed) -> None:
        self._run, self._feed = run, prompt

    def step(self) -> list[Array]:
        logits, *cache = outputs = self._run(self._feed)
        rows, length = self._feed["attention_mask"].shape
        self._feed = {
            "input_ids": logits[:, -1:].argmax(axis=-1),
            "attention_mask": np.ones((rows, length + 1), np.int64),
            "position_ids": np.full((rows, 1), length, np.int64),
        } | dict(zip([name for name in self._feed if name.startswith("past")], cache, strict=True))
        return outputs

    def turn(self) -> None:
        for _ in range(_TOKENS_IN_A_TURN):
            self.step()


@click.command(help=__doc__)
@click.option("--threads", "-t", "thread_counts", multiple=True, type=click.IntRange(1), default=[1, 2])
@click.option("--rounds", "-r", type=click.IntRange(1, 30), default=10)
def main(thread_counts: list[int], rounds: int) -> None:
    model, rows = MODELS["distilgpt2"], []
    for threads in thread_counts:
        peer = runners.onnxruntime(model.path, threads)
        runs = {"foxfire": runners.foxfire(model.path, threads), "onnxruntime": peer, CONTROL: peer}
        decoders = {name: Decoder(run, model.feed("prompt32")) for name, run in runs.items()}
        for step in range(4):
            got, expected, _ = (decoder.step() for decoder in decoders.values())
            runners.check_answer(f"Foxfire's step {step}", got, expected)
        timings = interleave({name: decoder.turn for name, decoder in decoders.items()}, rounds=rounds)
        ratio, control = timings.ratio("onnxruntime", "foxfire"), timings.ratio(CONTROL, "onnxruntime")
        speeds = [f"{_TOKENS_IN_A_TURN / timings.seconds(name):.1f}" for name in ("foxfire", "onnxruntime")]
        rows.append([model.name, threads, *speeds, f"{ratio:.2f}", against(ratio, at_least=0.7), f"{control:.2f}"])
    headings = ["model", "threads", "Foxfire tokens/s", "ONNX Runtime tokens/s", "ratio", "target", "control"]
    click.echo(f"{hardware()}\n\n{markdown_table(headings, rows)}")


if __name__ == "__main__":
    main()
