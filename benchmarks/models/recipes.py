"""How each model is made. A recipe writes the model to a path and returns its inputs by case.

Weights come from the Hugging Face Hub. Both of PyTorch's exporters are used, since they write different graphs.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from huggingface_hub.constants import HF_HUB_CACHE
from safetensors.torch import load_file

from benchmarks.models import Cases, Feed
from benchmarks.models.inputs import SAMPLE_RATE, images, passage, sound
from benchmarks.models.seeded import recipes as seeded

Axes = dict[int, str]
BATCH = {0: "batch"}
SEQUENCE = {0: "batch", 1: "sequence"}


def texts(repo: str, lengths: list[int], names: tuple[str, ...]) -> Feed:
    """Tokenise one passage for each length, right-padded to the longest."""
    tokenizer = hf.AutoTokenizer.from_pretrained(repo)
    rows = [
        tokenizer(passage(row), truncation=True, max_length=length, return_token_type_ids=True)
        for row, length in enumerate(lengths)
    ]
    batch = tokenizer.pad(rows, return_tensors="np")
    return {name: batch[name].astype(np.int64) for name in names}


def export(
    model: torch.nn.Module,
    feed: Feed,
    path: Path,
    axes: dict[str, Axes],
    *,
    outputs: Sequence[str] = ("logits",),
    dynamo: bool = False,
    **settings: Any,
) -> None:
    """Export to one file. `axes` gives the dynamic axes of the inputs, and `settings` go to the model's call."""

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> Any:
            result = self.model(**dict(zip(feed, inputs, strict=True)), **settings)
            return tuple(result[name] for name in outputs)

    options: dict[str, Any] = {"dynamic_axes": dict.fromkeys(outputs, BATCH) | axes, "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes[name] for name in feed),), "external_data": False, "verbose": False}
    arguments = tuple(map(torch.from_numpy, feed.values()))
    names = {"input_names": list(feed), "output_names": list(outputs)}
    torch.onnx.export(Positional().eval(), arguments, path, dynamo=dynamo, **names, **options)


def minilm(path: Path, file: str = "onnx/model.onnx") -> Cases:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repo, file), path)
    lengths = {"b1s16": [16], "b1s128": [128], "b8s128": [128, 23, 97, 64, 12, 110, 41, 76]}
    names = ("input_ids", "attention_mask", "token_type_ids")
    return {case: texts(repo, rows, names) for case, rows in lengths.items()}


def resnet_names(depths: Sequence[int]) -> dict[str, str]:
    """The names that transformers gives to the modules of timm's ResNet, which would need torchvision to load."""
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for layer in range(3):
        parts |= {f"conv{layer + 1}": f"layer.{layer}.convolution", f"bn{layer + 1}": f"layer.{layer}.normalization"}
    names = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            for old, new in parts.items():
                names[f"layer{stage + 1}.{block}.{old}"] = f"encoder.stages.{stage}.layers.{block}.{new}"
    return names


def resnet18(path: Path) -> Cases:
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    model = hf.ResNetForImageClassification(config)
    names = {old: f"resnet.{new}" for old, new in resnet_names(config.depths).items()} | {"fc": "classifier.1"}
    weights = {}
    for key, tensor in load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).items():
        module, _, leaf = key.rpartition(".")
        weights[f"{names[module]}.{leaf}"] = tensor
    model.load_state_dict(weights)
    export(model, images(2), path, {"pixel_values": BATCH})
    return {"b1": images(1)}


def image_classifier(path: Path, repo: str, batches: list[int], dynamo: bool) -> Cases:
    model = hf.AutoModelForImageClassification.from_pretrained(repo)
    export(model, images(2), path, {"pixel_values": BATCH}, dynamo=dynamo)
    return {f"b{batch}": images(batch) for batch in batches}


def distilbert(path: Path) -> Cases:
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    names = ("input_ids", "attention_mask")
    model = hf.AutoModelForSequenceClassification.from_pretrained(repo)
    export(model, texts(repo, [24, 9], names), path, dict.fromkeys(names, SEQUENCE), dynamo=True)
    return {"b1s128": texts(repo, [128], names)}


