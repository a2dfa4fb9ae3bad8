"""The models of the benchmarks and of tests/models, cached outside the checkout.

The cache is $FOXFIRE_MODELS_DIR, or ~/.cache/foxfire/models. It holds NAME/model.onnx and one NAME/CASE.npz for
each set of inputs. `python -m benchmarks.models` fills it.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foxfire.dtypes import Array

Feed = dict[str, Array]
Cases = dict[str, Feed]


@dataclass(frozen=True)
class Model:
    """`cases` are the inputs that are timed, each with its target: ONNX Runtime's time over Foxfire's.

    Answers are checked against ONNX Runtime's or, for a model that `magnifies_rounding`, against those in float64.
    A model with a `source` is made from that one's file.
    """

    name: str
    group: str
    cases: Mapping[str, float | None]
    tolerance: float = 1e-4
    magnifies_rounding: bool = False
    source: str = ""

    @property
    def file(self) -> Path:
        """Where the model belongs, whether or not it has been built."""
        cache = os.environ.get("FOXFIRE_MODELS_DIR") or Path.home() / ".cache/foxfire/models"
        return Path(cache, self.name, "model.onnx")

    @property
    def path(self) -> Path:
        if not self.file.exists():
            raise FileNotFoundError(f"{self.file} is missing; build it with: python -m benchmarks.models {self.name}")
        return self.file

    def feed(self, case: str) -> Feed:
        with np.load(self.path.with_name(f"{case}.npz")) as arrays:
            return {name: each.astype(object) if each.dtype.kind == "U" else each for name, each in arrays.items()}


# The least geometric mean of each group. Nothing is tuned on, or profiled with, the two held-out groups.
GROUPS = {"core": 1.15, "families": 1.0, "held-out": 1.0, "wide": 1.35, "wide-held-out": 1.35, "tabular": 1.0}
# Those that CI builds, and that the tests check.
TESTED_GROUPS = ("core", "families", "wide", "wide-held-out", "tabular")

# As for minilm-int8 below; and float16 has three digits.
_OF_8_BITS, _OF_FLOAT16 = 0.1, 1e-2


def _wide(names: str, group: str = "wide", tolerance: float = 1e-4, source: str = "") -> list[Model]:
    return [Model(name, group, {"b1": 0.9}, tolerance, source=source) for name in names.split()]


def _tabular(names: str) -> list[Model]:
    """Only their mean has a target."""
    return [Model(name, "tabular", dict.fromkeys(("r1", "r1000"))) for name in names.split()]


MODELS = {
    model.name: model
    for model in (
        Model("resnet18", "core", {"b1": 1.4}),
        Model("resnet50", "core", {"b1": 1.15, "b8": 1.15}),
        Model("distilbert", "core", {"b1s128": 1.1}),
        Model("minilm", "core", {"b1s16": 1.0, "b1s128": 1.0, "b8s128": 1.0}),
        Model("vit", "core", {"b1": 1.0}),
        # It rounds its activations to 8 bits, so a last-bit difference in a float can move one by a whole step.
        Model("minilm-int8", "core", {"b1s128": 1.0}, tolerance=0.1),
        Model("distilgpt2", "families", {"prompt32": 0.7, "token65": 0.7}),
        Model("whisper-tiny", "families", {"30s": 0.7}),
        Model("detr", "families", {"320x416": 0.7}),
        # ONNX Runtime's own answer is up to 1e-4 from the true one.
        Model("piper", "families", {"phrase": 0.7}, magnifies_rounding=True),
        Model("mobilenet", "families", {"b1": 0.7}),
        Model("wav2vec2", "held-out", {"2s": 0.7}),
        Model("dinov2-small", "held-out", {"b1": 0.7}),
        *_wide("bit mobilenet-v2 mobilenet-v3 convnext regnet efficientnet unet swin deberta sampler voice-detector"),
        *_wide("yolo"),
        *_wide("yolo-suppressed", source="yolo"),
        *_wide("yolo-float16", tolerance=_OF_FLOAT16, source="yolo"),
        *_wide("yolo-qdq yolo-qlinear", tolerance=_OF_8_BITS, source="yolo"),
        *_wide("mobilenet-qdq mobilenet-qlinear", tolerance=_OF_8_BITS, source="mobilenet-v2"),
        *_wide("segformer mobilevit convnext-v2 shufflenet restyler conformer", "wide-held-out"),
        *_wide("shufflenet-qdq", "wide-held-out", _OF_8_BITS, source="shufflenet"),
        *_wide("regnet-qlinear", "wide-held-out", _OF_8_BITS, source="regnet"),
        *_tabular("logistic one-hot-ridge mixed-columns svc svr perceptron random-forest tf-idf xgboost lightgbm"),
    )
}

# Whole folders as onnxruntime-genai's builder writes them, with tokenizer, chat template and genai_config.json.
DECODERS = {name: Model(name, "decoders", {}) for name in ("smollm2-int4", "smollm2-float32")}
# Whole folders too, with the tokenizer and what says how to pool or score.
ENCODERS = {name: Model(name, "encoders", {}) for name in ("minilm-embedder", "minilm-reranker")}
