"""What a model's configuration means, as Triton's repositories and clients use it."""

import json
import re

import numpy as np
import onnx
import pytest

from foxfire import FoxfireError, Status
from foxfire.graph.loader import load
from foxfire_server.repository.layout import Root
from foxfire_server.repository.recipes import read_recipes, survey
from foxfire_server.repository.warm_up import warm_up_inputs
from tests.serving import models
from tests.serving.models import affine, save, save_folder
from tests.serving.wire import Code, X, fails
from tests.support.graphs import parse_model, refused


def recipe_of(folder, config, model=None, override=None):
    save_folder(folder, {1: model or affine()}, config)
    (recipe,) = read_recipes("m", [folder], override and json.dumps(override))
    return recipe


def upload(stub, name, model, **config):
    stub.load(name, config=json.dumps(config), **{"file:1/model.onnx": model.SerializeToString()})
    return stub.call("ModelConfig", name=name).config


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


IGNORED_IN_TEXT = {
    "none": ('name: "m" max_batch_size: 8 input [{ name: "x", dims: [4] }] dynamic_batching {}', ""),
    "in a oneof": ("version_policy { specfic { versions: [1] } }", "version_policy.specfic"),
    "three deep": ("version_policy: { latest: { versions: 2 } }", "version_policy.latest.versions"),
    "later in a list": ('output [{ name: "y" reshape {} dims: 1 }, { name: "z" labels: "a" }]', "output.labels"),
    "angle brackets": ("dynamic_batching < default_queue_policy < size: 1 > delay: 2 >", (
        "dynamic_batching.default_queue_policy.size dynamic_batching.delay"
    )),
    "in a map": ('model_warmup { inputs { key: "x" value { zeros: true } } }', "model_warmup.inputs.value.zeros"),
    "a comment before the list": ('input # all\n [{ name: "x" dim: [4] }]', "input.dim"),
    "braces in a string": ('output { name: "y}{" lables: "{" } typo: 1', "output.lables typo"),
    "in an ignored block": ("instance_group [{ cuont: 1 }, { cuont: 2 }]", "instance_group instance_group.cuont"),
    "known but idle": ('input { name: "x" is_shape_tensor: true reshape {} }', "input.is_shape_tensor input.reshape"),
    "policies without levels": ("dynamic_batching { priority_queue_policy { key: 1 } }", (
        "dynamic_batching.priority_queue_policy"
    )),
    "another name": ('name: "other"', "name"),
}  # fmt: skip


@pytest.mark.parametrize(("config", "names"), IGNORED_IN_TEXT.values(), ids=IGNORED_IN_TEXT)
def test_an_ignored_field_is_named_by_its_path(tmp_path, config, names):
    assert recipe_of(tmp_path, config).ignored == tuple(names.split())


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ("version_policy { specific { version: 1 } }", "version_policy.specific.version"),
        ("dynamic_batching { priority_levels: 2 default_priority: 1 }", "dynamic_batching.default_priority"),
    ],
)
def test_a_misspelling_is_named_in_the_refusal_that_it_causes(tmp_path, config, name):
    with refused(Status.INVALID_PROPERTY, f"ignored fields: {name!r}"):
        recipe_of(tmp_path, config)


IGNORED_IN_JSON = {
    "none": ({"maxBatchSize": 2, "input": [{"name": "x", "data_type": "TYPE_FP32"}], "optimization": None}, ""),
    "top": ({"max_batchsize": 2}, "max_batchsize"),
    "in a oneof": ({"version_policy": {"specfic": {"versions": [1]}}}, "version_policy.specfic"),
    "in a list": ({"output": [{"name": "y"}, {"name": "z", "dim": [4]}]}, "output.dim"),
    "in a map": ({"model_warmup": [{"inputs": {"x": {"zeros": True}}}]}, "model_warmup.inputs.zeros"),
    "map keys are no fields": ({"metric_tags": {"team": "a"}}, "metric_tags"),
}


