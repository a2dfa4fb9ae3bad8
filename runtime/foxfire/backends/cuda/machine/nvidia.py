"""A real card, through NVIDIA's driver API. No other module calls it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from foxfire.backends.cuda.machine.binaries import Binary, binaries_of
from foxfire.backends.cuda.machine.driver import FORKED, Driver, Event, Function, Graph, Launch, Stream
from foxfire.backends.cuda.machine.programs import Program
from foxfire.errors import FoxfireError, Status

_MIN_CAPABILITY = 80
_MIN_DRIVER_VERSION = 12000
_MAX_NAME_BYTES = 256
# A kernel must ask for more shared memory than this before it is launched.
_DEFAULT_SHARED_BYTES = 48 << 10

_Result, _Device, _Kernel = cuda.CUresult, cuda.CUdevice_attribute, cuda.CUfunction_attribute
# After one of these, every call in the context fails.
_FATAL = {
    _Result.CUDA_ERROR_ECC_UNCORRECTABLE,
    _Result.CUDA_ERROR_HARDWARE_STACK_ERROR,
    _Result.CUDA_ERROR_ILLEGAL_ADDRESS,
    _Result.CUDA_ERROR_ILLEGAL_INSTRUCTION,
    _Result.CUDA_ERROR_LAUNCH_FAILED,
    _Result.CUDA_ERROR_LAUNCH_TIMEOUT,
    _Result.CUDA_ERROR_MISALIGNED_ADDRESS,
}
_started_in: set[int] = set()


class _Graph(NamedTuple):
    """An update names a node of the `description`, which must therefore be kept."""

    description: Any
    nodes: list[Any]
    executable: Any


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The first result of a driver call, if it has one."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The bindings found no such function.
        message = f"the NVIDIA driver is too old for this cuda-bindings: {' '.join(str(error).split())}"
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, message) from None
    if status == _Result.CUDA_SUCCESS:
        return results[0] if results else None
    cause = f"{function.__name__} gave {status.name}"
    if status == _Result.CUDA_ERROR_OUT_OF_MEMORY:
        raise FoxfireError(Status.NO_DEVICE_MEMORY, f"the GPU has too little free memory: {cause}")
    if status in _FATAL:
        raise FoxfireError(Status.FATAL_ERROR, f"the GPU cannot be used until this process restarts: {cause}")
    raise FoxfireError(Status.INTERNAL_ERROR, f"the NVIDIA driver failed: {cause}")


def _unavailable(cause: str) -> FoxfireError:
    return FoxfireError(Status.BACKEND_UNAVAILABLE, cause)


def _start() -> int:
    """Starts the driver, and counts the cards."""
    if _started_in - {os.getpid()}:
        raise _unavailable(FORKED)
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:
        raise _unavailable("the cuda backend needs NVIDIA's driver, and libcuda.so.1 was not found") from None
    if status == _Result.CUDA_ERROR_NO_DEVICE:
        return 0
    if status == _Result.CUDA_ERROR_NOT_INITIALIZED:  # Another library started it before the fork.
        raise _unavailable(f"NVIDIA's driver did not start ({status.name}): {FORKED}")
    if status != _Result.CUDA_SUCCESS:
        raise _unavailable(f"NVIDIA's driver did not start: cuInit gave {status.name}")
    _started_in.add(os.getpid())
    if (version := _call(cuda.cuDriverGetVersion)) < _MIN_DRIVER_VERSION:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise _unavailable(f"the cuda backend needs a driver for CUDA 12 or later, and this one is for {found}")
    return int(_call(cuda.cuDeviceGetCount))


class NvidiaDriver(Driver):
    """It works in the card's primary context, which other libraries share, and keeps that until the process ends."""

    def __init__(self, gpu: int) -> None:
        super().__init__()
        if not (count := _start()):
            raise _unavailable("NVIDIA's driver finds no GPU")
        if gpu >= count:
            raise _unavailable(f"there is no gpu={gpu}: NVIDIA's driver finds {count}, numbered from 0")
        device = _call(cuda.cuDeviceGet, gpu)
        self.name = _call(cuda.cuDeviceGetName, _MAX_NAME_BYTES, device).partition(b"\0")[0].decode(errors="replace")
        major, minor, self._shared_bytes = (
            _call(cuda.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                _Device.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _Device.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                _Device.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self._capability = major * 10 + minor
        if self._capability < _MIN_CAPABILITY:
            card = f"gpu={gpu} ({self.name}) has {major}.{minor}"
            raise _unavailable(f"the cuda backend needs compute capability 8.0 or later, and {card}")
        self._context = _call(cuda.cuDevicePrimaryCtxRetain, device)

    def _do(self, function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
        """The thread's own context is put back: it may be another library's, or that of an interrupted call."""
        self.refuse_if_inherited()
        _call(cuda.cuCtxPushCurrent, self._context)
        try:
            return _call(function, *arguments)
        finally:
            cuda.cuCtxPopCurrent()

    def _give_up(self, function: Callable[..., tuple[Any, ...]], handle: object) -> None:
        """The garbage collector calls this. A context that is lost, or the parent's, has nothing to free."""
        with contextlib.suppress(FoxfireError):
            self._do(function, handle)

    def free_bytes(self) -> int:
        return int(self._do(cuda.cuMemGetInfo))

    def allocate(self, size: int, *, pinned: bool) -> int | None:
        try:
            if pinned:
                return int(self._do(cuda.cuMemHostAlloc, size, cuda.CU_MEMHOSTALLOC_DEVICEMAP))
            return int(self._do(cuda.cuMemAlloc, size))
        except FoxfireError as error:
            if error.status is not Status.NO_DEVICE_MEMORY:
                raise
            return None

    def free(self, address: int, *, pinned: bool) -> None:
        self._give_up(cuda.cuMemFreeHost if pinned else cuda.cuMemFree, address)

    def load(self, programs: Sequence[Program], threads: int) -> list[Function | None]:
        binaries = binaries_of(programs, self._capability, threads)
        return [self._load(program.name, binary) for program, binary in zip(programs, binaries, strict=True)]

    def _load(self, name: str, binary: Binary) -> Function | None:
        if binary.shared_bytes > self._shared_bytes:
            return None
        module = self._do(cuda.cuModuleLoadData, binary.image)
        function = Function(None, binary.threads, binary.shared_bytes, binary.parameter_count)
        weakref.finalize(function, self._give_up, cuda.cuModuleUnload, module).atexit = False
        function.handle = handle = self._do(cuda.cuModuleGetFunction, module, name.encode())
        if binary.shared_bytes > _DEFAULT_SHARED_BYTES:
            attribute = _Kernel.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._do(cuda.cuFuncSetAttribute, handle, attribute, binary.shared_bytes)
        most_threads = self._do(cuda.cuFuncGetAttribute, _Kernel.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
        return function if binary.threads <= most_threads else None

    def new_stream(self) -> Stream:
        return self._do(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value)

    def free_stream(self, stream: Stream) -> None:
        self._give_up(cuda.cuStreamDestroy, stream)

    def finish(self, stream: Stream) -> None:
        self._do(cuda.cuStreamSynchronize, stream)

    def new_event(self) -> Event:
        return self._do(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DEFAULT.value)

    def free_event(self, event: Event) -> None:
        self._give_up(cuda.cuEventDestroy, event)

    def record(self, event: Event, stream: Stream) -> None:
        self._do(cuda.cuEventRecord, event, stream)

    def wait(self, event: Event) -> None:
        self._do(cuda.cuEventSynchronize, event)

    def elapsed_ns(self, start: Event, end: Event) -> int:
        return int(self._do(cuda.cuEventElapsedTime, start, end) * 1e6)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        self._do(cuda.cuMemcpyAsync, target, source, size, stream)

    def launch(self, launch: Launch, stream: Stream) -> None:
        function, grid, parameters = launch
        block = function.threads, 1, 1
        self._do(cuda.cuLaunchKernel, function.handle, *grid, *block, function.shared_bytes, stream, parameters, 0)

    def new_graph(self, launches: Sequence[Launch]) -> Graph:
        description, nodes = self._do(cuda.cuGraphCreate, 0), list[Any]()
        try:
            for launch in launches:
                before = nodes[-1:]
                nodes.append(self._do(cuda.cuGraphAddKernelNode, description, before, len(before), _node(launch)))
            return _Graph(description, nodes, self._do(cuda.cuGraphInstantiate, description, 0))
        except BaseException:
            self._give_up(cuda.cuGraphDestroy, description)
            raise

    def free_graph(self, graph: Graph) -> None:
        self._give_up(cuda.cuGraphExecDestroy, graph.executable)
        self._give_up(cuda.cuGraphDestroy, graph.description)

    def update(self, graph: Graph, position: int, launch: Launch) -> None:
        self._do(cuda.cuGraphExecKernelNodeSetParams, graph.executable, graph.nodes[position], _node(launch))

    def replay(self, graph: Graph, stream: Stream) -> None:
        self._do(cuda.cuGraphLaunch, graph.executable, stream)


def _node(launch: Launch) -> Any:
    node, function = cuda.CUDA_KERNEL_NODE_PARAMS(), launch.function
    node.func, node.sharedMemBytes, node.kernelParams = function.handle, function.shared_bytes, launch.parameters
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
    node.blockDimX, node.blockDimY, node.blockDimZ = function.threads, 1, 1
    return node
