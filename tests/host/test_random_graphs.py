import os

import numpy as np
import onnx
import pytest

import foxfire
from foxfire import Session
from tests.host.random_graphs import OPERATORS, RandomGraph

SEEDS = 225
# Each graph has kernels of its own to compile. `make test-partitions` runs them all.
ON_CPU = SEEDS if os.environ.get("ALL_GRAPHS") else 45


def compare_with_whole(seed, backends, folder):
    """Returns the number of partitions."""
    graph = RandomGraph(seed)
    model = graph.save(folder)
    takes = [{op for op in OPERATORS if graph.random.random() < 0.4} for _ in backends]
    for op in OPERATORS:
        takes[graph.random.integers(len(takes))].add(op)
    devices = [f"{name}:name=d{index},ops={'+'.join(sorted(takes[index]))}" for index, name in enumerate(backends)]
    plan = ["auto", "balanced", "replicated", "tables"][seed % 4]
    with Session(model, "interpreter") as whole, Session(model, devices=devices, plan=plan) as cut:
        for node in cut.report.nodes:
            for device in () if node.partition is None else cut.report.partitions[node.partition].devices:
                assert node.op_type in takes[int(device[1:])], f"seed {seed}"
        assert foxfire.check(model, devices=devices, plan=plan) == cut.report, f"seed {seed}"
        for count, names in ((1, None), (3, [whole.get_outputs()[-1].name])):
            feed = graph.feed(count)
            for got, expected in zip(cut.run(names, feed), whole.run(names, feed), strict=True):
                if "cpu" in backends:
                    tolerance = 1e-4 * np.abs(expected).max(initial=1)
                    np.testing.assert_allclose(got, expected, 0, tolerance, strict=True, err_msg=f"seed {seed}")
                else:
                    assert (got.shape, got.tobytes()) == (expected.shape, expected.tobytes()), f"seed {seed}"
        return len(cut.report.partitions)


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(15, SEEDS, 15))])
def test_random_graphs_give_identical_bytes_partitioned_and_whole(first, tmp_path):
    counts = [compare_with_whole(seed, ["interpreter"] * (2 + seed % 3), tmp_path) for seed in range(first, first + 15)]
    assert max(counts) > 5


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, ON_CPU, 15))
def test_random_graphs_agree_on_cpu_devices(first, tmp_path):
    counts = [compare_with_whole(seed, ["cpu", "interpreter", "cpu"], tmp_path) for seed in range(first, first + 15)]
    assert max(counts) > 5


def test_the_graphs_have_every_feature_that_makes_cutting_hard(tmp_path):
    paths = [RandomGraph(seed).save(tmp_path) for seed in (0, 1, 8)]
    graphs = [onnx.load(path, load_external_data=False).graph for path in paths]
    assert [len(graph.node) for graph in graphs] == [2, 39, 100]
    assert any(len(graph.input) > 1 for graph in graphs)
    assert any(len(node.output) > 1 for graph in graphs for node in graph.node)
    assert {weight.data_location for graph in graphs for weight in graph.initializer} == {0, 1}
    assert any(node.reason.startswith("dead") for node in foxfire.check(paths[-1], "interpreter").nodes)
