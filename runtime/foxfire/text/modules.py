"""The steps that a sentence-transformers model lists in modules.json after its pooling."""

import json
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import TypeAlias

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module
from foxfire.text.files import CONFIG, MODULE_WEIGHTS, MODULES, JsonObject, TextFiles, bad_file

VectorMap: TypeAlias = Callable[[Array], Array]

_ACTIVATIONS: dict[str, VectorMap] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "GELU": lambda x: x * import_module("scipy.special").ndtr(x),
}
_WEIGHT_TYPES = {"F64": 11, "F32": 1, "F16": 10, "BF16": 16}  # ONNX's codes for them.
_POOLED = "sentence_embedding"


def normalized(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def activation(name: str, file: str) -> VectorMap:
    """`name` is that of a PyTorch class."""
    if (found := _ACTIVATIONS.get(name.rpartition(".")[2])) is None:
        raise bad_file(file, f"the activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
    return found


def read_step(files: TextFiles, kind: str, folder: PurePosixPath) -> VectorMap:
    """A module that follows the pooling."""
    if kind == "Normalize":
        return normalized
    if kind not in ("Dense", "LayerNorm"):
        raise bad_file(MODULES, f"the module {kind!r} is not supported; export it as part of the graph")
    if files.find(str(folder / CONFIG)) is None:
        raise bad_file(MODULES, f"it names a {kind} module, whose {folder / CONFIG} is missing")
    config, weights = files.settings(str(folder / CONFIG)), _Weights(files, str(folder / MODULE_WEIGHTS))
    if any(config.get(key) not in (None, _POOLED) for key in ("module_input_name", "module_output_name")):
        raise bad_file(config.name, f"only a module that maps the {_POOLED} is supported")
    return _dense(config, weights) if kind == "Dense" else _layer_norm(weights)


def _dense(config: JsonObject, weights: "_Weights") -> VectorMap:
    matrix = weights["linear.weight"]
    bias = 0 if config.typed("bias", bool) is False else weights["linear.bias"]
    activate = activation(config.typed("activation_function", str) or "Tanh", config.name)
    shortcut = None
    if config.typed("use_residual", bool):
        is_square = matrix.shape[0] == matrix.shape[1]
        shortcut = np.eye(len(matrix), dtype=np.float32) if is_square else weights["residual.weight"]

    def dense(vectors: Array) -> Array:
        if vectors.shape[1:] != matrix.shape[1:]:
            raise bad_file(config.name, f"it takes {matrix.shape[-1]} numbers, but the model gives {vectors.shape[1]}")
        result = activate(vectors @ matrix.T + bias)
        return result if shortcut is None else result + vectors @ shortcut.T

    return dense


def _layer_norm(weights: "_Weights") -> VectorMap:
    scale, bias = weights["norm.weight"], weights["norm.bias"]
    return lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


class _Weights:
    """A safetensors file: the size of a JSON header, the header, and the tensors' bytes."""

    def __init__(self, files: TextFiles, name: str) -> None:
        if (path := files.find(name)) is None:
            raise FoxfireError(Status.INVALID_MODEL, f"{name} is missing; weights in a PyTorch pickle are not read")
        self._name, self._path = name, path

    def __getitem__(self, key: str) -> Array:
        try:
            data = self._path.read_bytes()
            start = 8 + int.from_bytes(data[:8], "little")
            entry = json.loads(data[8:start])[key]
            first, last = entry["data_offsets"]
            values = np.frombuffer(data[start + first : start + last], numpy_type(_WEIGHT_TYPES[entry["dtype"]]))
            return values.reshape(entry["shape"]).astype(np.float32)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise bad_file(self._name, f"cannot read {key!r}: {type(error).__name__}: {error}") from None