@pytest.mark.parametrize(("config", "names"), IGNORED_IN_JSON.values(), ids=IGNORED_IN_JSON)
def test_an_ignored_field_of_a_load_request_is_named(tmp_path, config, names):
    assert recipe_of(tmp_path, "", override=config).ignored == tuple(names.split())


def test_a_load_request_logs_what_it_ignores_and_refuses_a_misspelt_value(server, stub, name):
    upload(stub, name, affine(), version_policy={"specfic": {}}, input=[{"name": "x", "optional": True}])
    logged = [each["fields"] for each in server.events("configuration fields ignored") if each["model"] == name]
    assert logged == ["version_policy.specfic", "input.optional"]
    with fails(Code.INVALID_ARGUMENT, "timeout_action", "'DELAYED'", "REJECT, DELAY"):
        upload(stub, name, affine(), dynamic_batching={"default_queue_policy": {"timeout_action": "DELAYED"}})


BATCH_AXES = {
    "no configuration": ({}, 32, [4]),
    "only a stated 0": ({"max_batch_size": 0}, 0, [-1, 4]),
    "only a size": ({"max_batch_size": 2}, 2, [4]),
    "only outputs, one axis short": ({"output": [{"name": "y", "dims": [4]}]}, 32, [4]),
    "only inputs, reshaped": ({"input": [{"name": "x", "dims": [4], "reshape": {"shape": [4]}}]}, 32, [4]),
    "a stated 0 that Triton completes": ({"max_batch_size": 0, "output": [{"name": "y", "dims": [4]}]}, 32, [4]),
    "only outputs, whole": ({"output": [{"name": "y", "dims": [-1, 4]}]}, 0, [-1, 4]),
}


@pytest.mark.parametrize(("given", "rows", "dims"), BATCH_AXES.values(), ids=BATCH_AXES)
def test_the_batch_axis_is_completed(stub, name, given, rows, dims):
    config = upload(stub, name, affine(), **given)
    assert (config.max_batch_size, config.input[0].dims, config.output[0].dims) == (rows, dims, dims)
    assert stub.infer(name, {"x": X.repeat(2, 0)})["y"].tolist() == [[3, 9, 5, 7]] * 2


def test_one_value_for_each_row_is_answered_in_the_form_of_the_request(stub):
    assert lists(stub.infer("lookup", {"i": [4, 2]})) == {"y": [4, 2]}
    assert lists(stub.infer("lookup", {"i": [[4], [2]]})) == {"y": [[4], [2]]}
    with fails(Code.INVALID_ARGUMENT, "expected shape [-1]", "got [1, 2]"):
        stub.infer("lookup", {"i": [[4, 2]]})


def test_a_scalar_may_have_the_shape_1(stub, name):
    x = np.float32([1, 2])
    assert lists(stub.infer("scalar", {"x": x, "k": np.float32(3)})) == {"y": [3, 6], "j": -3}
    assert lists(stub.infer("scalar", {"x": x, "k": np.float32([3])})) == {"y": [3, 6], "j": [-3]}
    model = parse_model("g (float k) => (float j) { j = Neg(k) }")
    upload(stub, name, model, input=[{"name": "k", "dims": [1]}], output=[{"name": "j", "dims": [1, 1]}])
    assert lists(stub.infer(name, {"k": np.float32([3])})) == {"j": [[-3]]}


@pytest.mark.parametrize("declared", ["float[N,1]", "float[N]", "float[1,3,3]"])
def test_dims_correct_a_stale_output(stub, name, declared):
    model = parse_model(f"g (float[N,4] x) => ({declared} y) {{ y = Neg(x) }}")
    upload(stub, name, model, max_batch_size=4, output=[{"name": "y", "dims": [4]}])
    assert stub.call("ModelMetadata", name=name).outputs[0].shape == [-1, 4]
    assert lists(stub.infer(name, {"x": X})) == {"y": [[-1, -4, -2, -3]]}