class CachingDecoder(torch.nn.Module):
    """A language model whose key-value cache goes in and out as tensors, under the names that Optimum uses."""

    def __init__(self, model: hf.PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.entries = [
            f"{layer}.{part}" for layer in range(model.config.num_hidden_layers) for part in ("key", "value")
        ]

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        past = [inputs.pop(f"past_key_values.{entry}") for entry in self.entries]
        cache = hf.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values  # Not their traced copies.
        logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return {"logits": logits} | {f"present.{e}": t for e, t in zip(self.entries, present, strict=True)}


def distilgpt2(path: Path) -> Cases:
    repo = "distilbert/distilgpt2"
    decoder = CachingDecoder(hf.AutoModelForCausalLM.from_pretrained(repo, attn_implementation="eager")).eval()
    tokens = hf.AutoTokenizer.from_pretrained(repo)(passage(), return_tensors="np")["input_ids"].astype(np.int64)
    config = decoder.model.config
    past = [f"past_key_values.{entry}" for entry in decoder.entries]
    present = [f"present.{entry}" for entry in decoder.entries]

    def step(start: int, stop: int) -> Feed:
        cache = [np.zeros((1, config.n_head, 0, config.n_embd // config.n_head), np.float32)] * len(past)
        if start:
            before = decoder(**{name: torch.from_numpy(array) for name, array in step(0, start).items()})
            cache = [before[name].detach().numpy() for name in present]
        return {
            "input_ids": tokens[:, start:stop],
            "attention_mask": np.ones((1, stop), np.int64),
            "position_ids": np.arange(start, stop, dtype=np.int64)[None],
        } | dict(zip(past, cache, strict=True))

    axes = dict.fromkeys(("input_ids", "position_ids", "logits"), SEQUENCE) | {"attention_mask": BATCH | {1: "total"}}
    axes |= dict.fromkeys(past, BATCH | {2: "past"}) | dict.fromkeys(present, BATCH | {2: "total"})
    export(decoder, step(5, 8), path, axes, outputs=["logits", *present])
    return {"prompt32": step(0, 32), "token65": step(64, 65)}


def whisper(path: Path) -> Cases:
    """Encoder and decoder in one graph, which scores a transcript of 30 seconds of sound."""
    repo = "openai/whisper-tiny"
    processor = hf.AutoProcessor.from_pretrained(repo)
    features = processor.feature_extractor(sound(30), sampling_rate=SAMPLE_RATE, return_tensors="np")
    tokens = processor.tokenizer(passage(), return_tensors="np")["input_ids"][:, :16].astype(np.int64)
    feed = {"input_features": features["input_features"], "decoder_input_ids": tokens}
    model = hf.WhisperForConditionalGeneration.from_pretrained(repo, attn_implementation="eager")
    axes = {"input_features": BATCH, "decoder_input_ids": SEQUENCE, "logits": SEQUENCE}
    export(model, feed, path, axes)
    return {"30s": feed}


def detr(path: Path) -> Cases:
    repo = "facebook/detr-resnet-50"
    backbone = hf.ResNetConfig(out_features=["stage4"])
    config = hf.DetrConfig(backbone_config=backbone, num_labels=91)
    names, prefix = resnet_names(backbone.depths), "model.backbone.conv_encoder.model."
    weights = {}
    for key, tensor in load_file(hf_hub_download(repo, "model.safetensors")).items():
        module, _, leaf = key.removeprefix(prefix).rpartition(".")
        weights[f"{prefix}{names[module]}.{leaf}" if key.startswith(prefix) else key] = tensor
    model, loaded = hf.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if loaded["missing_keys"]:
        raise RuntimeError(f"{repo} has no weights for {sorted(loaded['missing_keys'])[:3]}")
    axes = {"pixel_values": BATCH | {2: "height", 3: "width"}}
    export(model, images(2), path, axes, outputs=["logits", "pred_boxes"])
    return {"320x416": images(1, 320, 416)}


def piper(path: Path) -> Cases:
    """Text to speech, with both of its noise scales at zero so that the sound can be compared."""
    repo, file = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(hf_hub_download(repo, file), path)
    codes = json.loads(Path(hf_hub_download(repo, f"{file}.json")).read_bytes())["phoneme_id_map"]
    phonemes = "_".join("^hɛvi ɹeɪn kloʊzd ðə ɹoʊd.$")  # noqa: RUF001
    ids = np.array([[code for phoneme in phonemes for code in codes[phoneme]]], np.int64)
    lengths = np.array([ids.size], np.int64)
    return {"phrase": {"input": ids, "input_lengths": lengths, "scales": np.array([0, 1, 0], np.float32)}}


def mobilenet(path: Path) -> Cases:
    """MobileNetV2 with random weights."""
    torch.manual_seed(0)
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000, tf_padding=False))
    with torch.no_grad():  # Without real statistics the activations would shrink to nothing, layer by layer.
        torch.optim.swa_utils.update_bn([torch.from_numpy(images(8)["pixel_values"])], model)
    export(model, images(2), path, {"pixel_values": BATCH})
    return {"b1": images(1)}


def wav2vec2(path: Path) -> Cases:
    wave = sound(2)
    feed = {"input_values": ((wave - wave.mean()) / wave.std())[None]}
    model = hf.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    export(model, feed, path, {"input_values": BATCH | {1: "samples"}, "logits": BATCH | {1: "frames"}})
    return {"2s": feed}


def dinov2(path: Path) -> Cases:
    model = hf.AutoModel.from_pretrained("facebook/dinov2-small")
    outputs = ["last_hidden_state", "pooler_output"]
    export(model, images(2), path, {"pixel_values": BATCH}, outputs=outputs, dynamo=True)
    return {"b1": images(1)}


def genai_decoder(path: Path, repo: str, precision: str) -> Cases:
    """The rest of the folder is put beside `path`."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-c", HF_HUB_CACHE]
        options = ["-m", repo, "-o", folder, "-p", precision, "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *options], check=True, stdout=subprocess.DEVNULL)
        for file in Path(folder).iterdir():
            file.replace(path if file.name == "model.onnx" else path.with_name(file.name))
    return {}


def copy_files(repo: str, names: Sequence[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(hf_hub_download(repo, name), folder / name)


TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "config.json")


def embedder(path: Path) -> Cases:
    pooling_files = ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json")
    copy_files("sentence-transformers/all-MiniLM-L6-v2", pooling_files, path.parent)
    copy_files("Xenova/all-MiniLM-L6-v2", TOKENIZER_FILES, path.parent)
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return {}


def reranker(path: Path) -> Cases:
    repo, names = "cross-encoder/ms-marco-MiniLM-L6-v2", ("input_ids", "attention_mask", "token_type_ids")
    copy_files(repo, TOKENIZER_FILES, path.parent)
    model = hf.AutoModelForSequenceClassification.from_pretrained(repo)
    export(model, texts(repo, [24, 9], names), path, dict.fromkeys(names, SEQUENCE))
    return {}


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

RECIPES: dict[str, Callable[[Path], Cases]] = {
    "resnet18": resnet18,
    "resnet50": partial(image_classifier, repo="microsoft/resnet-50", batches=[1, 8], dynamo=True),
    "distilbert": distilbert,
    "minilm": minilm,
    "vit": partial(image_classifier, repo="google/vit-base-patch16-224", batches=[1], dynamo=False),
    "minilm-int8": partial(minilm, file="onnx/model_quantized.onnx"),
    "distilgpt2": distilgpt2,
    "whisper-tiny": whisper,
    "detr": detr,
    "piper": piper,
    "mobilenet": mobilenet,
    "wav2vec2": wav2vec2,
    "dinov2-small": dinov2,
    "minilm-embedder": embedder,
    "minilm-reranker": reranker,
    "smollm2-int4": partial(genai_decoder, repo=SMOLLM2, precision="int4"),
    "smollm2-float32": partial(genai_decoder, repo=SMOLLM2, precision="fp32"),
    **seeded.RECIPES,
}
