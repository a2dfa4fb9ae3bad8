"""One version of a model, from its file to a network that is compiled and warm."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from foxfire.dtypes import Array, Value, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.graph.loader import load
from foxfire.host.manager import Batching, HostManager, Network
from foxfire_proto import codec
from foxfire_proto.open_inference import messages
from foxfire_server import divergence
from foxfire_server.door.logs import log
from foxfire_server.door.statistics import Statistics
from foxfire_server.repository import signature as signatures
from foxfire_server.repository.config import Config
from foxfire_server.repository.signature import CODES, Signature, Tensor
from foxfire_server.samples import sample_inputs

WARM_UP_SECONDS = 20
_MAX_WARM_UP_RUNS = 100
_DEFAULT_PRIORITY_LEVEL = 2  # Leaves level 1 to overtake requests that name none.


@dataclass(eq=False)
class ServedModel:
    """`config` is as the ModelConfig call reports it. The repository's lock guards `users`."""

    name: str
    version: str
    network: Network
    signature: Signature
    config: Config
    statistics: Statistics = field(default_factory=Statistics)
    users: int = 0

    def __post_init__(self) -> None:
        batching = self.config.dynamic_batching
        self.default_priority: int = batching.default_priority_level or _DEFAULT_PRIORITY_LEVEL
        self.default_queue_timeout_us: int = batching.default_queue_policy.default_timeout_microseconds
        self.waits_for_batches = batching.max_queue_delay_microseconds > 0


@dataclass(frozen=True)
class Recipe:
    """`folder` holds the files that `config` names."""

    name: str
    version: int
    source: Path | bytes
    config: Config
    folder: Path | None


def build(host: HostManager, recipe: Recipe, verify: bool, on_added: Callable[[Network], None]) -> ServedModel:
    function = load(recipe.source)
    signature = signatures.describe(function, recipe.config, recipe.folder)
    settings = recipe.config.dynamic_batching
    batching = Batching(signature.max_rows or Batching.max_batch_size, settings.max_queue_delay_microseconds / 1e6)
    max_queue = settings.default_queue_policy.max_queue_size or None
    network = host.add(function, name=recipe.name, batching=batching, max_queue=max_queue)
    try:
        on_added(network)
        _warm_up(recipe, signature, function, network, verify)
    except BaseException:
        network.release()
        raise
    if recipe.config.HasField("dynamic_batching") and not network.report.batchable:
        log("batching is off", logging.WARNING, model=recipe.name, reason=network.report.batching_reason)
    config = _reported_config(recipe, signature, network.report.batchable)
    return ServedModel(recipe.name, str(recipe.version), network, signature, config)


def _reported_config(recipe: Recipe, signature: Signature, batchable: bool) -> Config:
    config = messages.ModelConfig()
    config.CopyFrom(recipe.config)
    config.name, config.platform, config.backend = recipe.name, "onnxruntime_onnx", "onnxruntime"
    if signature.batched:
        config.max_batch_size = signature.max_rows or Batching.max_batch_size
    if signature.batched and batchable:
        config.dynamic_batching.SetInParent()
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    signatures.complete(config, signature)
    return config


def _warm_up(recipe: Recipe, signature: Signature, function: Function, network: Network, verify: bool) -> None:
    def run_alone(inputs: Mapping[str, Value], timeout: float | None = None) -> dict[str, Value]:
        run = network.prepare(inputs, timeout=timeout)
        run.batch_key = None  # No other request can come yet, so it must not wait for a batch.
        return run.execute()

    feed: dict[str, Value] | None = None
    for sample in recipe.config.model_warmup:
        try:
            feed = {name: _warm_up_input(recipe, signature, sample, name) for name in sample.inputs}
            for _ in range(min(sample.count or 1, _MAX_WARM_UP_RUNS)):
                run_alone(feed)
        except FoxfireError as error:
            raise error.within(f"model_warmup {sample.name!r}") from None
    if feed is None:
        try:
            feed = sample_inputs(function.inputs, _fixed_shapes(signature))
            run_alone(feed, timeout=WARM_UP_SECONDS)
        except FoxfireError as error:
            # The inputs were a guess, so this says nothing against the model.
            if verify:
                raise error.within("--verify needs a model_warmup in config.pbtxt; made-up inputs failed") from None
            log("warm-up skipped", logging.WARNING, model=recipe.name, reason=error.message)
    if verify and feed is not None:
        divergence.verify(function, feed, run_alone(feed))
        log("verified", model=recipe.name, version=recipe.version)


def _fixed_shapes(signature: Signature) -> dict[str, tuple[int, ...]]:
    """The inputs whose shape for one row is known, perhaps only from config.pbtxt."""
    shapes = {}
    for tensor in signature.inputs.values():
        shape = tensor.shape if tensor.model_shape is None else tensor.model_shape
        if tensor.required and shape is not None and -1 not in shape[signature.batched :]:
            shapes[tensor.name] = tuple(map(abs, shape))
    return shapes


def _warm_up_input(recipe: Recipe, signature: Signature, sample: Any, name: str) -> Array:
    tensor: Tensor | None = signature.inputs.get(name)
    if tensor is None or tensor.datatype is None:
        raise FoxfireError(Status.UNIDENTIFIED_NAME, f"the model has no tensor input {name!r}")
    entry, code = sample.inputs[name], CODES[tensor.datatype]
    dims = tuple(entry.dims)
    rows = (sample.batch_size or 1,) if signature.max_rows else ()
    codec.element_count(code, rows + dims)
    dtype = numpy_type(code)
    if entry.input_data_file and recipe.folder is not None:
        row = codec.decode(code, dims, (recipe.folder / "warmup" / entry.input_data_file).read_bytes())
    elif entry.random_data and dtype.kind == "f":
        row = np.random.default_rng(0).standard_normal(dims).astype(dtype)
    else:  # Random integers would be bad indices.
        row = np.full(dims, "" if dtype.kind == "O" else 0, dtype)
    array = np.array(np.broadcast_to(row, rows + dims), order="C")
    return array if tensor.model_shape is None else signatures.reshape(array, tensor.shape or (), tensor.model_shape)
