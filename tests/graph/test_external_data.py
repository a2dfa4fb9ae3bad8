import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import foxfire
from foxfire import Status
from foxfire.graph import writer
from foxfire.graph.loader import load
from tests.support.graphs import external_tensor, parse_model, refused, run_model

TABLE = np.arange(4000, dtype=np.float32)
LAST = {"i": np.array(-1)}


def save(folder, location="table.bin", *, code=onnx.TensorProto.FLOAT, size=TABLE.size, in_function=False, **entries):
    """A model that looks up one element of an external table."""
    table = external_tensor("table", code, [size], location, **entries)
    if in_function:
        model = parse_model('g (int64 i) => (y) { y = test.F(i) } <domain: "test"> F(i) => (y) { y = Gather(t, i) }')
        model.functions[0].node.append(helper.make_node("Constant", [], ["t"], value=table))
    else:
        model = parse_model("g (int64 i) => (y) { y = Gather(table, i) }")
        model.graph.initializer.append(table)
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("in_function", [False, True])
def test_a_tensor_is_read_at_its_offset(tmp_path, backend, in_function):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/table.bin").write_bytes(b"odd" + TABLE.tobytes() + b"rest")
    path = save(tmp_path, "data/table.bin", offset=3, length=TABLE.nbytes, in_function=in_function)
    assert run_model(path, LAST, backend)[0] == 3999


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("location", ["../secret.bin", "sub/../../secret.bin", "..\\secret.bin", "absolute", "link"])
def test_a_location_outside_the_folder_is_refused(tmp_path, monkeypatch, location, in_function):
    TABLE.tofile(secret := tmp_path / "secret.bin")
    folder = save(
        tmp_path / "model", str(secret) if location == "absolute" else location, in_function=in_function
    ).parent
    (folder / "sub").mkdir()
    (folder / "link").symlink_to(secret)
    monkeypatch.chdir(folder)  # A bare file name has no folder in it.
    with refused(Status.INVALID_MODEL, "external data location", "folder"):
        load("model.onnx")
    assert foxfire.check("model.onnx", "interpreter").status == Status.INVALID_MODEL


def test_a_cache_made_of_links_loads(tmp_path):
    blob, snapshot = save(tmp_path / "blobs"), tmp_path / "snapshots/main"
    TABLE.tofile(tmp_path / "blobs/9f2c")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "table.bin").symlink_to("../../blobs/9f2c")
    assert run_model(snapshot / "model.onnx", LAST)[0] == 3999


