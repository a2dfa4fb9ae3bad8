"""What a load on the interpreter costs: its peak memory beside the weights, and its time as a graph grows."""

import multiprocessing
import re
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser

import foxfire
from benchmarks.common import against, hardware, markdown_table
from benchmarks.models import MODELS

_SIZES = (5_000, 50_000)


def _chain(nodes: int) -> bytes:
    """Layers of five nodes, each with constants of its own."""
    layer = "a{0}=MatMul(x{0}, w{0}) b{0}=Add(a{0}, c{0}) r{0}=Relu(b{0}) t{0}=Tanh(r{0}) x{1}=Add(t{0}, x{0})"
    count = nodes // 5
    body = "\n".join(layer.format(index, index + 1) for index in range(count))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (float[N,4] x0) => (float[N,4] x{count}) {{ {body} }}'
    )
    random = np.random.default_rng(0)
    for index in range(count):
        for name, shape in (f"w{index}", (4, 4)), (f"c{index}", (4,)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(random.random(shape, np.float32), name))
    return model.SerializeToString()


def _kibibytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _load(model: Path | bytes) -> tuple[float, int]:
    """Seconds, and the growth of the peak in bytes. A first, tiny load does the imports."""
    foxfire.Session(_chain(5), "interpreter")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _kibibytes("VmRSS"), time.perf_counter()
    foxfire.Session(model, "interpreter")
    return time.perf_counter() - start, (_kibibytes("VmHWM") - before) << 10


def _in_new_process(model: Path | bytes) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_load, model).result()


def _rows() -> Iterator[tuple[str, str, str]]:
    for model in (each for each in MODELS.values() if each.group == "core"):
        ratio = _in_new_process(model.path)[1] / model.path.stat().st_size
        yield f"{model.name}: peak memory over its file's size", f"{ratio:.2f}", against(ratio, at_most=2.5)
    small, large = (_in_new_process(_chain(nodes))[0] for nodes in _SIZES)
    growth = large / small * _SIZES[0] / _SIZES[1]
    figure = f"{growth:.2f} ({small:.1f} s and {large:.1f} s in all)"
    yield f"time for a node at {_SIZES[1]:,} nodes, over that at {_SIZES[0]:,}", figure, against(growth, at_most=1.5)


if __name__ == "__main__":
    print(hardware(), markdown_table(["cost", "measured", "target"], list(_rows())), sep="\n\n")
