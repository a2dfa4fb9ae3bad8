"""A backend with a memory of its own, whose tensors refuse `np.asarray`. It computes with the interpreter."""

import numpy as np

from foxfire.backends import create_backend
from foxfire.values import DeviceMemory, DeviceTensor

CAPACITY = 1 << 26


class CardTensor(DeviceTensor):
    def __init__(self, memory, contents):
        super().__init__(memory, contents.shape, contents.dtype)
        self.contents = contents

    def __getitem__(self, region):
        return CardTensor(self.memory, self.contents[region])


class CardMemory(DeviceMemory):
    """It notes the bytes of each thing that it does."""

    def __init__(self):
        self.allocated, self.uploaded, self.downloaded, self.copied = [], [], [], []

    def contents(self, tensor):
        assert tensor.memory is self, "the tensor is on another device"
        return tensor.contents

    def capacity(self):
        return CAPACITY

    def allocate(self, shape, dtype):
        tensor = CardTensor(self, np.full(shape, 99, dtype))
        self.allocated.append(tensor.nbytes)
        return tensor

    def upload(self, array):
        self.uploaded.append(array.nbytes)
        return CardTensor(self, array.copy())

    def download(self, tensor):
        self.downloaded.append(tensor.nbytes)
        return self.contents(tensor).copy()

    def copy(self, source, target):
        assert (source.shape, source.dtype) == (target.shape, target.dtype)
        self.copied.append(source.nbytes)
        self.contents(target)[...] = self.contents(source)


class CardExecutable:
    def __init__(self, memory, interpreted):
        self._memory, self._interpreted = memory, interpreted

    def run(self, inputs, outputs, context):
        arrays = {name: self._memory.contents(tensor) for name, tensor in inputs.items()}
        results = self._interpreted.run(arrays, outputs, context)
        return {name: CardTensor(self._memory, array) for name, array in results.items()}


class Card:
    name = "card"
    arenas = None

    def __init__(self):
        self.memory = CardMemory()
        self._interpreter = create_backend("interpreter", 1)
        self.assess = self._interpreter.assess

    def compile(self, function):
        return CardExecutable(self.memory, self._interpreter.compile(function))


def create(threads, options):
    return Card()
