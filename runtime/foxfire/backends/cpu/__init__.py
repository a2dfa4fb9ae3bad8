"""The backend that compiles a Function with LLVM for this processor. docs/cpu-backend.md explains it. Private."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from foxfire.backends.compiled import CompiledBackend
from foxfire.backends.cpu.machine.launching import CpuMachine
from foxfire.backends.cpu.machine.target import Target, host_target
from foxfire.forking import importing

if TYPE_CHECKING:
    from foxfire.backends.cpu.lowering.emitter import CpuEmitter
    from foxfire.compiler.lower.table import Lowerings

__all__ = ["create", "native_operators"]


def _lowerings() -> Lowerings:
    with importing():
        from foxfire.backends.cpu.lowering import rules  # noqa: F401
        from foxfire.backends.cpu.lowering.site import CPU_LOWERINGS

    return CPU_LOWERINGS


def native_operators() -> dict[tuple[str, str], str]:
    """Each (domain, operator) that has a native kernel, with the conditions for it."""
    return {key: lowering.conditions for key, lowering in _lowerings().by_operator.items()}


class CpuBackend(CompiledBackend):
    name = "cpu"

    def __init__(
        self,
        target: Target,
        threads: int,
        pool: str = "",
        cores: frozenset[int] = frozenset(),
        precision: str = "exact",
    ) -> None:
        super().__init__(CpuMachine(target, threads, pool, cores))
        self._target, self._threads, self._may_round = target, threads, precision == "fast"
        self.cache_identity = f"{target} {threads} {precision}"

    @property
    def lowerings(self) -> Lowerings:
        return _lowerings()

    def new_emitter(self, may_read_weights: bool) -> CpuEmitter:
        with importing():
            from foxfire.backends.cpu.lowering.emitter import CpuEmitter

        # How steps are cut for threads changes no verdict, and takes time to work out.
        return CpuEmitter(self._target, self._threads if may_read_weights else 1, may_read_weights, self._may_round)


def create(threads: int, options: Mapping[str, str]) -> CpuBackend:
    """Backends with the same `pool` share their threads, which are kept on `cores`, such as 0+1."""
    cores = frozenset(int(core) for core in options.get("cores", "").split("+") if core)
    return CpuBackend(host_target(), threads, options.get("pool", ""), cores, options.get("precision", "exact"))
