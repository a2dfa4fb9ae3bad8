"""The inputs that a `model_warmup` sample describes."""

from pathlib import Path
from typing import Any

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire_proto import codec
from foxfire_server.repository.completion import check_type
from foxfire_server.repository.layout import WARM_UP_FOLDER
from foxfire_server.repository.signature import CODES, Shape, Signature, Tensor, fits, reshape


def warm_up_inputs(sample: Any, signature: Signature, folder: Path | None) -> dict[str, Array]:
    """In the shapes that the graph takes. `folder` is the model's."""
    rows = 1 if signature.supplied else sample.batch_size or 1  # A step of a sequence is one row.
    dims = {name: tuple(entry.dims) for name, entry in sample.inputs.items()}
    signature, batch_axis = _form(signature, dims, rows)
    inputs = {}
    for name, entry in sample.inputs.items():
        if name in signature.supplied:  # Triton's samples have to give the controls.
            continue
        tensor = signature.inputs.get(name)
        if tensor is None or tensor.datatype is None:
            raise FoxfireError(Status.UNIDENTIFIED_NAME, f"the model has no tensor input {name!r}")
        check_type(f"input {name!r}", tensor, entry.data_type)
        try:
            inputs[name] = _input(tensor, CODES[tensor.datatype], entry, batch_axis, folder)
        except FoxfireError as error:
            raise error.within(f"input {name!r}") from None
    return inputs


def read_tensor(path: Path, code: int, dims: Shape, *, as_text: bool = True) -> Array:
    """From raw bytes. As in Triton, a file of numbers may hold more than is used."""
    dtype = numpy_type(code)
    with path.open("rb") as file:
        data = file.read(-1 if dtype.kind == "O" else codec.element_count(code, dims) * dtype.itemsize)
    try:
        return codec.decode(code, dims, data, as_text)
    except FoxfireError as error:
        raise error.within(f"file {path.name!r}") from None


def _form(signature: Signature, dims: dict[str, Shape], rows: int) -> tuple[Signature, Shape]:
    """The signature that a sample is written for, and the batch axis that its dims leave out.

    Without a max_batch_size, the dims may be whole, or count on the batch axis with which Triton completes a model.
    """
    forms = [signature] if signature.padded is None else [signature, signature.padded]
    batch_axes = [(rows,)] if signature.max_rows else [(), (rows,)]
    for batch_axis in batch_axes:
        for form in forms:
            known = dims.keys() & form.inputs.keys()
            if all(fits(batch_axis + dims[name], form.inputs[name].shape) for name in known):
                return form, batch_axis
    return signature, batch_axes[0]


def _input(tensor: Tensor, code: int, entry: Any, batch_axis: Shape, folder: Path | None) -> Array:
    dims, dtype = tuple(entry.dims), numpy_type(code)
    shape = batch_axis + dims
    codec.element_count(code, shape)
    if entry.input_data_file and folder is not None:
        row = read_tensor(folder / WARM_UP_FOLDER / entry.input_data_file, code, dims, as_text=not tensor.is_binary)
    elif entry.random_data and dtype.kind == "f":
        row = np.asarray(np.random.default_rng(0).standard_normal(dims)).astype(dtype)
    else:  # Random integers would be bad indices.
        row = np.full(dims, "" if dtype.kind == "O" else 0, dtype)
    array = np.array(np.broadcast_to(row, shape), order="C")
    return array if tensor.model_shape is None else reshape(array, tensor.shape or (), tensor.model_shape)
