"""A decoder's products, norms and activations without its attention, for one row, a few rows and a prompt."""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import runners
from benchmarks.common import CONTROL, hardware, interleave, markdown_table
from benchmarks.models import DECODERS

# Each has its model, the `accuracy_level` of its products, and how far the answers may differ. Without
# attention the network magnifies the rounding to 8 bits, which takes either runner up to a tenth from the float answer.
CASES = {
    "int4": ("smollm2-int4", 4, 0.25),
    "int4-float": ("smollm2-int4", 0, 1e-3),
    "float32": ("smollm2-float32", 0, 1e-3),
}


def without_attention(source: Path, level: int, folder: str) -> Path:
    """Each attention node gives its queries. The weights' file is copied beside the new model."""
    model = onnx.load(source, load_external_data=False)
    graph = model.graph
    width = json.loads(source.with_name("genai_config.json").read_bytes())["model"]["decoder"]["head_size"]
    for node in graph.node:
        attributes = {each.name: each for each in node.attribute}
        if "accuracy_level" in attributes:
            attributes["accuracy_level"].i = level
        if node.op_type == "GroupQueryAttention":
            bounds = {"starts": 0, "ends": attributes["num_heads"].i * width, "axes": 2}
            names = [f"{node.name}/{name}" for name in bounds]
            graph.initializer.extend(map(numpy_helper.from_array, np.array([[*bounds.values()]]).T, names))
            node.CopyFrom(helper.make_node("Slice", [node.input[0], *names], node.output[:1], node.name))
    del graph.input[2:], graph.output[1:]
    shutil.copy(source.with_name("model.onnx.data"), folder)
    onnx.save(model, path := Path(folder, "model.onnx"))
    return path


@click.command(help=__doc__)
@click.option("--case", "-c", "cases", multiple=True, type=click.Choice(CASES), default=list(CASES))
@click.option("--threads", "-t", "thread_counts", multiple=True, type=click.IntRange(1), default=[1, 2])
@click.option("--rows", "-m", "row_counts", multiple=True, type=click.IntRange(1), default=[1, 8, 64])
@click.option("--rounds", "-r", type=click.IntRange(1, 100), default=5)
def main(cases: list[str], thread_counts: list[int], row_counts: list[int], rounds: int) -> None:
    table = []
    for case in cases:
        name, level, tolerance = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            path = without_attention(DECODERS[name].path, level, folder)
            weight_bytes = path.with_name("model.onnx.data").stat().st_size
            for threads in thread_counts:
                ours, peer = runners.foxfire(path, threads), runners.onnxruntime(path, threads)
                for rows in row_counts:
                    feed = {"input_ids": np.arange(100, 100 + rows)[None], "attention_mask": np.ones((1, rows), int)}
                    runners.check_answer(f"Foxfire's {case}", ours(feed), peer(feed), tolerance)
                    runs = {"foxfire": ours, "onnxruntime": peer, CONTROL: peer}
                    timings = interleave({key: partial(run, feed) for key, run in runs.items()}, rounds=rounds)
                    own, peers = timings.seconds("foxfire"), timings.seconds("onnxruntime")
                    ratios = timings.ratio("onnxruntime", "foxfire"), timings.ratio(CONTROL, "onnxruntime")
                    figures = (own * 1e3, peers * 1e3, weight_bytes / own / 1e9, *ratios)
                    table.append([case, threads, rows, *(f"{each:.2f}" for each in figures)])
    headings = ["weights", "threads", "rows", "Foxfire ms", "ONNX Runtime ms", "Foxfire GB/s", "ratio", "control"]
    click.echo(f"{hardware()}\n\n{markdown_table(headings, table)}")


if __name__ == "__main__":
    main()
