"""What a session tells of its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foxfire.dtypes import ValueSpec
from foxfire.forking import importing

if TYPE_CHECKING:
    import onnx

    from foxfire.graph.loader import Source

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def describe_model(
    source: Source, sizes_by_name: Mapping[str, int], sizes_by_denotation: Mapping[str, int]
) -> tuple[ModelMetadata, dict[str, dict[int, int]]]:
    """With the sizes that the options give to free dimensions, by value and axis."""
    with importing():
        from foxfire.graph.loader import open_model
        from foxfire.graph.tensors import text
    model, _ = open_model(source, weights=False)
    metadata = ModelMetadata(
        producer_name=text(model.producer_name),
        graph_name=text(model.graph.name),
        graph_description=text(model.graph.doc_string),
        domain=text(model.domain),
        description=text(model.doc_string),
        version=model.model_version if model.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={text(each.key): text(each.value) for each in model.metadata_props},
    )
    return metadata, _overridden_sizes(model, sizes_by_name, sizes_by_denotation)


def _overridden_sizes(
    model: onnx.ModelProto, by_name: Mapping[str, int], by_denotation: Mapping[str, int]
) -> dict[str, dict[int, int]]:
    sizes: dict[str, dict[int, int]] = {}
    for value in (*model.graph.input, *model.graph.output):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            size = by_name.get(dim.dim_param, by_denotation.get(dim.denotation.lower()))
            if size is not None and dim.dim_value <= 0:
                sizes.setdefault(value.name, {})[axis] = size
    return sizes


def node_arg(spec: ValueSpec, sizes: Mapping[int, int]) -> NodeArg:
    """An unknown rank reads as a scalar's, as in ONNX Runtime."""
    return NodeArg(spec.name, spec.type, [sizes.get(axis, dim) for axis, dim in enumerate(spec.shape or ())])
