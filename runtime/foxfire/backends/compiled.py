"""A backend made of the shared compiler and a device's own lowerings, Emitter and Machine.

A model from the cache needs only the Machine, so all the rest is imported when something is first compiled.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from foxfire.backends.protocol import Assessment, Executable
from foxfire.compiler.executable import Build
from foxfire.compiler.ir.steps import LoweredGraph
from foxfire.compiler.run.arena import Arenas
from foxfire.compiler.run.machine import Machine
from foxfire.forking import importing

if TYPE_CHECKING:
    from foxfire.backends.compiling import Compiler
    from foxfire.compiler.lower.emitter import Emitter
    from foxfire.compiler.lower.table import Lowerings
    from foxfire.graph.function import Function


class CompiledBackend(ABC):
    name: str
    # All that decides what it makes of a Function, if its Code can be pickled and its weights are in the host's memory.
    cache_identity: str | None = None

    def __init__(self, machine: Machine) -> None:
        self.machine, self.memory, self.arenas = machine, machine.memory, Arenas(machine)

    @property
    @abstractmethod
    def lowerings(self) -> Lowerings: ...

    @abstractmethod
    def new_emitter(self, may_read_weights: bool) -> Emitter:
        """One is made for each graph."""

    def assess(self, function: Function) -> Assessment:
        return self._compiler().assess(function)

    def lower(self, function: Function) -> LoweredGraph:
        return self._compiler().lower(function)

    def compile(self, function: Function) -> Executable:
        return self.build(function).executable()

    def build(self, function: Function) -> Build:
        return self._compiler().build(function)

    def _compiler(self) -> Compiler:
        with importing():
            from foxfire.backends.compiling import Compiler

        return Compiler(self.lowerings, self.new_emitter, self.machine, self.arenas)
