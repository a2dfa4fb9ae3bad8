"""Compiles programs to cubins ahead of time, and keeps them in the cache. It needs neither a card nor a driver."""

import contextlib
import functools
import hashlib
import importlib.metadata
import re
import struct
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from foxfire import progress
from foxfire.backends.cuda.machine.calls import HINTED_MULTIPLE
from foxfire.backends.cuda.machine.programs import TRITON_LOCK, Program, define
from foxfire.compiler.run import cache
from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module

_WARP_THREADS = 32
# A formula rounds after each operation and keeps subnormal numbers, as it does in simulation.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_MAX_CAUSE_CHARACTERS = 300
_HEADER = struct.Struct("<3q")


class Binary(NamedTuple):
    """`parameter_count` includes the pointers that Triton adds after the program's own. They may be null."""

    threads: int
    shared_bytes: int
    parameter_count: int
    image: bytes


def binaries_of(programs: Sequence[Program], capability: int, threads: int = 1) -> list[Binary]:
    """For cards of this compute capability, such as 89."""
    keys = {program: _key(program, capability) for program in programs}
    entries = {program: entry for program, key in keys.items() if (entry := cache.read(key))}
    if missing := [program for program in keys if program not in entries]:
        with TRITON_LOCK, _own_triton_cache():
            functions = [define(program.name, program.source) for program in missing]

            def make(program: Program, function: Any) -> None:
                entries[program] = _compile(program, function, capability)
                cache.write(keys[program], entries[program])

            with ThreadPoolExecutor(threads, "foxfire-compile") as pool:
                for done, _ in enumerate(pool.map(make, missing, functions), 1):
                    progress.reach("generating kernels", done, len(missing))
        cache.trim()
    return [_unpacked(entries[program]) for program in programs]


@contextlib.contextmanager
def _own_triton_cache() -> Iterator[None]:
    """Triton fails if its cache is damaged or unwritable, so it gets a new one."""
    knobs = import_module("triton").knobs
    try:
        with tempfile.TemporaryDirectory(prefix="foxfire-") as folder, knobs.cache.scope():
            knobs.cache.dir = folder
            yield
    except OSError as error:
        message = f"compiling for the GPU needs a temporary folder and a subprocess: {error}"
        raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message) from None


def _unpacked(entry: bytes) -> Binary:
    threads, shared_bytes, parameter_count = _HEADER.unpack_from(entry)
    return Binary(threads, shared_bytes, parameter_count, entry[_HEADER.size :])


@functools.cache
def _triton_version() -> str:
    return importlib.metadata.version("triton")


def _key(program: Program, capability: int) -> str:
    facts = "cubin", _HEADER.format, _triton_version(), _OPTIONS, capability, program.digest()
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _compile(program: Program, function: Any, capability: int) -> bytes:
    triton, tile = import_module("triton"), program.tile
    types = {each.name: each.type for each in program.parameters}
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    hinted = (function.arg_names.index(each.name) for each in program.parameters if each.is_hinted)
    hints = {(index,): [["tt.divisibility", HINTED_MULTIPLE]] for index in hinted}
    try:
        compiled = triton.compile(
            triton.compiler.ASTSource(function, signature, dict(tile.constants), hints),
            triton.backends.compiler.GPUTarget("cuda", capability, _WARP_THREADS),
            {"num_warps": tile.warps, "num_stages": tile.stages, **_OPTIONS},
        )
    except (triton.TritonError, RuntimeError) as error:
        cause = " ".join(str(error).split())[-_MAX_CAUSE_CHARACTERS:]
        message = f"triton {_triton_version()} cannot compile the kernel {program.name} for sm_{capability}: {cause}"
        raise FoxfireError(Status.INTERNAL_ERROR, message) from error
    facts, widths = compiled.metadata, _parameter_widths(compiled.asm["ptx"], program.name)
    expected = [32 if each.type == "i32" else 64 for each in program.parameters]
    expected += [64] * (len(widths) - len(expected))
    wants_more = facts.global_scratch_size or facts.profile_scratch_size or facts.launch_cooperative_grid
    if widths != expected or wants_more or facts.num_ctas != 1:
        message = f"triton {_triton_version()} compiled the kernel {program.name} in a form that cannot be launched"
        raise FoxfireError(Status.INTERNAL_ERROR, message)
    return _HEADER.pack(facts.num_warps * _WARP_THREADS, facts.shared, len(widths)) + compiled.asm["cubin"]


def _parameter_widths(ptx: str, name: str) -> list[int]:
    """In bits, as the compiled kernel declares them."""
    entry = re.search(rf"\.entry\s+{name}\s*\((.*?)\)", ptx, re.DOTALL)
    return [int(bits) for bits in re.findall(r"\.param\s+\.[a-z](\d+)", entry[1])] if entry else []
