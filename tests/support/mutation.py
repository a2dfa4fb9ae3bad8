"""Damages models at random: mostly in ways that still parse, so that the damage reaches passes and kernels."""

import math

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from onnx import numpy_helper

from foxfire.dtypes import numpy_type

INTEGERS = [0, 1, -1, 2, -2, 3, 5, 7, 16, 33, -100, 1000, 2**20, 2**31 - 1, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, -1e30, math.inf, -math.inf, math.nan]
# Changes to other fields mostly give a plain refusal, or have no effect.
_WEIGHTS = dict.fromkeys(("i", "f", "ints", "floats", "raw_data", "int64_data", "node"), 2) | dict.fromkeys(
    ("dim_value", "dim", "dims", "op_type", "version", "attribute", "input"), 0.5
)
_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
_MAX_INPUT_ELEMENTS = 100_000


def mutated(model, random):
    """The bytes of `model` after one to three changes. `random` is a `random.Random`."""
    if random.random() < 0.1:
        data = bytearray(model.SerializeToString())
        start = random.randrange(len(data))
        data[start : start + random.choice([0, 1, 1, 1, 4, len(data)])] = random.randbytes(random.choice([1, 1, 0, 4]))
        return bytes(data)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(random.choice([1, 1, 2, 3])):
        sites = list(_sites(copy))
        weights = [_WEIGHTS.get(field.name, 0.1) for _, field in sites]
        _change(*random.choices(sites, weights)[0], sites, random)
    return copy.SerializeToString()


def _sites(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from _sites(inner)


def _change(message, field, sites, random):
    current = getattr(message, field.name)
    if field.name == "raw_data":
        _change_element(message, random)
    elif field.name == "node" and random.random() < 0.7:
        _add_attribute(random.choice(current), random)
    elif not field.is_repeated:
        if field.message_type or random.random() < 0.05:
            message.ClearField(field.name)
        else:
            setattr(message, field.name, _scalar(field, current, sites, random))
    elif field.message_type or random.random() < 0.3:
        index = random.randrange(len(current))
        if random.random() < 0.5:
            del current[index]
        else:
            current.append(current[index])
    else:
        index = random.randrange(len(current))
        current[index] = _scalar(field, current[index], sites, random)


def _scalar(field, current, sites, random):
    if field.enum_type:
        return random.choice(field.enum_type.values).number
    if field.name == "op_type":
        return random.choice(_OPERATORS)
    if field.name in ("version", "elem_type", "data_type"):
        return random.randrange(1, 26)
    if isinstance(current, float):
        return random.choice(FLOATS)
    if isinstance(current, int):
        bits = 32 if field.type == FieldDescriptor.TYPE_INT32 else 64
        least = 0 if field.type == FieldDescriptor.TYPE_UINT64 else -(2 ** (bits - 1))
        choices = [each for each in (*INTEGERS, *[current + 1, current - 1] * 3) if least <= each < 2 ** (bits - 1)]
        return random.choice(choices)
    others = [getattr(message, each.name) for message, each in sites if each is field]
    return random.choice([current[:0], *(item for each in others for item in (each if field.is_repeated else [each]))])


def _change_element(tensor, random):
    try:
        array = numpy_helper.to_array(tensor).copy()
        number = np.array(random.choice(INTEGERS if array.dtype.kind in "iu" else FLOATS))
        with np.errstate(all="ignore"):
            array.flat[random.randrange(array.size)] = number.astype(array.dtype)
        tensor.raw_data = numpy_helper.from_array(array).raw_data
    except (ValueError, TypeError, KeyError, MemoryError):  # An earlier change has spoilt it.
        tensor.raw_data = tensor.raw_data[:-1]


def _add_attribute(node, random):
    if onnx.defs.has(node.op_type, node.domain):
        known = onnx.defs.get_schema(node.op_type, node.domain).attributes
        for name in random.sample(sorted(known), min(1, len(known))):
            added = node.attribute.add(name=name, type=int(known[name].type))
            added.i, added.f = random.choice(INTEGERS), random.choice(FLOATS)
            added.ints.extend(random.choices(INTEGERS[:8], k=random.choice([0, 1, 2, 2, 4])))


def feed_for(specs, random):
    """Inputs of the declared types, or None if those are too large or no tensors."""
    feed, generator = {}, np.random.default_rng(random.getrandbits(32))
    for spec in specs:
        free = random.choice([0, 1, 2, 3, 3, 3])
        shape = [dim if isinstance(dim, int) else free for dim in ([free] if spec.shape is None else spec.shape)]
        if spec.declared.kind != "tensor" or math.prod(max(dim, 1) for dim in shape) > _MAX_INPUT_ELEMENTS:
            return None
        numbers, dtype = generator.integers(-1, 3, shape), numpy_type(spec.declared.code)
        feed[spec.name] = np.asarray(numbers.astype(str) if dtype.kind == "O" else numbers).astype(dtype)
    return feed
