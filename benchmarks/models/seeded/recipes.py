"""How each network of the wide set is exported. They have their families' widths, and often fewer layers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers as hf
from onnx import compose, helper

from benchmarks.models import Cases, Feed
from benchmarks.models.inputs import SAMPLE_RATE, images, sound
from benchmarks.models.seeded import derived, sounds
from benchmarks.models.seeded import images as networks


class _Logits(torch.nn.Module):
    def __init__(self, architecture: str, **settings: Any) -> None:
        super().__init__()
        kind = getattr(hf, architecture)
        self.model = kind(kind.config_class(**{"num_labels": 1000} | settings))

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).logits


def with_seeded_weights(make: Callable[[], torch.nn.Module], sample: Feed) -> torch.nn.Module:
    """With what training would leave: biases and gains that all differ, and true statistics."""
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.squeeze().ndim <= 1:
                parameter += 0.1 * torch.randn_like(parameter)
        for norm in model.eval().modules():
            if isinstance(norm, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
                norm.train().momentum = 1.0
                norm.weight.uniform_(0.5, 1)
                norm.bias.uniform_(0, 1)  # Centred on a ReLU's corner, each layer would magnify rounding.
        model(*map(torch.from_numpy, sample.values()))
    return model.eval()


def export(path: Path, make: Callable[[], torch.nn.Module], feed: Feed, free: str = "b", dynamo: bool = False) -> Cases:
    """`free` has a letter for each axis of the inputs: its name, or "." if it is fixed."""
    model = with_seeded_weights(make, feed)
    arguments = tuple(map(torch.from_numpy, feed.values()))
    with torch.no_grad():
        results = model(*arguments)
    outputs = [f"output{index}" for index in range(len(results) if isinstance(results, tuple) else 1)]
    axes = {name: {axis: letter for axis, letter in enumerate(free) if letter != "."} for name in feed}
    options: dict[str, Any] = {"dynamic_axes": axes, "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": tuple(axes.values()) if free else None, "external_data": False, "verbose": False}
    torch.onnx.export(model, arguments, path, dynamo=dynamo, input_names=list(feed), output_names=outputs, **options)
    return {"b1": feed}


def vision(make: Callable[[], torch.nn.Module], side: int = 224, **options: Any) -> Callable[[Path], Cases]:
    return lambda path: export(path, make, images(1, side, side), **options)


def classifier(family: str, **settings: Any) -> Callable[[], torch.nn.Module]:
    return partial(_Logits, f"{family}ForImageClassification", **settings)


def deberta(path: Path) -> Cases:
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "num_hidden_layers": 3}
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    relative |= {"norm_rel_ebd": "layer_norm", "share_att_key": True, "position_biased_input": False}
    make = partial(_Logits, "DebertaV2ForTokenClassification", vocab_size=2000, num_labels=9, **sizes, **relative)
    tokens = np.random.default_rng(0).integers(1, 2000, (1, 64))
    return export(path, make, {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}, "bs")


def voice_detector(path: Path) -> Cases:
    """As Silero's: an If chooses the network for the rate of sampling."""
    feed = {"frame": sound(1)[None, 4000:4576], "state": np.random.default_rng(0).random((2, 1, 128), np.float32)}
    branches = {}
    for name, window in ("then_branch", 256), ("else_branch", 128):
        export(path, partial(sounds.FrameScorer, window), feed | {"frame": feed["frame"][:, : window * 9 // 4]}, ".")
        model = onnx.load(path)
        branches[name] = compose.add_prefix_graph(model.graph, f"{name}/", rename_inputs=False)
        del branches[name].input[:]
    graph = onnx.parser.parse_graph(
        "detect (float[1, samples] frame, float[2, 1, 128] state, int64 rate) => (float[1, 1] speech, "
        f"float[2, 1, 128] next) {{ high = Constant<value = int64 {{{SAMPLE_RATE}}}>() is_high = Equal(rate, high) }}"
    )
    graph.node.append(helper.make_node("If", ["is_high"], ["speech", "next"], **branches))  # type: ignore[arg-type]
    model.graph.CopyFrom(graph)
    onnx.save(model, path)
    return {"b1": feed | {"rate": np.array(SAMPLE_RATE)}}


_SHALLOW = [1, 1, 2, 1]
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 0.5, "hidden_dim": 1280, "image_size": 224}
_NARROW = {"hidden_sizes": [48, 104, 208, 440], "groups_width": 8, "depths": [1, 2, 3, 2]}

RECIPES: dict[str, Callable[[Path], Cases]] = {
    "bit": vision(classifier("Bit", depths=_SHALLOW, hidden_sizes=[128, 256, 512, 1024], global_padding="SAME")),
    "mobilenet-v2": vision(classifier("MobileNetV2")),
    "mobilenet-v3": vision(networks.mobilenet_v3, free="", dynamo=True),
    "convnext": vision(classifier("ConvNext", depths=_SHALLOW, hidden_sizes=[48, 96, 192, 384])),
    "regnet": vision(classifier("RegNet", **_NARROW)),
    "efficientnet": vision(classifier("EfficientNet", **_B0)),
    "unet": vision(networks.UNet, 128, free="b.hw"),
    "swin": vision(classifier("Swin", depths=[2, 2], num_heads=[2, 4], embed_dim=64), free=""),
    "deberta": deberta,
    "sampler": vision(networks.Sampler, 256, free="", dynamo=True),
    "voice-detector": voice_detector,
    "yolo": vision(networks.Detector, 320, free=""),
    "yolo-suppressed": derived.with_suppression,
    "yolo-float16": derived.in_float16,
    "yolo-qdq": partial(derived.quantized, form="QDQ", activations="QInt8", per_channel=False),
    "yolo-qlinear": partial(derived.quantized, form="QOperator", activations="QUInt8", per_channel=True),
    "mobilenet-qdq": partial(derived.quantized, form="QDQ", activations="QUInt8", per_channel=True),
    "mobilenet-qlinear": partial(derived.quantized, form="QOperator", activations="QUInt8", per_channel=False),
    "segformer": vision(partial(_Logits, "SegformerForSemanticSegmentation", depths=[1] * 4, num_labels=19), 256),
    "mobilevit": vision(classifier("MobileViT", hidden_sizes=[64, 80, 96], expand_ratio=2.0), 256, free=""),
    "convnext-v2": vision(
        classifier("ConvNextV2", depths=_SHALLOW, hidden_sizes=[40, 80, 160, 320]), free="", dynamo=True
    ),
    "shufflenet": vision(networks.shufflenet),
    "restyler": vision(networks.restyler, 128, free="", dynamo=True),
    "conformer": lambda path: export(path, sounds.Conformer, {"samples": sound(3)[None]}),
    "shufflenet-qdq": partial(derived.quantized, form="QDQ", activations="QUInt8", per_channel=True),
    "regnet-qlinear": partial(derived.quantized, form="QOperator", activations="QUInt8", per_channel=True),
}
