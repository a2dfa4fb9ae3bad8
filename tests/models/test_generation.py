"""Greedy float32 text is that of `transformers`, token for token."""

import subprocess
import sys

import pytest

from benchmarks.models import DECODERS
from benchmarks.models.inputs import SENTENCES, passage
from foxfire.graph.loader import load
from foxfire.host.manager import HostManager
from foxfire.text.decoding import Decoder
from tests.support.decoders import prompt_of

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore")]

SIZES = {"vocab_size": 199, "max_position_embeddings": 256, "initializer_range": 0.2, "pad_token_id": 0}
SIZES |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96, "head_dim": 16}
FAMILIES = {
    "gpt2": {},
    "llama": GROUPED,
    "qwen3": GROUPED,
    "phi": {"intermediate_size": 96},
    "mistral": GROUPED | {"sliding_window": 24},
    "gemma2": GROUPED | {"sliding_window": 24},
}
EXPORTS = [*((family, "traced") for family in FAMILIES), ("llama", "dynamo"), ("gemma2", "genai")]


def likeliest(model, prompt, tokens):
    """The likeliest token at each of their places. They are the greedy ones if it is they, and one pass shows that."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0].argmax(-1).tolist()


def assert_same_text(backend, path, model, prompts, count):
    with HostManager([backend]) as host:
        decoder = Decoder(host, load(path), name="model", context_limit=model.config.max_position_embeddings)
        assert decoder.is_packed
        alone = list(decoder.start(prompts[0], max_tokens=count))
        generations = [decoder.start(prompt, max_tokens=count) for prompt in prompts]
        texts = [list(each) for each in generations]
    assert (texts[0], generations[0].cached_tokens) == (alone, len(prompts[0]) - 1)
    assert {len(text) for text in texts} == {count}
    assert texts == [likeliest(model, prompt, text) for prompt, text in zip(prompts, texts, strict=True)]


def test_smollm2_alone_and_among_eight_others():
    import transformers

    path = DECODERS["smollm2-float32"].path
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent)
    prompts = [tokenizer.encode(passage() * 2)[:250], *(tokenizer.encode(each)[:-3] for each in SENTENCES[:8])]
    assert len(prompts) == 9
    assert_same_text("cpu", path, model, prompts, 16)


@pytest.mark.parametrize(("family", "exporter"), EXPORTS)
def test_a_seeded_model(tmp_path, family, exporter):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    attention = "sdpa" if exporter == "dynamo" else "eager"
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    if exporter == "genai":
        build_with_genai(model, tmp_path)
    else:
        export_with_pytorch(model, tmp_path / "model.onnx", dynamo=exporter == "dynamo")
    assert_same_text("interpreter", tmp_path / "model.onnx", model, [prompt_of(length) for length in (70, 3, 17)], 20)


def build_with_genai(model, folder):
    source = folder / "source"
    model.save_pretrained(source)
    for file in DECODERS["smollm2-float32"].path.parent.glob("tokenizer*.json"):  # It insists on some tokenizer.
        (source / file.name).symlink_to(file)
    options = ["-i", source, "-o", folder, "-c", folder / "cache", "-p", "fp32", "-e", "cpu"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options, "--extra_options", "hf_token=false"]
    subprocess.run(builder, check=True, capture_output=True)


def export_with_pytorch(model, path, *, dynamo):
    import torch

    from benchmarks.models.recipes import CachingDecoder

    decoder, config = CachingDecoder(model).eval(), model.config
    past, present = ([f"{tense}.{entry}" for entry in decoder.entries] for tense in ("past_key_values", "present"))
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    feed = {"input_ids": torch.ones(2, 3).long(), "attention_mask": torch.ones(2, 8).long()}
    feed |= {"position_ids": torch.arange(5, 8).repeat(2, 1)} | {name: torch.randn(2, heads, 5, 16) for name in past}
    axes = {name: {0: "batch", 2: "past"} if name in past else {0: "batch", 1: "new"} for name in feed}
    axes["attention_mask"] = {0: "batch", 1: "total"}

    class ByPosition(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = decoder

        def forward(self, tensors):
            return tuple(self.decoder(**dict(zip(feed, tensors, strict=True))).values())

    dynamic = {"dynamic_shapes": (list(axes.values()),)} if dynamo else {"dynamic_axes": axes}
    names = {"input_names": list(feed), "output_names": ["logits", *present]}
    torch.onnx.export(ByPosition().eval(), (list(feed.values()),), path, dynamo=dynamo, **names, **dynamic)
