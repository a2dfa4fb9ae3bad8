"""The backend that compiles a Function with LLVM for this processor. docs/cpu-backend.md explains it. Private."""

from collections.abc import Mapping

from foxfire.backends import interpreter
from foxfire.backends.cpu.lowering.driver import choose_recipes, keep_assumptions, lower
from foxfire.backends.cpu.lowering.site import RULES
from foxfire.backends.cpu.machine.pool import shared_pool
from foxfire.backends.cpu.machine.target import Target, host_target
from foxfire.backends.cpu.program.arena import Arenas
from foxfire.backends.cpu.program.items import Emulation
from foxfire.backends.cpu.program.resources import Resources, weight_bytes
from foxfire.backends.cpu.program.runner import CompiledFunction
from foxfire.backends.protocol import Assessment, Executable, Verdict
from foxfire.graph.function import Function, origins
from foxfire.limits import SMALL_TENSOR_ELEMENTS
from foxfire.passes.decompose import decompose
from foxfire.report import Support
from foxfire.values import HOST_MEMORY

__all__ = ["create", "native_operators"]


def native_operators() -> dict[tuple[str, str], str]:
    """Each (domain, operator) that has a native kernel, with the conditions for it."""
    return {key: rule.conditions for key, rule in RULES.items()}


class CpuBackend:
    name = "cpu"
    memory = HOST_MEMORY

    def __init__(self, target: Target, threads: int, pool: str = "", cores: frozenset[int] = frozenset()) -> None:
        self._target, self._threads, self._pool, self._cores = target, threads, pool, cores
        self.arenas = Arenas()

    def assess(self, function: Function) -> Assessment:
        lowering = choose_recipes(decompose(function), self._target)
        tensors = [value.const_value for value in function.graph.initializers.values() if value.const_value is not None]
        if not lowering.reasons and all(tensor.size <= SMALL_TENSOR_ELEMENTS for tensor in tensors):
            # The steps would tell nothing more, and ONNXIFI clients ask about one node at a time.
            return Assessment(dict.fromkeys(function.graph, Verdict(Support.NATIVE)), sum(t.nbytes for t in tensors))
        lowered = lowering.run()
        emulated = [item for item in lowered.items if isinstance(item, Emulation)]
        reasons = {name: item.reason for item in emulated for name in origins(item.node)}
        verdicts = {}
        for node in function.graph:
            verdict = interpreter.verdict(node, function)
            reason = next(filter(None, map(reasons.get, origins(node))), None)
            is_emulated = reason and verdict.support is Support.NATIVE
            verdicts[node] = Verdict(Support.EMULATED, str(reason)) if is_emulated else verdict
        return Assessment(verdicts, weight_bytes(lowered))

    def compile(self, function: Function) -> Executable:
        rewritten = decompose(function)
        lowered = lower(rewritten, self._target, self._threads)
        if rewritten is not function:
            keep_assumptions(function, lowered)
        pool = shared_pool(self._pool, self._threads, self._cores)
        return CompiledFunction(lowered, rewritten, function, Resources(lowered, self._target, pool, self.arenas))


def create(threads: int, options: Mapping[str, str]) -> CpuBackend:
    """Backends with the same `pool` share their threads, which are kept on `cores`, such as 0+1."""
    cores = frozenset(int(core) for core in options.get("cores", "").split("+") if core)
    return CpuBackend(host_target(), threads, options.get("pool", ""), cores)
