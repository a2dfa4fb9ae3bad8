"""One version of a model, from its file to a network that is compiled and warm."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError
from foxfire.graph.function import Function
from foxfire.graph.loader import load
from foxfire.host.manager import Batching, HostManager, Network
from foxfire_proto.open_inference import messages
from foxfire_server.checking import divergence
from foxfire_server.checking.samples import sample_inputs
from foxfire_server.door.logs import log
from foxfire_server.door.statistics import Statistics
from foxfire_server.repository import completion
from foxfire_server.repository.config import Config
from foxfire_server.repository.queueing import Queueing
from foxfire_server.repository.recipes import Recipe
from foxfire_server.repository.signature import Signature
from foxfire_server.repository.warm_up import warm_up_inputs
from foxfire_server.settings import ServerSettings

WARM_UP_SECONDS = 20
_MAX_WARM_UP_RUNS = 100


@dataclass(eq=False)
class ServedModel:
    """`config` is as the ModelConfig call reports it. The repository's lock guards `users`."""

    name: str
    version: str
    network: Network
    signature: Signature
    config: Config
    queueing: Queueing
    statistics: Statistics = field(default_factory=Statistics)
    users: int = 0


def build(
    host: HostManager, recipe: Recipe, settings: ServerSettings, on_added: Callable[[Network], None]
) -> ServedModel:
    function = load(recipe.source)
    signature = recipe.check(function)
    queueing = Queueing(recipe.config.dynamic_batching)
    batching = Batching(signature.max_rows or Batching.max_batch_size, queueing.max_delay)
    network = host.add(function, name=recipe.name, batching=batching, max_queue=queueing.max_queue(settings.max_queue))
    try:
        on_added(network)
        _warm_up(recipe, signature, function, network, settings.verify)
    except BaseException:
        network.release()
        raise
    if recipe.config.HasField("dynamic_batching") and not network.report.batchable:
        log("batching is off", logging.WARNING, model=recipe.name, reason=network.report.batching_reason)
    if needed := [each.name for each in recipe.config.input if each.optional and signature.inputs[each.name].required]:
        reason = f"the model has no default for {needed[0]!r}"
        log("configuration fields ignored", logging.WARNING, model=recipe.name, fields="input.optional", reason=reason)
    config = _reported_config(recipe, signature, network.report.batchable)
    return ServedModel(recipe.name, str(recipe.version), network, signature, config, queueing)


def _reported_config(recipe: Recipe, signature: Signature, batchable: bool) -> Config:
    config = messages.ModelConfig()
    config.CopyFrom(recipe.config)
    config.name, config.platform, config.backend = recipe.name, "onnxruntime_onnx", "onnxruntime"
    config.max_batch_size = (signature.max_rows or Batching.max_batch_size) if signature.batched else 0
    if signature.batched and batchable:
        config.dynamic_batching.SetInParent()
    if config.version_policy.WhichOneof("policy_choice") is None:
        config.version_policy.latest.num_versions = 1
    completion.complete(config, signature)
    return config


def _warm_up(recipe: Recipe, signature: Signature, function: Function, network: Network, verify: bool) -> None:
    def run_alone(inputs: Mapping[str, Value], timeout: float | None = None) -> dict[str, Value]:
        run = network.prepare(inputs, timeout=timeout)
        run.batch_key = None  # No other request can come yet, so it must not wait for a batch.
        return network.execute(run)

    feed: dict[str, Value] | None = None
    for sample in recipe.config.model_warmup:
        try:
            feed = dict(warm_up_inputs(sample, signature, recipe.folder))
            for _ in range(min(sample.count or 1, _MAX_WARM_UP_RUNS)):
                run_alone(feed)
        except FoxfireError as error:
            raise error.within(f"model_warmup {sample.name!r}") from None
    if feed is None:
        try:
            feed = sample_inputs(function, _fixed_shapes(signature))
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
