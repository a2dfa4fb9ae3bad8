"""Reads a model's inputs from files, and writes its outputs."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from foxfire.documents import parse_json, without_repeats
from foxfire.drafts import draft
from foxfire.dtypes import Value, ValueSpec, ValueType, describe, is_whole, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire_server.cli.tables import read_table

_STRING = onnx.TensorProto.STRING
_COMPLEX = (onnx.TensorProto.COMPLEX64, onnx.TensorProto.COMPLEX128)
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}  # As --json prints them.
_TABLES = (".csv", ".tsv")
_PROTOS: dict[str, tuple[Any, Any]] = {
    "tensor": (onnx.TensorProto, numpy_helper.to_array),
    "sequence": (onnx.SequenceProto, numpy_helper.to_list),
    "map": (onnx.MapProto, numpy_helper.to_dict),
    "optional": (onnx.OptionalProto, numpy_helper.to_optional),
}


def read_inputs(arguments: Sequence[str], specs: Sequence[ValueSpec]) -> dict[str, Any]:
    """Each argument is FILE, NAME=FILE or a folder. A value without a name goes to the next input that has none."""
    inputs: dict[str, Any] = {}
    # A table goes last, because it must have a column for each input that is left.
    for argument in sorted(arguments, key=lambda each: (_is_unnamed(each), each.lower().endswith(_TABLES))):
        name, _, file = argument.partition("=")
        if _is_unnamed(argument):
            found = _read_file(Path(argument), [spec for spec in specs if spec.name not in inputs])
        else:
            spec = next((spec for spec in specs if spec.name == name), ValueSpec(name, ValueType()))
            values = list(_read_file(Path(file).expanduser(), [spec]).values())
            if len(values) != 1:
                raise _unreadable(file, f"{name}= needs a file with one value, and this has {len(values)}")
            found = {name: values[0]}
        if twice := found.keys() & inputs.keys():
            raise FoxfireError(Status.INVALID_NAME, f"input {min(twice)!r} is given twice")
        inputs |= found
    return inputs


def input_files(arguments: Sequence[str]) -> Iterator[Path]:
    """Every file that `read_inputs` and `read_data_set` may read for these arguments."""
    for argument in arguments:
        path = Path(argument) if _is_unnamed(argument) else Path(argument.partition("=")[2]).expanduser()
        for file in path.glob("*put_*.pb") if path.is_dir() else [path]:
            yield file
            if file.suffix.lower() == ".pb" and file.is_file():
                with _reading(file), suppress(DecodeError):  # It need not be a tensor.
                    entries = onnx.TensorProto.FromString(file.read_bytes()).external_data
                    yield from (file.parent / entry.value for entry in entries if entry.key == "location")


def _is_unnamed(argument: str) -> bool:
    return "=" not in argument or Path(argument).exists()


def read_data_set(folder: Path, role: str, specs: Sequence[ValueSpec]) -> dict[str, Any]:
    """The files input_N.pb or output_N.pb of a test_data_set folder."""
    numbered = {int(m[1]): file for file in folder.iterdir() if (m := re.fullmatch(rf"{role}_(\d+)\.pb", file.name))}
    values: dict[str, Any] = {}
    for index, file in sorted(numbered.items()):
        with _reading(file):
            values |= _read_proto(file, specs, index)
    return values


def _read_file(path: Path, specs: Sequence[ValueSpec]) -> dict[str, Any]:
    with _reading(path):
        if path.is_dir():
            if not any(path.glob("*put_*.pb")):
                raise ValueError("expected a test_data_set folder, with input_0.pb and so on")
            return read_data_set(path, "input", specs)
        match path.suffix.lower():
            case ".npy" | ".npz":
                declared = {spec.name: spec.declared for spec in specs}
                return {name: _restored(each, declared.get(name)) for name, each in _read_numpy(path, specs).items()}
            case ".pb":
                return _read_proto(path, specs, 0)
            case ".json":
                return _read_json(path, specs)
            case suffix if suffix in _TABLES:
                return read_table(path, specs)
        path.stat()
        raise ValueError("expected .npz, .npy, .pb, .json, .csv or a test_data_set folder")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unreadable(path, error.strerror or error) from None
    except UnicodeDecodeError:
        raise _unreadable(path, "it is not UTF-8 text") from None
    except (EOFError, zipfile.BadZipFile, zlib.error, DecodeError) as error:
        raise _unreadable(path, f"it is damaged or cut off: {error}") from None
    except (ValueError, TypeError, MemoryError, RecursionError, onnx.checker.ValidationError) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: object, cause: object) -> FoxfireError:
    return FoxfireError(Status.INVALID_VALUE, f"cannot read {str(path)!r}: {cause}")


def _nth(specs: Sequence[ValueSpec], index: int) -> ValueSpec:
    ordered = sorted(specs, key=lambda spec: not spec.required and spec.declared.kind != "optional")
    if index >= len(ordered):
        raise ValueError("the model has no place left for its value")
    return ordered[index]


def _read_numpy(path: Path, specs: Sequence[ValueSpec]) -> dict[str, Any]:
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):  # NumPy would advise unpickling it.
            raise ValueError("it is not a NumPy file")
    loaded = np.load(path)
    if isinstance(loaded, np.ndarray):
        return {_nth(specs, 0).name: loaded}
    with loaded:
        if loaded.files == [f"arr_{index}" for index in range(len(loaded))]:  # Saved without names.
            return {_nth(specs, index).name: array for index, array in enumerate(loaded.values())}
        return dict(loaded)


def _restored(array: Any, declared: ValueType | None) -> Any:
    """Undoes what `save_npz` does to a type that NumPy lacks, if no value changes by that."""
    if declared is not None and declared.kind == "optional":
        declared = declared.element
    if declared is None or not declared.code or not isinstance(array, np.ndarray) or array.dtype != np.float32:
        return array
    dtype = numpy_type(declared.code)
    if not _is_foreign(dtype):
        return array
    with np.errstate(all="ignore"):
        narrowed = array.astype(dtype)
    return narrowed if np.array_equal(narrowed.astype(np.float32), array, equal_nan=True) else array


def _is_foreign(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ != "numpy"


def _read_proto(path: Path, specs: Sequence[ValueSpec], index: int) -> dict[str, Any]:
    """The bytes do not say which of ONNX's messages they are, so the model's declaration does."""
    data = path.read_bytes()
    for spec in specs:
        try:
            named = _PROTOS[spec.declared.kind][0].FromString(data).name == spec.name
        except DecodeError:
            continue
        if named:
            break
    else:
        spec = _nth(specs, index)
    message, convert = _PROTOS[spec.declared.kind]
    proto = message.FromString(data)
    if message is not onnx.TensorProto:
        return {spec.name: convert(proto)}
    if not proto.data_type or proto.data_type not in onnx.TensorProto.DataType.values():
        raise ValueError("it is not a TensorProto")
    return {spec.name: convert(proto, str(path.parent))}


def _read_json(path: Path, specs: Sequence[ValueSpec]) -> dict[str, Any]:
    document = parse_json(path.read_bytes())
    declared = {spec.name: spec.declared for spec in specs}
    if isinstance(document, dict) and "inputs" not in declared and _is_request(document):
        document = without_repeats((each["name"], each) for each in document["inputs"])
    elif isinstance(document, dict) and "outputs" not in declared and isinstance(document.get("outputs"), dict):
        document = document["outputs"]  # What `run --json` printed.
        if len(document) == len(specs) == 1:
            document = dict(zip(declared, document.values(), strict=True))
    if not isinstance(document, dict) or (not document.keys() & declared.keys() and _is_one_value(document, specs)):
        document = {_nth(specs, 0).name: document}
    return {name: _from_json(value, declared.get(name, ValueType())) for name, value in document.items()}


def _is_request(document: dict[str, Any]) -> bool:
    """Whether this is the body of an Open Inference request."""
    tensors = document.get("inputs")
    return isinstance(tensors, list) and all(isinstance(each, dict) and "name" in each for each in tensors)


def _is_one_value(document: dict[str, Any], specs: Sequence[ValueSpec]) -> bool:
    return document.keys() >= {"shape", "data"} or (len(specs) == 1 and specs[0].declared.kind == "map")


def _from_json(value: Any, declared: ValueType) -> Any:
    """Plain lists are left to the host, which gives them the declared element type if their values fit it."""
    element = declared.element or ValueType()
    if declared.kind == "optional":
        return _from_json(value, element)
    if declared.kind == "sequence" and isinstance(value, list):
        return [_from_json(item, element) for item in value]
    if declared.kind == "map" and isinstance(value, dict):
        key_type = str if declared.code == _STRING else int
        return {key_type(key): _from_json(item, element) for key, item in value.items()}
    if isinstance(value, dict) and value.keys() >= {"shape", "data"}:
        return _shaped(value, declared.code)
    return value if declared.code == _STRING else _with_numbers(value)


def _with_numbers(value: Any) -> Any:
    """Nested lists, with the numbers that JSON lacks in place of their names."""
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def _shaped(tensor: dict[str, Any], code: int) -> Any:
    shape = tensor["shape"]
    if not isinstance(shape, list) or not all(is_whole(dim) and dim >= 0 for dim in shape):
        raise ValueError(f"a shape is a list of sizes, got {shape!r:.80}")
    shape = list(map(int, shape))
    data = np.array(tensor["data"] if code == _STRING else _with_numbers(tensor["data"]), object)
    if code in _COMPLEX and data.shape == (math.prod(shape), 2):
        data = np.array([complex(*pair) for pair in data], object)
    if data.size != math.prod(shape):
        raise ValueError(f"shape {shape} has {math.prod(shape)} elements, but its data has {data.size}")
    if not data.size and code:  # Nested lists would lose the dimensions after an empty one.
        return np.empty(shape, numpy_type(code))
    return data.reshape(shape).tolist()


def to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: np.asarray(item).tolist() for key, item in value.items()}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if value is None:
        return None
    data = value.ravel().tolist()
    if value.dtype.kind == "c":
        data = [[number.real, number.imag] for number in data]
    return {"type": describe(value).partition("[")[0], "shape": list(value.shape), "data": data}


def save_npz(path: Path, values: Mapping[str, Value]) -> None:
    """Strings are stored as NumPy's own, and the floats and integers that NumPy lacks as float32."""
    arrays = {}
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            message = f"output {name!r} is a {describe(value)}, which .npz cannot hold; use --json"
            raise FoxfireError(Status.UNSUPPORTED_DATATYPE, message)
        stored = str if value.dtype.kind == "O" else np.float32 if _is_foreign(value.dtype) else value.dtype
        arrays[name] = value.astype(stored, copy=False)
    # np.savez would take an output named `file` for its own argument.
    with draft(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