CONFLICTS = {
    "a width that the nodes do not give": ('output { name: "y" dims: [-1, 5] }', "output 'y' has shape [-1, 4]"),
    "both sides listed, one axis short": ('input { name: "x" dims: 4 } output { name: "y" dims: 4 }', "input 'x'"),
    "a short warm-up file": (
        'model_warmup { name: "w" inputs { key: "x" value { dims: [2, 4] input_data_file: "x" } } }',
        "file 'x': float32[2,4] needs 32 bytes, got 16",
    ),
    "an absent warm-up file": (
        'model_warmup { inputs { key: "x" value { dims: [1, 4] input_data_file: "y" } } }',
        "warmup/y",
    ),
    "a warm-up of another type": (
        'model_warmup { inputs { key: "x" value { data_type: TYPE_INT32 dims: [1, 4] zero_data: true } } }',
        "not TYPE_INT32",
    ),
    "a warm-up without inputs": ('model_warmup { name: "w" }', "model_warmup 'w': input 'x' is missing"),
}


@pytest.mark.parametrize(("config", "cause"), CONFLICTS.values(), ids=CONFLICTS)
def test_a_conflict_is_found_without_running(tmp_path, config, cause):
    save(X.tobytes(), tmp_path / "warmup" / "x")
    recipe = recipe_of(tmp_path, config)
    with pytest.raises(FoxfireError, match=re.escape(cause)):
        recipe.check(load(recipe.source, weights=False))


WARM_UPS = {
    "a row": (affine, "max_batch_size: 2", "x", [4], X, X.repeat(2, 0)),
    "a batch, of which the first row counts": (affine, "max_batch_size: 2", "x", [4], [X, -X], X.repeat(2, 0)),
    "a completed batch axis": (affine, "", "x", [4], X, X.repeat(2, 0)),
    "whole dims": (affine, "", "x", [1, 4], X, X),
    "one value for each row": (models.lookup, "max_batch_size: 2", "i", [1], [3], [3, 3]),
}


@pytest.mark.parametrize(("model", "head", "name", "dims", "stored", "expected"), WARM_UPS.values(), ids=WARM_UPS)
def test_a_warm_up_file(tmp_path, model, head, name, dims, stored, expected):
    save(np.asarray(stored).tobytes(), tmp_path / "warmup" / "data")
    sample = f'batch_size: 2 inputs {{ key: "{name}" value {{ dims: {dims} input_data_file: "data" }} }}'
    recipe = recipe_of(tmp_path, f"{head} model_warmup {{ {sample} }}", model())
    inputs = warm_up_inputs(recipe.config.model_warmup[0], recipe.check(load(recipe.source)), tmp_path)
    np.testing.assert_array_equal(inputs[name], expected, strict=True)


def test_labels_lose_trailing_space_and_keep_their_lines(tmp_path):
    save("\ufeff\r\ncafé au lait \r\n\r\nwest\t\r\n  \r\n\r\n".encode(), tmp_path / "labels.txt")
    recipe = recipe_of(tmp_path, 'output { name: "y" label_filename: "labels.txt" }')
    assert recipe.check(load(recipe.source)).outputs["y"].labels == ("", "café au lait", "", "west")
    save("north".encode("utf-16"), tmp_path / "labels.txt")
    with refused(Status.INVALID_PROPERTY, "'labels.txt'", "not UTF-8"):
        recipe.check(load(recipe.source))


def test_a_survey_gives_each_model_its_versions_or_its_fault(tmp_path):
    empty = onnx.ModelProto()
    save_folder(tmp_path / "all", {0: empty, "00": empty, 2: empty}, "version_policy { all {} }")
    save_folder(tmp_path / "zero", {0: empty})
    (save_folder(tmp_path / "lost", {1: empty}) / "config.pbtxt").symlink_to("elsewhere")
    found = {each.name: each for each in survey([Root(tmp_path)])}
    versions = {name: [recipe.version for recipe in each.recipes] for name, each in found.items()}
    assert versions == {"all": [0, 2], "lost": [], "zero": [0]}
    assert "config.pbtxt: it is not a file, or is a link to nothing" in found["lost"].fault.message
