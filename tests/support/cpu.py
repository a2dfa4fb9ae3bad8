"""Runs models on the cpu backend at a chosen vector width, with a guard page beside every buffer."""

import ctypes
import itertools
import mmap

import ml_dtypes
import numpy as np

from foxfire import Support
from foxfire.backends import create_backend
from foxfire.backends.cpu import CpuBackend
from foxfire.backends.cpu.machine import jit, memory
from foxfire.backends.cpu.machine.calls import Routine
from foxfire.backends.cpu.machine.target import Target, host_target
from foxfire.compiler.ir.steps import Step
from foxfire.compiler.run import arena, resources, stretch
from foxfire.context import RunContext
from foxfire.graph.function import Function
from foxfire.graph.loader import load
from foxfire.passes import optimize
from tests.support.graphs import as_written

_HOST = host_target()
_NARROWER = {4: ("x86-64", "+sse2"), 8: ("haswell", "+avx,+avx2,+fma,+f16c")}
# Each width that this processor can run.
TARGETS = {f"{_HOST.lanes} lanes": _HOST} | {
    f"{lanes} lanes": Target(_HOST.triple, *rest)
    for lanes, rest in _NARROWER.items()
    if _HOST.is_x86 and lanes < _HOST.lanes
}
# Processors for which kernels are only compiled.
OTHER_TARGETS = [
    Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    Target("arm64-apple-darwin", "apple-m1", "+neon"),
    Target("x86_64-unknown-linux-gnu", "sandybridge", "+avx"),
    Target("x86_64-unknown-linux-gnu", "icelake-server", "+avx,+avx2,+f16c,+avx512f,+avx512bw,+avx512vnni"),
]

_LIBC = ctypes.CDLL(None)
_SIDES = itertools.cycle((True, True, False))


def guarded_bytes(size):
    """Bytes that end, or every third time start, at a page which it is fatal to touch. As floats they are NaN."""
    pages = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    block[:] = 0xFF
    for start in (0, mmap.PAGESIZE + pages):
        assert _LIBC.mprotect(ctypes.c_void_p(block.ctypes.data + start), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (pages - size if size and next(_SIDES) else 0)
    return block[start : start + size]


def guard_memory(patch):
    """No buffer shares its pages: neither weights, results nor scratch memory."""
    patch.setattr(memory, "own_bytes", guarded_bytes)
    patch.setattr(memory, "lasting_bytes", guarded_bytes)
    patch.setattr(stretch, "share_places", lambda steps, buffers: [])
    patch.setattr(arena.Arenas, "give_back", lambda self, used: None)
    patch.setattr(
        resources, "place_constants", lambda given, machine: [(machine.allocate(each.size), 0) for each in given]
    )


def guarded(array):
    if array.dtype.hasobject:  # No step reads strings.
        return array
    copy = guarded_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Compiled:
    """A model on the cpu backend and on the interpreter. Only operators in `emulated` may be emulated."""

    def __init__(self, model, target=_HOST, threads=2, emulated=(), precision="exact"):
        function, backend = optimize(load(model)), CpuBackend(target, threads, precision=precision)
        self.assessment = backend.assess(function)
        for node, verdict in self.assessment.verdicts.items():
            assert verdict.support is Support.NATIVE or node.op_type in emulated, f"{node.op_type}: {verdict.reason}"
        self.names = [spec.name for spec in function.outputs]
        self._oracle = create_backend("interpreter", 1).compile(as_written(model))
        self._executable = backend.compile(function)

    def run(self, feed, context=None, names=None):
        inputs = {name: guarded(np.asarray(array)) for name, array in feed.items()}
        return list(self._executable.run(inputs, names or self.names, context or RunContext()).values())

    def expected(self, feed):
        return list(self._oracle.run(feed, self.names, RunContext()).values())

    def check(self, feed, tolerance=1e-5):
        """Integers agree exactly, NaN and infinity in place, and the rest within a share of the largest result."""
        for got, expected in zip(self.run(feed), self.expected(feed), strict=True):
            if expected.dtype.kind != "f":
                np.testing.assert_array_equal(got, expected, strict=True)
                continue
            share = max(tolerance, 2 * np.finfo(expected.dtype).eps)
            largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
            np.testing.assert_allclose(got, expected, rtol=0, atol=share * largest + 1e-37, strict=True)


def assert_compiles(model, other, *also, precision="exact"):
    function = model if isinstance(model, Function) else load(model)
    items = CpuBackend(other, 2, precision=precision).lower(function).items
    kernels = [item.call.kernel for item in items if isinstance(item, Step)]
    routines = {each for kernel in kernels for each in kernel.arguments if isinstance(each, Routine)}
    for code in (*kernels, *routines, *also):
        assert b"symbol" in jit.compile_object(code.source(other, "symbol"), other)


def normal(rng, *shape, dtype=np.float32):
    return np.asarray(rng.standard_normal(shape), dtype)


def codes(rng, dtype, *shape):
    bounds = ml_dtypes.iinfo(dtype)
    return np.asarray(rng.integers(bounds.min, bounds.max + 1, shape)).astype(dtype)


def spoiled(rng, array):
    """With a NaN and an infinity of each sign, as far as they fit."""
    array = array.copy()
    places = rng.permutation(array.size)[:3]
    array.reshape(-1)[places] = rng.permutation([np.nan, np.inf, -np.inf])[: len(places)]
    return array
