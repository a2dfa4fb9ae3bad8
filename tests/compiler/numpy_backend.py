"""A second compiled backend, as small as can be: its device is a block of bytes, and NumPy evaluates its formulas."""

import time

import numpy as np
import scipy.special

from foxfire.backends.compiled import CompiledBackend
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.formulas import REDUCTIONS, identity_of
from foxfire.compiler.ir.terms import Term, formula_of
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.emitter import Emitter
from foxfire.compiler.lower.table import NEUTRAL
from foxfire.compiler.run.machine import Block, Code, Failure, Machine, Outcome, Prepared
from foxfire.values import DeviceMemory, DeviceTensor

OPERATIONS = {
    **{name: getattr(np, name) for name in ("add", "abs", "less", "less_equal", "equal", "where", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("sqrt", "sin", "cos", "exp", "log", "tanh")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "at_least": np.maximum,
    "at_most": np.minimum,
    "round": np.rint,
    "pow": np.power,
    "exp_nonpositive": np.exp,
    "erf": scipy.special.erf,
}


class HeapTensor(DeviceTensor):
    def __init__(self, memory, array):
        super().__init__(memory, array.shape, array.dtype)
        self.array = array

    def __getitem__(self, region):
        return HeapTensor(self.memory, self.array[region])


class Heap(DeviceMemory):
    """An address is an offset in `bytes`. Nothing is ever freed."""

    def __init__(self):
        self.bytes, self.used, self.downloads = np.full(1 << 22, 0xFF, np.uint8), 0, 0

    def take(self, size):
        address, self.used = self.used, self.used + size + -size % 8
        return address

    def capacity(self):
        return self.bytes.size

    def allocate(self, shape, dtype):
        return HeapTensor(self, np.ndarray(shape, dtype, self.bytes, self.take(int(np.prod(shape)) * dtype.itemsize)))

    def upload(self, array):
        tensor = self.allocate(array.shape, array.dtype)
        tensor.array[...] = array
        return tensor

    def download(self, tensor):
        self.downloads += 1
        return tensor.array.copy()

    def copy(self, source, target):
        target.array[...] = source.array


class NumpyEmitter(Emitter):
    """A step is a formula, its views with the result's last, the shape that it runs over, and the axes it reduces."""

    def _add(self, term, shape, out, axes):
        formula, operands = formula_of(term)
        views = [*(view.broadcast_to(shape) for _, view in operands), out]
        buffers = [view.buffer for op, view in operands if op == "load"]
        self.add_step((formula, views, tuple(axes)), [*buffers, out.buffer], out)
        return out

    def store(self, term, out):
        return self._add(term, out.shape, out, ())

    def store_rows(self, term, shape, out):
        return self._add(term, shape, out, [-1])

    def reduce(self, op, term, shape, axes):
        out = View.fresh(term.dtype, [1 if axis in axes else dim for axis, dim in enumerate(shape)])
        return self._add(Term(op, term.dtype, (term,)), shape, out, axes)


def _dims(view):
    return [view.offset, *view.shape, *view.strides, *(dim for lookup in view.lookups for dim in lookup)]


class NumpyCode(Code):
    def __init__(self, heap):
        self.heap = heap

    def sizes(self, steps, numbers):
        views = [view for step in steps for view in step.call[1]]
        return [dim for view in views for dim in (numbers.get(view.buffer, -1), *_dims(view))]

    def prepare(self, steps, sizes):
        return NumpySteps(self.heap, steps, sizes.tolist())


class NumpySteps(Prepared):
    def __init__(self, heap, steps, sizes):
        self.heap, self.steps, self.sizes = heap, steps, sizes

    def launch(self, addresses, scratch, context, timed):
        sizes, times = iter(self.sizes), [time.monotonic_ns()]

        def locate(view):
            """The address of each element, and the (stride, size) of each axis that is looked up."""
            number, offset = next(sizes), next(sizes)
            shape, strides = ([next(sizes) for _ in range(view.rank)] for _ in range(2))
            places = np.full(shape, offset + (addresses[number] if number >= 0 else 0))
            for coordinates, stride in zip(np.indices(shape), strides, strict=True):
                places += coordinates * stride
            return places, [(next(sizes), next(sizes)) for _ in view.lookups]

        for position, step in enumerate(self.steps):
            formula, views, axes = step.call
            *operands, (places, _) = map(locate, views)
            try:
                result = self._evaluate(formula, operands, axes)
            except LookupError as error:
                return Outcome(failure=Failure(position, Fault.INDEX, error.args))
            self.heap.bytes.view(result.dtype)[places // result.itemsize] = result
            times.append(time.monotonic_ns())
        return Outcome(times if timed else ())

    def _evaluate(self, formula, operands, axes):
        values = []
        for op, dtype, inputs, detail in formula.instructions:
            given = [values[index] for index in inputs]
            if op == "load":
                places, lookups = operands[detail]
                for indices, (stride, size) in zip(given, lookups, strict=True):
                    for index in indices[(indices < -size) | (indices >= size)]:
                        raise LookupError(index, size)
                    places = places + indices % size * stride
                value = self.heap.bytes.view(dtype)[places // np.dtype(dtype).itemsize]
            elif op in REDUCTIONS:
                value = OPERATIONS[REDUCTIONS[op][0]].reduce(
                    given[0], axes, keepdims=True, initial=identity_of(op, dtype)
                )
            elif op in OPERATIONS:
                with np.errstate(all="ignore"):
                    value = OPERATIONS[op](*given)
            else:
                value = detail if op == "constant" else given[0] if op == "cast" else operands[detail][0]
            values.append(np.asarray(value).astype(dtype))
        return values[-1]


class NumpyMachine(Machine):
    host_threads = 1
    alignment = 8

    def __init__(self):
        self.memory = Heap()

    def allocate(self, size, *, lasting=False):
        return Block(self.memory.take(size), size, None)

    def upload(self, array, block, offset=0):
        np.ndarray(array.shape, array.dtype, self.memory.bytes, block.address + offset)[...] = array

    def as_block(self, tensor):
        array = tensor.array if isinstance(tensor, HeapTensor) else tensor
        if isinstance(tensor, HeapTensor) and array.flags.c_contiguous:
            return Block(array.ctypes.data - self.memory.bytes.ctypes.data, array.nbytes, tensor)
        self.upload(array, block := self.allocate(array.nbytes))
        return block

    def as_tensor(self, block, dtype, shape):
        return HeapTensor(self.memory, np.ndarray(shape, dtype, self.memory.bytes, block.address))

    def load(self, steps):
        return NumpyCode(self.memory)


class NumpyBackend(CompiledBackend):
    name = "numpy"
    lowerings = NEUTRAL

    def __init__(self):
        super().__init__(NumpyMachine())

    def new_emitter(self, may_read_weights):
        return NumpyEmitter(may_read_weights)
