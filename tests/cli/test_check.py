from pathlib import Path
from xml.etree import ElementTree

import pytest

from foxfire_server.demo import MODEL
from tests.support.server import Server

SPLIT = ["--device", "interpreter:ops=Sub", "--device", "interpreter:ops=Relu"]


def test_table_has_a_row_for_each_node(foxfire, difference, backend):
    lines = foxfire("check", difference, "--device", backend).stdout.splitlines()
    assert [line.split()[:3] for line in lines[1:3]] == [["make_gap", "Sub", "native"], ["make_y", "Relu", "native"]]
    assert "Requests can be batched." in lines


def test_summary_counts_the_nodes_of_a_kind(foxfire):
    rows = [line.split()[:2] for line in foxfire("check", MODEL, "--summary").stdout.splitlines()]
    assert ["2", "Conv"] in rows


def test_every_unknown_operator_is_reported(foxfire, model):
    path = model("g (float[2] x) => (float[2] z) { a = acme.Warp(x) y = Relu(x) z = acme.Bend(a, y) }")
    result = foxfire("check", path, "--json", status=1)
    (report,) = result.json
    assert report["status"] == "UNSUPPORTED_OPERATOR"
    assert [node["op_type"] for node in report["nodes"] if node["support"] == "unsupported"] == ["Warp", "Bend"]
    assert "Warp" in result.stderr


def test_partitions_are_listed_and_drawn(foxfire, difference):
    (report,) = foxfire("check", difference, *SPLIT, "--draw", "plan.svg", "--json").json
    assert [each["depends_on"] for each in report["partitions"]] == [[], [0]]
    assert {"1 Sub", "1 Relu", "a float32[N,2]", "← 0: gap float32[?,2]", "y float32[N,2], from 1"} <= set(drawn())
    assert "runs after" in foxfire("check", difference, *SPLIT).stdout


def drawn():
    return [each.text for each in ElementTree.parse("plan.svg").iter("{http://www.w3.org/2000/svg}text")]


def test_layers_that_are_cut_alike_are_drawn_once(foxfire, model):
    layers = " ".join(f"d{n} = Sub(v{n}, b) v{n + 1} = Relu(d{n})" for n in range(40))
    name = model(f"g (float[2] v0, float[2] b) => (float[2] v40) {{ {layers} }}", "deep.onnx")
    foxfire("check", name, *SPLIT, "--draw", "plan.svg")
    assert {"deep.onnx", "2 to 79"} <= set(drawn())
    picture = ElementTree.parse("plan.svg").getroot()
    assert int(picture.get("height")) < 600
    fills = [card.find("{*}rect").get("fill") for card in picture.findall("{*}g/{*}g")]
    assert len(set(fills[:3])) == 3  # The inputs, and a partition on each device.


def test_names_in_a_picture_stay_text(foxfire, difference):
    Path(difference).write_bytes(Path(difference).read_bytes().replace(b"gap", b"<&\x1b"))
    foxfire("check", difference, *SPLIT, "--draw", "plan.svg")
    assert r"← 0: <&\x1b float32[?,2]" in drawn()


def test_names_in_a_model_cannot_drive_the_terminal(foxfire, difference):
    Path(difference).write_bytes(Path(difference).read_bytes().replace(b"make_gap", b"a\x1b[2J\nbc"))
    assert r"a\x1b[2J\nbc" in foxfire("check", difference).stdout


@pytest.mark.parametrize("options", [["--server", "127.0.0.1:1", "--threads", "1"], ["--tls"], ["--draw", "plan.png"]])
def test_options_that_would_be_ignored_are_refused(foxfire, difference, options):
    foxfire("check", difference, *options, status=2)


def test_a_server_reports_on_its_own_devices(foxfire, difference):
    with Server("--device", "interpreter:name=far", "--load-token", "secret") as server:
        arguments = ["check", difference, "--server", server.grpc, "--json"]
        (report,) = foxfire(*arguments, "--token", "secret").json
        assert [node["device"] for node in report["nodes"]] == ["far", "far"]
        assert foxfire(*arguments, "--token", "wrong", status=1).json[0]["status"] == "PERMISSION_DENIED"
