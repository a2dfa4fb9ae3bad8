"""One version of a model, from its files to an executor that is ready and warm."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

from foxfire.cache.sources import ModelSource, model_source
from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.graph.outline import outline
from foxfire.host.manager import Batching, HostManager, Network
from foxfire.host.running.run import RunTarget
from foxfire.state import Carried
from foxfire_proto.open_inference import messages
from foxfire_server.checking import divergence
from foxfire_server.checking.samples import sample_inputs
from foxfire_server.door.logs import log
from foxfire_server.repository import completion, sequencing
from foxfire_server.repository.config import Config, Kind
from foxfire_server.repository.executors import wiring
from foxfire_server.repository.executors.ensemble import EnsembleExecutor
from foxfire_server.repository.executors.network import NetworkExecutor
from foxfire_server.repository.executors.python.executor import PythonExecutor
from foxfire_server.repository.executors.python.instance import Instance
from foxfire_server.repository.executors.python.wire import OtherModels
from foxfire_server.repository.executors.sequences import SequenceExecutor
from foxfire_server.repository.layout import Root
from foxfire_server.repository.queueing import Queueing
from foxfire_server.repository.recipes import Recipe
from foxfire_server.repository.served import Executor, RequestOptions, ServedModel
from foxfire_server.repository.signature import Signature
from foxfire_server.repository.text import TextLoader
from foxfire_server.repository.warm_up import warm_up_inputs
from foxfire_server.settings import ServerSettings

WARM_UP_SECONDS = 20
MAX_INSTANCES = 64
_MAX_WARM_UP_RUNS = 100
_WARM_UP_PRIORITY = 1 << 64  # After that of any request.
_PLATFORM_AND_BACKEND = {
    Kind.ONNX: ("onnxruntime_onnx", "onnxruntime"),
    Kind.PYTHON: ("", "python"),
    Kind.ENSEMBLE: ("ensemble", ""),
}


class Models(OtherModels, Protocol):
    """What a model needs of its repository."""

    def hold(self, name: str, version: str) -> ServedModel: ...

    def let_go(self, model: ServedModel) -> None: ...

    def root_at(self, source: Path) -> Root | None: ...

    def hide_warm_up(self, target: RunTarget) -> None: ...


def build(host: HostManager, recipe: Recipe, settings: ServerSettings, models: Models) -> ServedModel:
    if recipe.kind is Kind.ENSEMBLE:
        return _build_ensemble(host, recipe, models)
    if recipe.kind is Kind.PYTHON:
        return _build_python_step(host, recipe, settings, models)
    return _build_network(host, recipe, settings, models)


def _build_network(host: HostManager, recipe: Recipe, settings: ServerSettings, models: Models) -> ServedModel:
    model = model_source(recipe.source)  # An upload is bytes, so it never reaches the cache.
    function = model.fact(outline)
    signature, queueing = recipe.check(model), Queueing(recipe.config)
    controls, carried = sequencing.Controls(recipe.config, function), recipe.carried_pairs(function)
    batching = Batching(signature.max_rows or Batching.max_batch_size, queueing.max_delay)
    add = partial(
        host.add,
        name=recipe.name,
        batching=batching,
        carried=carried,
        max_queue=queueing.max_queue(settings.max_queue),
    )
    if isinstance(recipe.source, Path) and not recipe.config.HasField("sequence_batching"):
        loader = TextLoader(host, recipe.name, recipe.source, models.root_at(recipe.source), settings)
        network, text = loader.load(model, add, batching.max_batch_size)
    else:
        network, text = add(model), None
    plain = NetworkExecutor(network, queueing, text.decoder if text else None)
    with _on_failure(plain.release):
        models.hide_warm_up(network)
        _warm_up(recipe, signature, model, _Rehearsal(network, controls, carried), settings.verify)
    if recipe.config.WhichOneof("scheduling_choice") and not network.report.batchable:
        log("batching is off", logging.WARNING, model=recipe.name, reason=network.report.batching_reason)
    if needed := [each.name for each in recipe.config.input if each.optional and signature.inputs[each.name].required]:
        reason = f"the model has no default for {needed[0]!r}"
        log("configuration fields ignored", logging.WARNING, model=recipe.name, fields="input.optional", reason=reason)
    executor = _with_sequences(plain, recipe, controls)
    config = _reported_config(recipe, signature, network.report.batchable)
    return ServedModel(recipe.name, str(recipe.version), executor, signature, config, queueing, text)


def _build_python_step(host: HostManager, recipe: Recipe, settings: ServerSettings, models: Models) -> ServedModel:
    if not settings.allow_python_models:
        message = "a Python step runs code from the repository; start the server with --allow-python-models"
        raise FoxfireError(Status.UNSUPPORTED_PROPERTY, message)
    count = sum(max(group.count, 1) for group in recipe.config.instance_group) or 1
    if count > MAX_INSTANCES:
        raise FoxfireError(Status.INVALID_PROPERTY, f"instance_group asks for {count}; the limit is {MAX_INSTANCES}")
    recipe.check_source()
    with contextlib.ExitStack() as undo:
        instances = []
        for index in range(count):
            instances.append(Instance(recipe, index, models))
            undo.callback(instances[-1].process.stop)
        recipe = instances[0].completed_recipe()
        signature, queueing = recipe.describe(), Queueing(recipe.config)
        if not signature.inputs and not signature.outputs:
            message = "a Python step needs its inputs and outputs, in config.pbtxt or from auto_complete_config"
            raise FoxfireError(Status.INVALID_PROPERTY, message)
        for instance in instances:
            instance.initialize(recipe)
        python = PythonExecutor(host, recipe, instances, queueing, queueing.max_queue(settings.max_queue))
        undo.pop_all()
    controls = sequencing.Controls(recipe.config)
    executor = _with_sequences(python, recipe, controls)
    options = RequestOptions(sequence=None if executor is python else controls.warm_up_mark())
    with _on_failure(executor.release):
        models.hide_warm_up(python)
        _run_samples(
            recipe, signature, lambda feed: executor.submit(feed, list(signature.outputs), options, wait=True).result()
        )
    config = _reported_config(recipe, signature, batchable=False)
    return ServedModel(recipe.name, str(recipe.version), executor, signature, config, queueing)


def _build_ensemble(host: HostManager, recipe: Recipe, models: Models) -> ServedModel:
    signature, steps = recipe.describe(), wiring.read_steps(recipe.config)
    with contextlib.ExitStack() as held:
        members = []
        for step in steps:
            try:
                members.append(models.hold(step.model, step.version))
            except FoxfireError as error:
                raise FoxfireError(Status.INVALID_MODEL, f"{step}: {error.message}") from None
            held.callback(models.let_go, members[-1])
        wiring.check_members(signature, steps, [member.signature for member in members])
        executor = EnsembleExecutor(host, recipe.name, signature, steps, members, held.pop_all().close)
    config = _reported_config(recipe, signature, batchable=False)
    return ServedModel(recipe.name, str(recipe.version), executor, signature, config, Queueing(recipe.config))


@contextlib.contextmanager
def _on_failure(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise


def _with_sequences(
    executor: NetworkExecutor | PythonExecutor, recipe: Recipe, controls: sequencing.Controls
) -> Executor:
    has_sequences = recipe.config.HasField("sequence_batching")
    return SequenceExecutor(executor, recipe.config, controls) if has_sequences else executor


def _reported_config(recipe: Recipe, signature: Signature, batchable: bool) -> Config:
    config = messages.ModelConfig()
    config.CopyFrom(recipe.config)
    config.name = recipe.name
    config.platform, config.backend = _PLATFORM_AND_BACKEND[recipe.kind]
    config.max_batch_size = (signature.max_rows or Batching.max_batch_size) if signature.batched else 0
    if config.HasField("sequence_batching"):
        config.sequence_batching.max_sequence_idle_microseconds = sequencing.idle_microseconds(config)
    elif signature.batched and batchable:
        config.dynamic_batching.SetInParent()
    if config.version_policy.WhichOneof("policy_choice") is None:
        config.version_policy.latest.num_versions = 1
    for step in config.ensemble_scheduling.step:
        step.model_version = step.model_version if step.HasField("model_version") else -1
    completion.complete(config, signature)
    return config


def _run_samples(
    recipe: Recipe, signature: Signature, run: Callable[[Mapping[str, Value]], object]
) -> dict[str, Value] | None:
    """Those of `model_warmup`. The inputs of the last come back."""
    feed: dict[str, Value] | None = None
    for sample in recipe.config.model_warmup:
        try:
            feed = dict(warm_up_inputs(sample, signature, recipe.folder))
            for _ in range(min(sample.count or 1, _MAX_WARM_UP_RUNS)):
                run(feed)
        except FoxfireError as error:
            raise error.within(f"model_warmup {sample.name!r}") from None
    return feed


class _Rehearsal:
    """Runs a network before it is served. If it has sequences, each run is one of its own."""

    def __init__(self, network: Network, controls: sequencing.Controls, carried: list[Carried]) -> None:
        self._network, self._controls, self._carried = network, controls.for_warm_up(), carried
        self.is_rounded = bool(network.report.rounded_nodes)

    def graph_inputs(self, feed: Mapping[str, Value]) -> dict[str, Value]:
        return {**feed, **self._controls, **{pair.input: pair.initial for pair in self._carried}}

    def run(self, feed: Mapping[str, Value], timeout: float | None = None) -> dict[str, Value]:
        """The graph's outputs, its new state among them."""
        network, states = self._network, {pair.input for pair in self._carried}
        inputs = {name: value for name, value in self.graph_inputs(feed).items() if name not in states}
        sequence = network.open_sequence() if states else None
        try:
            run = network.prepare(inputs, priority=_WARM_UP_PRIORITY, timeout=timeout, sequence=sequence)
            run.batch_key, run.goes_alone = None, True  # No other request can come yet, so it must not wait for one.
            outputs, state = network.execute(run), sequence.read() if sequence else {}
        finally:
            if sequence:
                network.close_sequence(sequence)
        return outputs | {pair.output: state[pair.input] for pair in self._carried}


