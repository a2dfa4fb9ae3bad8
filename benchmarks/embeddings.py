"""Table lookups beside torch.nn.EmbeddingBag and ONNX Runtime's Gather and ReduceSum.

Each call takes the next of many batches of uniformly random indices, so rows come from memory and not from a cache.
"""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from benchmarks import runners
from benchmarks.common import CONTROL, against, hardware, interleave, markdown_table
from foxfire.dtypes import Array
from foxfire.operators.glow.tables import fuse_table, unfuse_table

# Rows, columns, bags, and indices in a bag.
CASES = [(1_000_000, 64, 2048, 40), (1_000_000, 32, 256, 80), (500_000, 128, 512, 20), (10_000, 64, 1024, 30)]
_BATCHES = 16
_FOXFIRE = "ai.foxfire"


def _save(path: Path, nodes: list[onnx.NodeProto], feed: runners.Feed, **weights: Array) -> Path:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), [None] * each.ndim)
        for name, each in feed.items()
    ]
    constants = [numpy_helper.from_array(each, name) for name, each in weights.items()]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "lookup", inputs, [output], constants)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(_FOXFIRE, 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
    return path


def _cycling(run: Callable[[Any], Any], batches: Sequence[Any]) -> Callable[[], Any]:
    upcoming = itertools.cycle(batches)
    return lambda: run(next(upcoming))


def measure(
    folder: Path, threads: int, seconds: float, rows: int, columns: int, bags: int, length: int
) -> list[list[Any]]:
    random = np.random.default_rng(0)
    table, batches = (
        random.standard_normal((rows, columns), np.float32),
        random.integers(0, rows, (_BATCHES, bags, length)),
    )
    square = [{"ids": each} for each in batches]
    flat = [{"ids": each.ravel(), "lengths": np.full(bags, length, np.int32)} for each in batches]
    gather = [
        helper.make_node("Gather", ["t", "ids"], ["r"]),
        helper.make_node("ReduceSum", ["r", "a"], ["y"], keepdims=0),
    ]
    standard = _save(folder / "standard.onnx", gather, square[0], t=table, a=np.array([1]))
    torch.set_num_threads(threads)
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.from_numpy(table), mode="sum")
    offsets = torch.arange(bags) * length
    peers = {
        "torch": _cycling(lambda ids: [bag(ids, offsets).numpy()], [torch.from_numpy(each["ids"]) for each in flat]),
        "onnxruntime": _cycling(runners.onnxruntime(standard, threads), square),
    }
    ours = {"Gather, ReduceSum": _cycling(runners.foxfire(standard, threads), square)}
    expected = dict.fromkeys([*peers, *ours], table[batches[0]].sum(1))
    for kind in ("", "ui8fused", "ui4fused"):
        name, stored = kind or "SparseLengthsSum", fuse_table(table, kind) if kind else table
        op_type, attributes = ("FusedRowwiseQuantizedSparseLengthsSum", {"kind": kind}) if kind else (name, {})
        node = helper.make_node(op_type, ["t", "ids", "lengths"], ["y"], domain=_FOXFIRE, **attributes)
        ours[name] = _cycling(runners.foxfire(_save(folder / f"{name}.onnx", [node], flat[0], t=stored), threads), flat)
        expected[name] = (unfuse_table(stored, kind) if kind else table)[batches[0]].sum(1)
    with torch.inference_mode():
        for name, run in (peers | ours).items():
            runners.check_answer(name, run(), [expected[name]])
        timings = interleave(peers | ours, control="torch", seconds=seconds)
    results = []
    for name in ours:
        row = [f"{rows} x {columns}", f"{bags} x {length}", threads, name, f"{timings.seconds(name) * 1e3:.2f}"]
        for peer, target in (("torch", 1), ("onnxruntime", 2)):
            ratio = timings.ratio(peer, name)
            row.append(f"{ratio:.2f} ({against(ratio, at_least=target)})")
        results.append([*row, f"{timings.ratio(CONTROL, 'torch'):.2f}"])
    return results


@click.command(help=__doc__)
@click.option("--threads", "-t", "thread_counts", multiple=True, type=click.IntRange(1), default=[1, 2])
@click.option("--seconds", "-s", type=click.FloatRange(0), default=3.0, help="Of timing, for each case.")
def main(thread_counts: list[int], seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for case in CASES for each in thread_counts for row in measure(Path(folder), each, seconds, *case)]
    headings = ["table", "bags", "threads", "form", "ms", "torch / Foxfire", "ONNX Runtime / Foxfire", "control"]
    click.echo(f"{hardware()}\n\n{markdown_table(headings, rows)}")


if __name__ == "__main__":
    main()
