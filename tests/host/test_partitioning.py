import json
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import foxfire
from benchmarks.models import MODELS
from foxfire import FoxfireError, Session, Status
from foxfire.graph.loader import load
from tests.support.host import layers, model_of, rows


def homes(report):
    return {node.name: node.device for node in report.nodes}


def test_a_model_too_large_for_any_device_is_cut_by_memory(backend):
    model, feed = layers(8, 128), {"x": rows(3, 128)}
    session = Session(model, devices=[f"{backend}:memory=300KiB"] * 4)
    assert len({node.device for node in session.report.nodes}) >= 2
    assert all(partition.memory_bytes <= 300 << 10 for partition in session.report.partitions)
    np.testing.assert_allclose(session.run(None, feed), Session(model, "interpreter").run(None, feed), atol=1e-4)
    report = foxfire.check(model, devices=[f"{backend}:memory=200KiB"] * 2)
    assert report.status == Status.NO_DEVICE_MEMORY
    assert f"{backend}0 has 200.0 KiB free" in report.message


def test_a_table_that_nearly_fills_a_device_does_not_cost_the_runs_their_room(backend):
    model = layers(4, 64)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("ids", TensorProto.INT64, ["N"]))
    model.graph.node.insert(0, helper.make_node("Gather", ["table", "ids"], ["x"]))
    model.graph.initializer.append(numpy_helper.from_array(rows(1000, 64), "table"))
    session = Session(model, devices=[f"{backend}:memory=300KiB"] * 2)
    assert session.run(None, {"ids": np.arange(100)})[0].shape == (100, 64)


@pytest.mark.parametrize(("threads", "products"), [((1, 1), [4, 4]), ((3, 1), [6, 2]), ((1, 1, 2), [2, 2, 4])])
def test_balanced_stages_follow_the_devices_threads(threads, products):
    report = foxfire.check(
        layers(8, 256), devices=[f"interpreter:threads={count}" for count in threads], plan="balanced"
    )
    assert list(Counter(node.device for node in report.nodes if node.op_type == "MatMul").values()) == products
    assert [each.depends_on for each in report.partitions] == [(), *((index,) for index in range(len(threads) - 1))]


def test_a_pipeline_is_replicated_over_the_devices_that_it_leaves_idle():
    report = foxfire.check(layers(4, 128), devices=["interpreter:memory=200KiB"] * 4, plan="replicated")
    assert [len(partition.devices) for partition in report.partitions] == [2, 2]


def test_models_spread_over_devices_that_are_alike(new_host):
    host = new_host("interpreter", "interpreter")
    networks = [host.add(load(layers(1, 8)), name="m") for _ in range(3)]
    assert [each.report.nodes[0].device for each in networks] == ["interpreter0", "interpreter1", "interpreter0"]


def recommender(sizes):
    """Each table has its own slice of the ids, a lookup and a pooling. Returns the model, a feed and its answer."""
    tables = {f"t{index}": rows(size, 16, seed=size) for index, size in enumerate(sizes)}
    columns = {f"c{index}": np.array(index) for index in range(len(sizes))}
    nodes = [
        f"""[column{i}] i{i} = Gather<axis=1>(ids, c{i})
            [lookup{i}] r{i} = Gather(t{i}, i{i})
            [pool{i}] s{i} = ReduceSum<axes=[1], keepdims=0>(r{i})"""
        for i in range(len(sizes))
    ]
    top = f"[top] y = Sum({', '.join(f's{index}' for index in range(len(sizes)))})"
    graph = f"g (int64[N,{len(sizes)},5] ids) => (float[N,16] y) {{ {' '.join(nodes)} {top} }}"
    ids = np.random.default_rng(0).integers(min(sizes), size=(2, len(sizes), 5))
    expected = sum(table[ids[:, index]].sum(1) for index, table in enumerate(tables.values()))
    return model_of(graph, opset=11, **tables, **columns), {"ids": ids}, expected


def test_tables_are_spread_by_size_with_what_feeds_and_pools_them(backend):
    model, feed, expected = recommender([1000, 4000, 2000, 3000])
    session = Session(model, devices=[f"{backend}:memory=350KiB"] * 2, plan="tables")
    where = homes(session.report)
    assert where["lookup0"] == where["lookup1"] != where["lookup2"] == where["lookup3"]
    assert all(where[f"column{index}"] == where[f"lookup{index}"] == where[f"pool{index}"] for index in range(4))
    assert sum(not partition.depends_on for partition in session.report.partitions) == 2, "they run side by side"
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-5)


def test_tables_that_do_not_fit_in_the_graphs_order_are_spread_unasked(backend):
    model, feed, expected = recommender([1000, 1001, 4000, 4001])
    session = Session(model, devices=[f"{backend}:memory=350KiB"] * 2)
    assert homes(session.report)["lookup2"] != homes(session.report)["lookup3"]
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-5)


def test_any_value_may_cross_a_cut_and_any_value_may_be_an_output(backend):
    model = model_of(
        """g (float[N] x) => (float[M] y, float[N] x, float[1] w) <float[7] big> {
            where = NonZero(x)
            big = Gather(x, where)
            pieces = SequenceConstruct(big, big)
            joined = ConcatFromSequence<axis=1>(pieces)
            y = Squeeze(joined)
        }""",
        w=np.float32([4]),
    )
    devices = [f"{backend}:ops=NonZero+SequenceConstruct+Squeeze", f"{backend}:ops=Gather+ConcatFromSequence"]
    session = Session(model, devices=devices)
    assert len(session.report.partitions) == 5
    assert [each.tolist() for each in session.run(None, {"x": [0, 2, 3]})] == [[2, 3, 2, 3], [0, 2, 3], [4]]


