import json

import onnx
import pytest
from click.testing import CliRunner

from foxfire_server.cli import main


@pytest.fixture
def foxfire(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. With --json, `.json` holds the lines that it printed."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--json" in arguments:
            result.json = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return invoke


@pytest.fixture
def model(tmp_path):
    """Saves a graph written in ONNX's text syntax, naming each node after its output."""

    def save(graph, name="model.onnx"):
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3, "acme": 1]> {graph}')
        for node in proto.graph.node:
            node.name = f"make_{node.output[0]}"
        onnx.save(proto, tmp_path / name)
        return name

    return save


@pytest.fixture
def difference(model):
    """y = relu(a - b), by way of the value `gap`."""
    return model("g (float[N,2] a, float[N,2] b) => (float[N,2] y) { gap = Sub(a, b) y = Relu(gap) }")
