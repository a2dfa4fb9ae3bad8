"""The backend that compiles a Function with Triton for an NVIDIA GPU. docs/gpu.md explains it. Private."""

import importlib.util
from collections.abc import Mapping

from foxfire.backends.compiled import CompiledBackend
from foxfire.backends.cuda.lowering import rules  # noqa: F401
from foxfire.backends.cuda.lowering.emitter import CudaEmitter
from foxfire.backends.cuda.lowering.site import CUDA_LOWERINGS
from foxfire.backends.cuda.machine.driver import Driver
from foxfire.backends.cuda.machine.launching import CudaMachine
from foxfire.errors import FoxfireError, Status
from foxfire.forking import importing

__all__ = ["create", "native_operators"]


def native_operators() -> dict[tuple[str, str], str]:
    """Each (domain, operator) that has a native kernel, with the conditions for it."""
    return {key: lowering.conditions for key, lowering in CUDA_LOWERINGS.by_operator.items()}


class CudaBackend(CompiledBackend):
    name = "cuda"
    lowerings = CUDA_LOWERINGS

    def __init__(self, machine: CudaMachine, precision: str = "exact") -> None:
        super().__init__(machine)
        self._may_round = precision == "fast"

    def new_emitter(self, may_read_weights: bool) -> CudaEmitter:
        return CudaEmitter(may_read_weights, self._may_round)


def open_driver(options: Mapping[str, str]) -> Driver:
    """That of the card numbered `gpu`, or with `simulate` that of a new simulated one."""
    missing = "the cuda backend needs Linux, and Foxfire installed with its extra 'cuda'"
    if importlib.util.find_spec("triton") is None:  # It is slow to import, and cached kernels do without it.
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, missing)
    try:
        with importing():
            if options.get("simulate") == "on":
                from foxfire.backends.cuda.machine.simulation import SimulatedDriver

                return SimulatedDriver()
            from foxfire.backends.cuda.machine.nvidia import NvidiaDriver
    except ImportError:
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, missing) from None
    return NvidiaDriver(int(options.get("gpu", 0)))


def create(threads: int, options: Mapping[str, str]) -> CudaBackend:
    # The interpreter's times say nothing of a tile.
    machine = CudaMachine(open_driver(options), threads, times_tiles=options.get("simulate") != "on")
    return CudaBackend(machine, options.get("precision", "exact"))
