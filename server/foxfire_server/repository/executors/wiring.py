"""How an ensemble's steps are connected, checked against the models that they name."""

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from foxfire.errors import FoxfireError, Status
from foxfire.host.binder import list_names
from foxfire_server.repository.config import Config
from foxfire_server.repository.executors.steps import fitted_shape
from foxfire_server.repository.recipes import Recipe
from foxfire_server.repository.signature import Shape, Signature, Tensor

_MAX_DEPTH = 32


@dataclass(frozen=True)
class EnsembleStep:
    """`inputs` and `outputs` go from the model's names to the ensemble's. An empty `version` is the latest."""

    index: int
    model: str
    version: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    after: frozenset[int] = frozenset()

    def __str__(self) -> str:
        return f"step {self.index} (model {self.model!r})"


class _End(NamedTuple):
    """One end of a connection, as its model declares it."""

    place: str
    datatype: str | None
    shape: Shape | None
    has_rows: bool


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, message)


def read_steps(config: Config) -> list[EnsembleStep]:
    """Raises unless each tensor has one source and the steps have an order."""
    steps = []
    for index, entry in enumerate(config.ensemble_scheduling.step):
        version = str(entry.model_version) if entry.HasField("model_version") and entry.model_version >= 0 else ""
        inputs, outputs = dict(sorted(entry.input_map.items())), dict(sorted(entry.output_map.items()))
        steps.append(EnsembleStep(index, entry.model_name, version, inputs, outputs))
    makers: dict[str, EnsembleStep | None] = {entry.name: None for entry in config.input}
    for step in steps:
        for name in step.outputs.values():
            if name in makers:
                other = makers[name] or "the ensemble's caller"
                raise _invalid(f"{step}: it gives the tensor {name!r}, and so does {other}")
            makers[name] = step
    for entry in config.output:
        if entry.name not in makers:
            raise _invalid(f"no step gives the output {entry.name!r}")
    for step in steps:
        if unknown := [name for name in step.inputs.values() if name not in makers]:
            raise _invalid(f"{step}: it reads {unknown[0]!r}, which is neither an input nor given by a step")
        after = frozenset(maker.index for name in step.inputs.values() if (maker := makers[name]) is not None)
        steps[step.index] = replace(step, after=after)
    try:
        graphlib.TopologicalSorter({step.index: step.after for step in steps}).prepare()
    except graphlib.CycleError as error:
        raise _invalid(f"the steps form a cycle: {' -> '.join(str(steps[each]) for each in error.args[1])}") from None
    return steps


def check_members(ensemble: Signature, steps: Sequence[EnsembleStep], members: Sequence[Signature | None]) -> None:
    """Raises unless the two ends of each connection agree. A member whose signature is not known is passed over."""
    known = [(step, member) for step, member in zip(steps, members, strict=True) if member is not None]
    sources = {
        name: _own_end(f"the ensemble's input {name!r}", each, ensemble) for name, each in ensemble.inputs.items()
    }
    for step, member in known:
        try:
            _check_names(step, member)
            if 0 < member.max_rows < ensemble.max_rows:
                raise _invalid(f"its max_batch_size is {member.max_rows}, below the ensemble's {ensemble.max_rows}")
        except FoxfireError as error:
            raise error.within(str(step)) from None
        for key, name in step.outputs.items():
            tensor = member.outputs[key]
            sources[name] = _End(f"output {key!r} of {step}", tensor.datatype, tensor.shape, member.batched)
    for step, member in known:
        for key, name in step.inputs.items():
            tensor = member.inputs[key]
            _connect(sources.get(name), _End(f"{step}: input {key!r}", tensor.datatype, tensor.shape, member.batched))
    for name, tensor in ensemble.outputs.items():
        _connect(sources.get(name), _own_end(f"the ensemble's output {name!r}", tensor, ensemble))


def _own_end(place: str, tensor: Tensor, ensemble: Signature) -> _End:
    return _End(place, tensor.datatype, tensor.inner_shape, ensemble.batched)


def _check_names(step: EnsembleStep, member: Signature) -> None:
    for kind, keys, tensors in (("input", step.inputs, member.inputs), ("output", step.outputs, member.outputs)):
        if unknown := [key for key in keys if key not in tensors]:
            raise _invalid(f"the model has no {kind} {unknown[0]!r}; it has {list_names(tensors)}")
    if unmapped := [name for name, each in member.inputs.items() if each.required and name not in step.inputs]:
        raise _invalid(f"input_map gives nothing for the input {unmapped[0]!r}")


def _connect(source: _End | None, target: _End) -> None:
    if source is None:
        return
    if source.datatype is not None and source.datatype != target.datatype:
        raise _invalid(f"{target.place} has datatype {target.datatype}, but {source.place} has {source.datatype}")
    if source.shape is not None and fitted_shape(source.shape, source.has_rows, target.shape, target.has_rows) is None:
        raise _invalid(
            f"{target.place} has shape {list(target.shape or ())}, but {source.place} has {list(source.shape)}"
        )


def member_names(recipes: Iterable[Recipe]) -> list[str]:
    """Those of the models that an ensemble's steps name. Other models have none."""
    return list(dict.fromkeys(step.model_name for each in recipes for step in each.config.ensemble_scheduling.step))


def members_first(name: str, recipes: Sequence[Recipe], recipes_of: Callable[[str], Sequence[Recipe]]) -> list[str]:
    """All the models that an ensemble needs, each after its own members. Raises if it is among them."""
    order: dict[str, None] = {}

    def visit(chain: list[str], recipes: Sequence[Recipe]) -> None:
        if len(chain) > _MAX_DEPTH:
            raise _invalid(f"ensembles are nested more than {_MAX_DEPTH} deep")
        for index, entry in enumerate(recipes[0].config.ensemble_scheduling.step if recipes else ()):
            member = entry.model_name
            try:
                if member in chain:
                    raise _invalid(f"the ensembles form a cycle: {' -> '.join(map(repr, [*chain, member]))}")
                if member not in order:
                    visit([*chain, member], recipes_of(member))
                    order[member] = None
            except FoxfireError as error:
                raise error.within(str(EnsembleStep(index, member, "", {}, {}))) from None

    visit([name], recipes)
    return list(order)
