"""Turns kernels and routines into loaded machine code."""

import functools
import hashlib
import threading
from collections.abc import Iterable
from pathlib import Path

import llvmlite.binding as llvm

from foxfire.backends.cpu.machine import cache
from foxfire.backends.cpu.machine.calls import Kernel, Routine
from foxfire.backends.cpu.machine.target import Target

_LLVM_LOCK = threading.Lock()
_machine = functools.cache(Target.machine)
_trim_cache_once = functools.cache(cache.trim)


@functools.cache
def _generator_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def compile_object(source: str, target: Target) -> bytes:
    with _LLVM_LOCK, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # The generators unroll and vectorise for themselves.
        with llvm.create_pipeline_tuning_options(speed_level=1) as options:
            options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
            with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
                passes.run(module, builder)
        return machine.emit_object(module)


class MachineCode:
    """Loaded functions. Their memory is freed with this object."""

    def __init__(self, functions: Iterable[Kernel | Routine], target: Target) -> None:
        prefix = f"{_generator_digest()} {llvm.llvm_version_info} {target} "
        names, objects = {}, {}
        for function in functions:
            name = names[function] = "f" + hashlib.sha256((prefix + function.identity()).encode()).hexdigest()[:40]
            if name not in objects:
                objects[name] = cache.read(name) or self._compile(function, name, target)
        self.size = sum(map(len, objects.values()))
        with _LLVM_LOCK:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
            for code in objects.values():
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.addresses = {function: self._engine.get_function_address(name) for function, name in names.items()}

    @staticmethod
    def _compile(function: Kernel | Routine, name: str, target: Target) -> bytes:
        code = compile_object(function.source(target, name), target)
        _trim_cache_once()
        cache.write(name, code)
        return code