def _warm_up(recipe: Recipe, signature: Signature, model: ModelSource, rehearsal: _Rehearsal, verify: bool) -> None:
    feed = _run_samples(recipe, signature, rehearsal.run)
    if feed is None:
        try:
            feed = model.fact(sample_inputs, _fixed_shapes(signature))
            rehearsal.run(feed, timeout=WARM_UP_SECONDS)
        except FoxfireError as error:
            # The inputs were a guess, so this says nothing against the model.
            if verify:
                raise error.within("--verify needs a model_warmup in config.pbtxt; made-up inputs failed") from None
            log("warm-up skipped", logging.WARNING, model=recipe.name, reason=error.message)
    if verify and feed is not None:
        divergence.verify(model.value, rehearsal.graph_inputs(feed), rehearsal.run(feed), rehearsal.is_rounded)
        log("verified", model=recipe.name, version=recipe.version)


def _fixed_shapes(signature: Signature) -> dict[str, tuple[int, ...]]:
    """The inputs whose shape for one row is known, perhaps only from config.pbtxt."""
    shapes = {}
    for tensor in signature.inputs.values():
        shape = tensor.inner_shape
        if tensor.required and shape is not None and -1 not in shape[signature.batched :]:
            shapes[tensor.name] = tuple(map(abs, shape))
    return shapes
