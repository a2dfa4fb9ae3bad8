"""Tiny seeded models of transformers, as PyTorch's exporters and ONNX Runtime's tools write them."""

import numpy as np
import onnx
import pytest

import foxfire
from tests.support.encoders import POSITIONS, VOCABULARY, random_batch, right_padded, run_and_count
from tests.support.graphs import oracle_session

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": POSITIONS, "initializer_range": 0.2}
OUTPUTS = ["hidden", "first", "mean"]
EXPORTS = [
    ("bert", "eager", "dynamo"),
    ("bert", "sdpa", "script"),
    ("distilbert", "eager", "script"),
    ("distilbert", "sdpa", "dynamo"),
    ("roberta", "sdpa", "script"),
    ("xlm-roberta", "eager", "dynamo"),
    ("mpnet", "eager", "script"),
    ("mpnet", "eager", "dynamo"),
    ("electra", "sdpa", "script"),
    ("t5", "eager", "script"),
]


def export(path, family, attention, exporter):
    import torch
    import transformers

    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            width = {"distilbert": "hidden_dim", "t5": "d_ff"}.get(family, "intermediate_size")
            config = transformers.AutoConfig.for_model(family, **SIZES, **{width: 48})
            kind = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
            self.model = kind.from_config(config, attn_implementation=attention)

        def forward(self, a, b):
            hidden = self.model(input_ids=a, attention_mask=b).last_hidden_state
            weights = b.unsqueeze(-1).expand(hidden.size()).float()
            return hidden, hidden[:, 0], (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)

    torch.manual_seed(0)
    axes, example = {0: "rows", 1: "length"}, tuple(map(torch.from_numpy, right_padded([7, 4]).values()))
    options = {"dynamo": False, "opset_version": 17, "dynamic_axes": dict.fromkeys(["a", "b", "hidden"], axes)}
    if exporter == "dynamo":
        options = {"dynamic_shapes": (axes, axes), "external_data": False, "verbose": False}
    torch.onnx.export(Pooled().eval(), example, path, input_names=["a", "b"], output_names=OUTPUTS, **options)
    return path


def assert_packed_and_right(path):
    session, oracle = foxfire.Session(path, threads=1), oracle_session(onnx.load(path))
    assert session.report.unpadded_outputs == ("first", "mean")
    assert run_and_count(session, ["first", "mean"], right_padded([15, 1, 6]))[1] == 22
    rng = np.random.default_rng(0)
    for feed in (random_batch(rng) for _ in range(30)):
        for name in OUTPUTS:
            (got,), (expected,) = session.run([name], feed), oracle.run([name], feed)
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4, err_msg=f"{name} of {feed}")


@pytest.mark.parametrize("kind", EXPORTS, ids="-".join)
def test_an_export_skips_its_padding(tmp_path, kind):
    assert_packed_and_right(export(tmp_path / "model.onnx", *kind))


def test_an_export_that_onnxruntime_has_optimised_skips_its_padding(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    source = export(tmp_path / "model.onnx", "bert", "eager", "script")
    optimize_model(str(source), num_heads=4, hidden_size=32, opt_level=0).save_model_to_file(str(tmp_path / "o.onnx"))
    assert "com.microsoft" in {node.domain for node in onnx.load(tmp_path / "o.onnx").graph.node}
    assert_packed_and_right(tmp_path / "o.onnx")


def test_a_dynamically_quantized_export_is_computed_in_full(tmp_path):
    """Its scales cover the masked positions too."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(export(tmp_path / "model.onnx", "bert", "eager", "script"), tmp_path / "quantized.onnx")
    report = foxfire.check(tmp_path / "quantized.onnx")
    assert (report.ok, report.unpadded_outputs) == (True, ())