@pytest.mark.parametrize("shared", [("model.onnx",), ("table.bin",), ("model.onnx", "table.bin")])
def test_a_cache_whose_repositories_share_blobs_loads(tmp_path, shared):
    blobs, snapshot = save(tmp_path / "repository/blobs").parent, tmp_path / "repository/snapshots/main"
    TABLE.tofile(blobs / "table.bin")
    snapshot.mkdir(parents=True)
    for name in ("model.onnx", "table.bin"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    for name in shared:
        (folder := tmp_path / "blobs" / name[:2]).mkdir(parents=True)
        (blobs / name).rename(folder / name)
        (blobs / name).symlink_to(f"../../blobs/{name[:2]}/{name}")
    (marker := tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    assert run_model(snapshot / "model.onnx", LAST)[0] == 3999
    if "table.bin" in shared:
        marker.unlink()
        with refused(Status.INVALID_MODEL, "leaves the model's folder"):
            load(snapshot / "model.onnx")


@pytest.mark.parametrize("location", ["folder/secret.bin", "chain", "blob", "circle"])
def test_no_arrangement_of_links_leads_out(tmp_path, location):
    folder = save(tmp_path / "model", location).parent
    for secrets in ("private", "blobs/ab"):
        (tmp_path / secrets).mkdir(parents=True)
        TABLE.tofile(tmp_path / secrets / "secret.bin")
    (tmp_path / "blobs/.huggingface-shared-blobs").write_text("1\n")
    links = {"folder": "../private", "chain": "folder/secret.bin", "blob": "../blobs/ab/secret.bin", "circle": "circle"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    with refused(Status.INVALID_MODEL, "link"):
        load(folder / "model.onnx")


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs the links in /proc")
def test_a_folder_is_found_where_its_link_leads_and_not_where_its_text_says(tmp_path, monkeypatch):
    TABLE.tofile(save(tmp_path / "image").parent / "table.bin")
    (tmp_path / "models").symlink_to(f"/proc/self/root{tmp_path}/image")
    # So it is for another container's root, whose link reads "/".
    monkeypatch.setattr(os.path, "realpath", lambda path, **_: "/elsewhere")
    assert load(tmp_path / "models/model.onnx").graph.initializers["table"].const_value.numpy()[-1] == 3999


def test_a_model_given_as_bytes_or_as_a_proto_opens_no_file(tmp_path, monkeypatch):
    TABLE.tofile(tmp_path / "table.bin")
    data = save(tmp_path).read_bytes()
    monkeypatch.chdir(tmp_path)
    for model in (data, onnx.load_from_string(data)):
        with refused(Status.INVALID_MODEL, "'table'", "no access to files"):
            foxfire.Session(model, "interpreter")


FAULTS = {
    "not a regular file": {"location": "pipe"},
    "cut off": {"offset": 1},
    "needs 16000 bytes, got 8": {"length": 8},
    "whole number": {"offset": -4},
}


@pytest.mark.parametrize(("cause", "entries"), FAULTS.items(), ids=FAULTS)
def test_a_check_and_a_load_refuse_data_that_is_not_there(tmp_path, cause, entries):
    TABLE.tofile(tmp_path / "table.bin")
    os.mkfifo(tmp_path / "pipe")
    path = save(tmp_path, **entries)
    with refused(Status.INVALID_MODEL, "tensor 'table'", cause):
        load(path)
    assert cause in foxfire.check(path, "interpreter").message


def test_a_check_needs_no_data_file_and_a_load_names_the_missing_one(tmp_path):
    assert foxfire.check(save(tmp_path), "interpreter").ok
    with refused(Status.INVALID_MODEL, "tensor 'table'", "table.bin", "no such file"):
        load(save(tmp_path))


def test_a_loaded_model_owns_its_bytes(tmp_path, backend):
    TABLE.tofile(data := tmp_path / "table.bin")
    session = foxfire.Session(save(tmp_path), backend)
    for replacement in (bytes(TABLE.nbytes), b""):
        data.write_bytes(replacement)
        assert session.run(None, LAST)[0] == 3999


def test_a_file_that_changes_during_a_load_is_refused(tmp_path):
    TABLE.tofile(data := tmp_path / "table.bin")
    function = load(save(tmp_path))
    data.write_bytes(b"")
    with refused(Status.INVALID_MODEL, "changed while"):
        function.graph.initializers["table"].const_value.numpy()


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts descriptors in /proc")
def test_a_file_for_each_tensor_takes_few_descriptors(tmp_path):
    weights = {f"w{index}": TABLE + index for index in range(100)}
    model = parse_model(f"g (float x) => (y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(os.listdir("/proc/self/fd"))
    function = load(tmp_path / "model.onnx")
    assert len(os.listdir("/proc/self/fd")) - before < 20
    assert function.graph.initializers["w99"].const_value.numpy()[1] == 100


def test_weights_too_large_for_one_file_are_saved_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_INLINE_BYTES", 1000)
    function = load(parse_model("g (int64 i) => (float y) { y = Gather(table, i) }", table=TABLE))
    for _ in range(2):
        writer.save(function, tmp_path / "saved.onnx")
    assert (tmp_path / "saved.onnx.data").stat().st_size == TABLE.nbytes
    assert run_model(tmp_path / "saved.onnx", LAST)[0] == 3999


@pytest.mark.slow
def test_a_tensor_over_2_gb(tmp_path, backend):
    size = 2**31 + 16
    with (tmp_path / "table.bin").open("wb") as data:
        data.seek(size - 1)  # The hole takes no room on disk.
        data.write(b"\x2a")
    path = save(tmp_path, code=onnx.TensorProto.UINT8, size=size)
    assert run_model(path, LAST, backend)[0] == 42
    os.truncate(tmp_path / "table.bin", size - 1)
    with refused(Status.INVALID_MODEL, "tensor 'table'", "cut off"):
        foxfire.Session(path, backend)
