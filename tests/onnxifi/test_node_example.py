"""examples/node: a client in another language, made from the .proto file alone. It needs Node.js and npm."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from foxfire_server.demo import MODEL
from tests.support.graphs import run_model

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def test_node_checks_loads_and_runs_a_model(server, tmp_path):
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "examples/node", ignore=lambda *_: ["node_modules"])
    (tmp_path / "proto/foxfire_proto").mkdir(parents=True)
    shutil.copy(ROOT / "proto/foxfire_proto/onnxifi.proto", tmp_path / "proto/foxfire_proto")
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)

    def node(model, inputs):
        return subprocess.run(
            ["node", "run.js", server.grpc, model, inputs], cwd=folder, capture_output=True, text=True
        )

    seven = json.loads((folder / "seven.json").read_text())["image"]
    (expected,) = run_model(str(MODEL), {"image": np.float32(seven["data"]).reshape(seven["shape"])}, "oracle")
    done = node(MODEL, "seven.json")
    assert "Conv SUPPORT_NATIVE" in done.stderr
    logits = json.loads(done.stdout)["logits"]
    np.testing.assert_allclose(np.reshape(logits["data"], logits["shape"]), expected, atol=1e-4 * abs(expected).max())
    assert np.argmax(logits["data"]) == 7

    (folder / "flat.json").write_text(json.dumps({"image": seven | {"shape": [64]}}))
    faults = {(MODEL, "flat.json"): "MISMATCHING_SHAPE", ("README.md", "seven.json"): "not an ONNX model"}
    for arguments, words in (faults | {("missing.onnx", "seven.json"): "no such file"}).items():
        failed = node(*arguments)
        assert failed.returncode == 1
        assert words in failed.stderr.splitlines()[-1]
