"""The files that a model on disk reads. Only its own file is opened, and its weights are skipped."""

import os
from pathlib import Path

import onnx

from foxfire.graph.loader import open_model
from foxfire.graph.protobuf.storage import check_location
from foxfire.graph.protobuf.stored import stored_tensors
from foxfire.graph.tensors import ABSENT_PREFIX, text


def data_locations(path: str | os.PathLike[str]) -> list[str]:
    """The external data files that a model names, relative to its folder, each once. They need not exist."""
    proto, _ = open_model(path, weights=False)
    locations: dict[str, None] = {}
    for _, tensor, _ in stored_tensors(proto):
        location = {entry.key: text(entry.value) for entry in tensor.external_data}.get("location", "")
        if tensor.data_location == onnx.TensorProto.EXTERNAL and not location.startswith(ABSENT_PREFIX):
            check_location(location)
            locations[location] = None
    return list(locations)


def model_files(path: str | os.PathLike[str]) -> list[Path]:
    """The model's own file, and then its data files. Links are not resolved."""
    model = Path(path)
    return list(dict.fromkeys([model, *(model.parent / location for location in data_locations(model))]))
