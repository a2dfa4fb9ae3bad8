"""Which files a model reads."""

import onnx
import pytest
from onnx import helper

from foxfire import FoxfireError
from foxfire.graph.files import data_locations, model_files


def external(location):
    tensor = onnx.TensorProto(name=location, data_type=1, dims=[2], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    return tensor


def sparse(name):
    return helper.make_sparse_tensor(external(f"{name}.values"), external(f"{name}.indices"), [4])


def saved(folder, graph, functions=()):
    (folder / "m.onnx").write_bytes(helper.make_model(graph, functions=functions).SerializeToString())
    return folder / "m.onnx"


def test_every_place_that_holds_a_tensor_is_searched_without_the_data_files(tmp_path):
    inner = helper.make_graph([], "inner", [], [], [external("subgraph"), external("data/main")])
    node = helper.make_node("Any", [], ["y"], g=inner, t=external("one"), ts=[external("list")], s=sparse("attribute"))
    graph = helper.make_graph([node], "g", [], [], [external("data/main"), external("#supplied")])
    graph.sparse_initializer.append(sparse("weight"))
    constant = helper.make_node("Constant", [], ["c"], value=external("function"))
    default = helper.make_attribute("a", external("default"))
    path = saved(tmp_path, graph, [helper.make_function("local", "F", [], ["c"], [constant], [], None, [default])])
    expected = {"data/main", "subgraph", "one", "list", "function", "default"}
    expected |= {"weight.values", "weight.indices", "attribute.values", "attribute.indices"}
    assert sorted(data_locations(path)) == sorted(expected)
    assert model_files(path)[:2] == [path, tmp_path / "data/main"]


def test_a_location_outside_the_folder_is_refused(tmp_path):
    with pytest.raises(FoxfireError, match="inside the model's folder"):
        data_locations(saved(tmp_path, helper.make_graph([], "g", [], [], [external("../other")])))