DEVICES = ["interpreter:name=a", "interpreter:name=b,ops=Relu", "interpreter:name=tiny,memory=2KiB"]


def planned(*partitions):
    return {"partitions": [{"device": device} | ({"nodes": nodes} if nodes else {}) for device, nodes in partitions]}


def test_a_users_plan_is_followed(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(json.dumps(planned((["b", "tiny"], ["relu1"]), ("a", None)), indent=1), "utf-8-sig", newline="\r\n")
    session, feed = Session(layers(2, 32), devices=DEVICES, plan=path), {"x": rows(2, 32)}
    assert homes(session.report) == {"product0": "a", "relu0": "a", "product1": "a", "relu1": "b"}
    assert [partition.devices for partition in session.report.partitions] == [("a",), ("b", "tiny")]
    np.testing.assert_array_equal(session.run(None, feed), Session(layers(2, 32), "interpreter").run(None, feed))


def test_nodes_that_a_plan_separates_are_not_merged():
    model = model_of("g (float[N] x) => (float[N] y) { [one] a = Relu(x) [twin] b = Relu(x) [sum] y = Add(a, b) }")
    report = foxfire.check(model, devices=DEVICES, plan=planned(("b", ["twin"]), ("a", None)))
    assert homes(report) == {"one": "a", "twin": "b", "sum": "a"}


def test_operators_that_would_be_fused_go_to_the_devices_that_take_them(backend):
    model = model_of(
        """g (float[N,2,3,3] x) => (float[N,2,3,3] y) {
            [conv] c = Conv(x, w)
            [norm] n = BatchNormalization(c, v, v, v, v)
            [relu] y = Relu(n)
        }""",
        w=rows(2, 2).reshape(2, 2, 1, 1),
        v=np.float32([1, 2]),
    )
    session = Session(model, devices=[f"{backend}:name=a,ops=Conv+Relu", f"{backend}:name=b,ops=BatchNormalization"])
    assert homes(session.report) == {"conv": "a", "norm": "b", "relu": "a"}
    feed = {"x": rows(2, 9).reshape(1, 2, 3, 3)}
    np.testing.assert_allclose(session.run(None, feed), Session(model, "interpreter").run(None, feed), atol=1e-5)


BAD_PLANS = {
    "unknown node": (planned(("b", ["relu7"]), ("a", None)), "names 'relu7', and the model has no such node"),
    "unknown device": (planned(("c", None)), "no device 'c'; the devices are 'a', 'b', 'tiny'"),
    "a node twice": (planned(("b", ["relu1"]), ("a", ["relu1"])), "'relu1' is in partitions 0 and 1"),
    "a node left out": (planned(("b", ["relu1"])), "no partition has node 'product0'"),
    "two take the rest": (planned(("a", None), ("b", None)), "only one partition"),
    "a cycle": (planned(("b", ["relu0"]), ("a", None)), "cycle"),
    "a device that refuses": (planned(("b", None)), "'b' of partition 0 does not take node 'product0'"),
    "no partitions": ({"partitions": []}, "at least one"),
    "no device": ({"partitions": [{"nodes": ["relu0"]}]}, "names no device"),
    "an index for a name": (planned((0, None)), "must be a name"),
    "a misspelt key": ({"partition": []}, "no key 'partition'"),
    "an unknown name": ("balance", "expected auto, balanced, tables, replicated or a JSON file"),
    "broken JSON": ('{"replicate": true,}', "not valid JSON"),
    "a repeated key": ('{"replicate": true, "replicate": false}', "given twice"),
}


@pytest.mark.parametrize(("plan", "words"), BAD_PLANS.values(), ids=BAD_PLANS)
def test_t17_a_bad_plan_is_refused_with_its_cause(plan, words):
    with pytest.raises(FoxfireError) as caught:
        Session(layers(2, 32), devices=DEVICES, plan=plan)
    assert caught.value.status == Status.INVALID_PROPERTY
    assert words in str(caught.value)


def test_t17_a_plan_must_fit_its_devices():
    report = foxfire.check(layers(2, 32), devices=DEVICES, plan=planned(("tiny", None)))
    assert report.status == Status.NO_DEVICE_MEMORY
    assert "partition 0 needs 8.2 KiB, and device 'tiny' has 2.0 KiB" in report.message


@pytest.mark.models
def test_resnet50_runs_on_devices_of_which_none_could_hold_it(backend):
    path, feed = MODELS["resnet50"].path, MODELS["resnet50"].feed("b1")
    device = f"{backend}:memory={foxfire.check(path, backend).memory_bytes // 2}"
    assert foxfire.check(path, devices=[device]).status == Status.NO_DEVICE_MEMORY
    with Session(path, backend) as whole, Session(path, devices=[device] * 4) as cut:
        (expected,), (got,) = whole.run(None, feed), cut.run(None, feed)
    assert len(cut.report.partitions) >= 3
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
