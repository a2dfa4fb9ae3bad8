"""Turns kernels and routines into loaded machine code."""

import functools
import hashlib
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

import llvmlite.binding as llvm

from foxfire import compiler, progress
from foxfire.backends.cpu.machine.calls import KernelCall, Routine
from foxfire.backends.cpu.machine.target import LLVM_LOCK, Target
from foxfire.compiler.run import cache
from foxfire.errors import FoxfireError, Status

_machine = functools.cache(Target.machine)
_trim_cache_once = functools.cache(cache.trim)


@functools.cache
def _generator_digest() -> str:
    """Of all that decides what code a kernel's identity stands for: this backend, and the shared compiler."""
    folders = Path(__file__).parents[1], Path(compiler.__file__).parent
    sources = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def compile_object(source: str, target: Target) -> bytes:
    with LLVM_LOCK, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # The generators unroll and vectorise for themselves.
        with llvm.create_pipeline_tuning_options(speed_level=1) as options:
            options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
            with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
                passes.run(module, builder)
        return machine.emit_object(module)


class _Library:
    """Objects, each with one function of its own name, linked into this process until this is collected."""

    def __init__(self, objects: Mapping[str, bytes], target: Target) -> None:
        # Code reaches its constants by 32-bit offsets, and JITLink maps an object in one piece. LLVM's older linker
        # may put the two on either side of a large array, and then aborts the process.
        jit = llvm.create_lljit_compiler(_machine(target), use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name, code in objects.items():
            builder.add_object_img(code).export_symbol(name)
        try:
            tracker = builder.link(jit, "kernels")
        except RuntimeError as error:
            message = f"cannot load machine code: {' '.join(str(error).split()):.300}"
            raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message) from None
        self.objects, self.addresses = objects, {name: tracker[name] for name in objects}
        # At exit the code stays: another thread may be running it.
        weakref.finalize(self, _unload, tracker, jit).atexit = False


def _unload(tracker: llvm.ResourceTracker, jit: llvm.LLJIT) -> None:
    tracker.close()
    jit.close()


# Models share their functions: each takes two of the memory mappings of which a process has only so many.
_LOADED: weakref.WeakValueDictionary[str, _Library] = weakref.WeakValueDictionary()


# The name of each function, the code of each name, and what it is for.
_Objects = tuple[dict[KernelCall | Routine, str], dict[str, bytes], Target]


class MachineCode:
    """Loaded functions, which stay at their `addresses` for as long as this object lives."""

    def __init__(self, functions: Iterable[KernelCall | Routine], target: Target) -> None:
        prefix = f"{_generator_digest()} {llvm.llvm_version_info} {target} "
        names = {each: "f" + hashlib.sha256((prefix + each.identity()).encode()).hexdigest()[:40] for each in functions}
        distinct = {name: function for function, name in names.items()}
        objects = {
            name: cache.read(name) or self._compile(function, name, target)
            for name, function in progress.counted("generating kernels", distinct.items())
        }
        self.__setstate__((names, objects, target))

    def __getstate__(self) -> _Objects:
        return self._names, {name: library.objects[name] for name, library in self._libraries.items()}, self._target

    def __setstate__(self, state: _Objects) -> None:
        names, objects, target = state
        self._names, self._target = names, target
        with LLVM_LOCK:
            self._libraries = {name: library for name in objects if (library := _LOADED.get(name))}
            if missing := {name: code for name, code in objects.items() if name not in self._libraries}:
                self._libraries |= dict.fromkeys(missing, _Library(missing, target))
                _LOADED.update(self._libraries)
        self.addresses = {function: self._libraries[name].addresses[name] for function, name in names.items()}

    @staticmethod
    def _compile(function: KernelCall | Routine, name: str, target: Target) -> bytes:
        code = compile_object(function.source(target, name), target)
        _trim_cache_once()
        cache.write(name, code)
        return code
