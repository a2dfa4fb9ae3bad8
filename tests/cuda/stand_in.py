"""A stand-in for NVIDIA's libcuda.so.1, so that the real driver layer and the real bindings run without a card.

It takes the C arguments that cuda.h declares, holds its caller to the rules of NVIDIA's reference, and leaves the work
to the simulation. `pytest -p tests.cuda.stand_in` with FOXFIRE_TEST_CUDA=cuda runs any test on it. It needs `cc`.
"""

import ctypes
import itertools
import os
import re
import subprocess
import tempfile
import threading
import traceback
from ctypes import c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

import triton

from foxfire import FoxfireError
from foxfire.backends.cuda.machine import binaries
from foxfire.backends.cuda.machine.driver import Function, Launch
from foxfire.backends.cuda.machine.simulation import SimulatedDriver

# The bindings find every other function through this one.
_LIBRARY = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long long flags, void *status) {
    *found = find(name);
    return 0;
}
"""
_HEADER = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text(encoding="utf-8")
_CONSTANTS = {name: int(value, 0) for name, value in re.findall(r"\b(CU\w+)\s*=\s*(0x[\da-f]+|\d+)\b", _HEADER)}
_INTEGERS = {"int": c_int, "unsigned int": c_uint, "CUdevice": c_int, "const char *": c_char_p}
_WITHOUT_CONTEXT = "cuInit", "cuDriver", "cuDevice", "cuCtx"


def _prototype(name):
    """As the header has it. All else that is passed, such as a handle, a size or an address, has 64 bits."""
    declared = re.search(rf"CUresult CUDAAPI {name}\((.*?)\);", _HEADER, re.DOTALL)[1]
    kinds = [re.sub(r"\w+$", "", each).strip() for each in declared.split(",")]
    return ctypes.CFUNCTYPE(
        c_int, *(c_int if "_attribute" in each else _INTEGERS.get(each, c_uint64) for each in kinds)
    )


class _KernelNode(ctypes.Structure):
    _fields_ = (
        *(("function", c_uint64), ("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint)),
        *(("parameters", c_uint64), ("extra", c_uint64), ("kernel", c_uint64), ("context", c_uint64)),
    )


class _Refusal(Exception):
    """Its argument is the name of a CUresult."""


@dataclass
class _Kernel:
    program: object
    binary: binaries.Binary
    allowed_shared: int = 48 << 10


@dataclass
class _Graph:
    nodes: list = field(default_factory=list)
    works: list = field(default_factory=list)


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class StandIn:
    """Its cards are numbered from 0, and the context of each is its number plus 1."""

    def __init__(self):
        self.cards, self.capability, self.shared_bytes = [SimulatedDriver(1 << 30) for _ in range(2)], (9, 0), 227 << 10
        self.version, self.start_error = 13000, None
        self.objects, self._handles, self._threads = {}, itertools.count(0x1000), threading.local()
        self._images, self._callbacks, self._process = {}, {}, None

    def install(self):
        """Once a library of that name is loaded, the bindings find it."""
        with tempfile.TemporaryDirectory() as folder:
            command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", f"{folder}/libcuda.so.1"]
            subprocess.run(command, input=_LIBRARY, text=True, check=True)
            library = ctypes.CDLL(f"{folder}/libcuda.so.1")
        for name in dir(self):
            if name.startswith("cu"):
                self._callbacks[name] = _prototype(name)(self._guarded(name))
        addresses = {name.encode(): ctypes.cast(each, c_void_p).value for name, each in self._callbacks.items()}
        addresses[b"cuGraphInstantiateWithFlags"] = addresses[b"cuGraphInstantiate"]
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(addresses.get)
        c_void_p.in_dll(library, "find").value = ctypes.cast(self._find, c_void_p).value
        self._note_images()
        return self

    def _note_images(self):
        """The simulation runs the program that a cubin was made of."""
        from foxfire.backends.cuda.machine import nvidia

        def noting(programs, *more):
            made = binaries.binaries_of(programs, *more)
            for program, binary in zip(programs, made, strict=True):
                self._images[ctypes.cast(binary.image, c_void_p).value] = _Kernel(program, binary)
            return made

        nvidia.binaries_of = noting

    def _guarded(self, name):
        def call(*arguments):
            try:
                if name != "cuInit" and self._process != os.getpid():
                    raise _Refusal("CUDA_ERROR_NOT_INITIALIZED")
                if not name.startswith(_WITHOUT_CONTEXT) and not self.contexts:
                    raise _Refusal("CUDA_ERROR_INVALID_CONTEXT")
                getattr(self, name)(*arguments)
            except _Refusal as refusal:
                return _CONSTANTS[refusal.args[0]]
            except FoxfireError:
                return _CONSTANTS["CUDA_ERROR_ILLEGAL_ADDRESS"]
            except BaseException:
                traceback.print_exc()
                return _CONSTANTS["CUDA_ERROR_INVALID_VALUE"]
            return 0

        return call

    @property
    def contexts(self):
        """This thread's stack."""
        return vars(self._threads).setdefault("contexts", [])

    @property
    def _card(self):
        return self.cards[self.contexts[-1] - 1]

    def _give(self, out, kind, thing):
        self.objects[handle := next(self._handles)] = self.contexts[-1], kind, thing
        _put(out, handle)
        return handle

    def _get(self, handle, kind):
        *owner, thing = self.objects[handle]
        assert owner == [self.contexts[-1], kind]
        return thing

    def _drop(self, handle, kind):
        self._get(handle, kind)
        return self.objects.pop(handle)[-1]

    def cuInit(self, flags):
        assert flags == 0
        if self.start_error or not self.cards or self._process not in (None, os.getpid()):
            raise _Refusal(self.start_error or ("CUDA_ERROR_NOT_INITIALIZED" if self.cards else "CUDA_ERROR_NO_DEVICE"))
        self._process = os.getpid()

    def cuDriverGetVersion(self, out):
        _put(out, self.version, c_int)

    def cuDeviceGetCount(self, out):
        _put(out, len(self.cards), c_int)

    def cuDeviceGet(self, out, ordinal):
        assert 0 <= ordinal < len(self.cards)
        _put(out, ordinal, c_int)

    def cuDeviceGetName(self, out, size, device):
        assert size > 9
        ctypes.memmove(out, b"Stand-in\0", 9)

    def cuDeviceGetAttribute(self, out, attribute, device):
        names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
        codes = [_CONSTANTS[f"CU_DEVICE_ATTRIBUTE_{name}"] for name in names]
        _put(out, (*self.capability, self.shared_bytes)[codes.index(attribute)], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        _put(out, device + 1)

    def cuCtxPushCurrent(self, context):
        assert 1 <= context <= len(self.cards)
        self.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        _put(out, self.contexts.pop())

    def cuMemGetInfo(self, free, total):
        _put(free, self._card.free_bytes())
        _put(total, 1 << 30)

    def cuMemAlloc(self, out, size):
        assert size > 0
        if (address := self._card.allocate(size, pinned=False)) is None:
            raise _Refusal("CUDA_ERROR_OUT_OF_MEMORY")
        self.objects[address] = self.contexts[-1], "memory", None
        _put(out, address)

    def cuMemFree(self, address):
        self._drop(address, "memory")
        self._card.free(address, pinned=False)

    def cuMemHostAlloc(self, out, size, flags):
        assert size > 0 and flags == 2  # Mapped, and not write-combined: else its address on the card differs.
        self.objects[address := self._card.allocate(size, pinned=True)] = self.contexts[-1], "pinned", None
        _put(out, address)

    def cuMemFreeHost(self, address):
        self._drop(address, "pinned")
        self._card.free(address, pinned=True)

    def cuMemcpyAsync(self, target, source, size, stream):
        self._card.copy(target, source, size, self._get(stream, "stream"))

    def cuModuleLoadData(self, out, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        self._give(out, "module", self._images[image])

    def cuModuleUnload(self, module):
        self._drop(module, "module")

    def cuModuleGetFunction(self, out, module, name):
        assert b"\0.text." + name + b"\0" in self._get(module, "module").binary.image
        _put(out, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == _CONSTANTS["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"] and value <= self.shared_bytes
        self._get(function, "module").allowed_shared = value

    def cuFuncGetAttribute(self, out, attribute, function):
        assert attribute == _CONSTANTS["CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK"]
        _put(out, self._get(function, "module").binary.threads, c_int)

    def cuStreamCreate(self, out, flags):
        assert flags == _CONSTANTS["CU_STREAM_NON_BLOCKING"]
        self._give(out, "stream", self._card.new_stream())

    def cuStreamDestroy(self, stream):
        assert not self._drop(stream, "stream"), "it has work that nothing waited for"

    def cuStreamSynchronize(self, stream):
        self._card.finish(self._get(stream, "stream"))

    def cuEventCreate(self, out, flags):
        assert not flags & _CONSTANTS["CU_EVENT_DISABLE_TIMING"]
        self._give(out, "event", self._card.new_event())

    def cuEventDestroy(self, event):
        self._drop(event, "event")

    def cuEventRecord(self, event, stream):
        self._card.record(self._get(event, "event"), self._get(stream, "stream"))

    def cuEventSynchronize(self, event):
        self._card.wait(self._get(event, "event"))

    def cuEventElapsedTime(self, out, start, end):
        _put(out, self._card.elapsed_ns(self._get(start, "event"), self._get(end, "event")) / 1e6, c_float)

    def _launch(self, function, grid, block, shared, parameters, extra):
        kernel = self._get(function, "module")
        program, binary = kernel.program, kernel.binary
        assert block == (binary.threads, 1, 1) and binary.shared_bytes <= shared <= kernel.allowed_shared and not extra
        assert grid[0] < 1 << 31 and max(grid[1:]) < 1 << 16
        hidden = (c_uint64 * binary.parameter_count).from_address(parameters)[len(program.parameters) :]
        assert not any(c_uint64.from_address(each).value for each in hidden)
        return Launch(Function(program, 0, 0, 0), grid, parameters)

    def _work(self, address):
        node = _KernelNode.from_address(address)
        assert not node.kernel and not node.context
        launch = self._launch(node.function, (*node.grid,), (*node.block,), node.shared, node.parameters, node.extra)
        return node.function, self._card.new_graph([launch])

    def cuLaunchKernel(self, function, *rest):
        shared, stream, parameters, extra = rest[6:]
        launch = self._launch(function, rest[:3], rest[3:6], shared, parameters, extra)
        self._card.launch(launch, self._get(stream, "stream"))

    def cuGraphCreate(self, out, flags):
        assert flags == 0
        self._give(out, "graph", _Graph())

    def cuGraphAddKernelNode(self, out, graph, dependencies, count, node):
        described = self._get(graph, "graph")
        before = (c_uint64 * count).from_address(dependencies)[:] if count else []
        assert before == described.nodes[-1:], "it might run beside the last"
        described.works.append(self._work(node))
        described.nodes.append(self._give(out, "node", len(described.nodes)))

    def cuGraphDestroy(self, graph):
        for node in self._drop(graph, "graph").nodes:
            self._drop(node, "node")

    def cuGraphInstantiate(self, out, graph, flags):
        assert flags == 0
        described = self._get(graph, "graph")
        self._give(out, "executable", _Graph([*described.nodes], [*described.works]))

    def cuGraphExecDestroy(self, executable):
        self._drop(executable, "executable")

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        graph, position = self._get(executable, "executable"), self._get(node, "node")
        assert graph.nodes[position] == node
        graph.works[position] = self._work(parameters)

    def cuGraphLaunch(self, executable, stream):
        for function, work in self._get(executable, "executable").works:
            self._get(function, "module")
            self._card.replay(work, self._get(stream, "stream"))


def pytest_configure(config):
    config.stand_in = StandIn().install()
