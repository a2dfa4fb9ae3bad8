"""Runs a Function for a caller, who keeps the inputs and owns the outputs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from foxfire.cache.restoring import Later
from foxfire.compiler.ir.buffers import Buffer, Imported
from foxfire.compiler.ir.steps import Emulation, Export, LoweredGraph
from foxfire.compiler.run.blas import blas_threads
from foxfire.compiler.run.machine import UnplannedError
from foxfire.compiler.run.resources import Resources
from foxfire.compiler.run.runner import Program
from foxfire.context import RunContext
from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing
from foxfire.graph.outline import Outline, outline
from foxfire.limits import check_tensor_size
from foxfire.operators.traits import Trait
from foxfire.values import HOST_MEMORY, DeviceTensor, read_only

if TYPE_CHECKING:
    import onnx_ir as ir

    from foxfire.graph.function import Function

_CACHED_CHOICES = 16


class _Runnable:
    """`blas_threads` is 0 if NumPy multiplies no matrices. `sources` tell apart the outputs that are new memory."""

    def __init__(self, function: Outline, program: Program, blas_threads: int, sources: Mapping[str, object]) -> None:
        self._program, self._blas_threads = program, blas_threads
        self._inputs = [spec.name for spec in function.inputs]
        positions = {spec.name: index for index, spec in enumerate(function.outputs)}
        self._choose = functools.lru_cache(_CACHED_CHOICES)(functools.partial(_choose, positions, sources))

    def _compute(self, inputs: Mapping[str, Any], outputs: Sequence[str], context: RunContext) -> dict[str, Any]:
        wanted, are_new = self._choose(*outputs)
        values = [*map(inputs.__getitem__, self._inputs)]
        if not are_new:  # Weights are read-only too, so a result that is writable shares no memory with either.
            values = [*map(read_only, values)]
        if self._blas_threads:
            with blas_threads(self._blas_threads):
                results = self._program.run(values, context, {}, wanted)
        else:
            results = self._program.run(values, context, {}, wanted)
        answers: dict[str, Any] = {}
        handed_out: set[int] = set()
        for index, name in enumerate(outputs):
            answers[name] = results[index] if are_new else _owned(results[index], handed_out)
        return answers


def _choose(positions: dict[str, int], sources: Mapping[str, object], *outputs: str) -> tuple[tuple[int, ...], bool]:
    """The positions of some outputs, and whether each is new memory of its own."""
    buffers = {sources[name] for name in outputs if name in sources}
    return tuple([positions[name] for name in outputs]), len(buffers) == len(outputs)


class InterpretedFunction(_Runnable):
    """Runs every node's NumPy kernel. One that `reads_late` holds a weight only while it is used."""

    def __init__(self, function: Function, threads: int, *, reads_late: bool = False) -> None:
        with importing():
            from foxfire.compiler.lower.emulation import emulate

        program = Program(emulate(function.graph), outline(function), None, reads_late=reads_late)
        super().__init__(outline(function), program, threads, {})

    def run(self, inputs: Mapping[str, Value], outputs: Sequence[str], context: RunContext) -> dict[str, Value]:
        return self._compute(inputs, outputs, context)


class Build(NamedTuple):
    """`lowered` is of `function`, a rewrite of `given`, which is interpreted for inputs that have no plan.

    It can be pickled until its `executable` is made, which takes the graph's nodes out of it.
    """

    resources: Resources
    lowered: LoweredGraph
    function: Outline
    given: Later[Function] | None

    def executable(self) -> CompiledFunction:
        return CompiledFunction(self)


class CompiledFunction(_Runnable):
    def __init__(self, build: Build) -> None:
        resources, lowered, function, given = build
        emulated = [item for graph in lowered.all_graphs() for item in graph.items if isinstance(item, Emulation)]
        self._machine = machine = resources.machine
        self._given, self._sources = given, _sources(lowered, function)
        threads = machine.host_threads if any(_may_use_blas(item.node) for item in emulated) else 0
        # Others' code must not be able to write to the caller's inputs, whichever outputs are asked for.
        is_ours = not any(_has(item.node, Trait.OPAQUE) for item in emulated)
        new = {**self._sources, **_new_values(lowered, function)} if is_ours else {}
        super().__init__(function, Program(lowered, function, resources), threads, new)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str], context: RunContext) -> dict[str, Any]:
        try:
            results = self._compute(inputs, outputs, context)
        except UnplannedError as unplanned:
            if self._given is None:
                raise FoxfireError(Status.UNSUPPORTED_SHAPE, str(unplanned)) from None
        else:
            return results if self._machine.memory is HOST_MEMORY else self._owned_on_device(results)
        # Out here the exception is gone, and with it the memory of the attempt.
        interpreted = InterpretedFunction(self._given.get(), self._machine.host_threads, reads_late=True)
        return interpreted.run({name: self._machine.download(each) for name, each in inputs.items()}, outputs, context)

    def _owned_on_device(self, results: dict[str, Any]) -> dict[str, Any]:
        """Copies each device tensor that is an input, or that another output already is."""
        memory, handed_out = self._machine.memory, set[Buffer]()
        for name, tensor in results.items():
            source = self._sources.get(name)
            if source is not None and source not in handed_out:
                handed_out.add(source)
            elif isinstance(tensor, DeviceTensor):
                results[name] = memory.allocate(tensor.shape, tensor.dtype)
                memory.copy(tensor, results[name])
        return results


def _has(node: ir.Node, *traits: Trait) -> bool:
    with importing():
        from foxfire.operators.record import operator_of

    return operator_of(node).has(*traits)


def _may_use_blas(node: ir.Node) -> bool:
    return not _has(node, Trait.MOVEMENT, Trait.ELEMENTWISE, Trait.CLERICAL)


def _sources(lowered: LoweredGraph, function: Outline) -> dict[str, Buffer]:
    """The buffer of each output that steps write."""
    exports = (item for item in lowered.items if isinstance(item, Export))
    buffers = {export.slot: export.buffer for export in exports if not isinstance(export.buffer, Imported)}
    slots = zip(function.outputs, lowered.outputs, strict=True)
    return {spec.name: buffers[slot] for spec, (slot, _) in slots if slot in buffers}


def _new_values(lowered: LoweredGraph, function: Outline) -> dict[str, int]:
    """The slot of each output that a kernel is known to make afresh."""
    nodes = (item for item in lowered.items if isinstance(item, Emulation) and not item.bodies)
    new = {slot for item in nodes if _has(item.node, Trait.CLERICAL) for slot in item.writes}
    return {spec.name: slot for spec, (slot, _) in zip(function.outputs, lowered.outputs, strict=True) if slot in new}


def _owned(value: Value, handed_out: set[int]) -> Value:
    """`value`, copied unless it is all of a buffer that this run made and that no other output uses."""
    if isinstance(value, list):
        return [_owned(each, handed_out) for each in value]
    if not isinstance(value, np.ndarray):
        return dict(value) if isinstance(value, dict) else value
    buffer = value if value.base is None else value.base
    whole = isinstance(buffer, np.ndarray) and buffer.flags.owndata and buffer.nbytes == value.nbytes
    if whole and value.flags.carray and id(buffer) not in handed_out:
        handed_out.add(id(buffer))
        return value
    check_tensor_size(value.shape, value.itemsize)  # A broadcast view takes no memory until now.
    return value.copy()
