"""What a model's `sequence_batching` asks for: the control inputs, and the state that is carried."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.outline import Outline
from foxfire.host.binder import Binder
from foxfire.state import Carried
from foxfire_proto import codec
from foxfire_server.repository.completion import datatype_of
from foxfire_server.repository.config import Config
from foxfire_server.repository.layout import INITIAL_STATE_FOLDER
from foxfire_server.repository.signature import CODES, fits
from foxfire_server.repository.warm_up import read_tensor

_DEFAULT_IDLE_MICROSECONDS = 1_000_000  # Triton's.
_FLAG_TYPES: dict[str, Any] = {"int32_false_true": np.int32, "fp32_false_true": np.float32, "bool_false_true": np.bool_}
_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


class SequenceMark(NamedTuple):
    """A request's place in its sequence. The number 5 and the string "5" are different ids."""

    id: int | str
    starts: bool
    ends: bool


def idle_microseconds(config: Config) -> int:
    return config.sequence_batching.max_sequence_idle_microseconds or _DEFAULT_IDLE_MICROSECONDS


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, message)


class Controls:
    """The inputs that tell a model where in its sequence a request stands. A `function` must take them."""

    def __init__(self, config: Config, function: Outline | None = None) -> None:
        self._flags: dict[str, tuple[str, Array]] = {}  # By input: the kind, and its values for false and true.
        self._ids: dict[str, np.dtype[Any]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        declared = {} if function is None else {spec.name: spec.shape for spec in function.inputs}
        for entry in config.sequence_batching.control_input:
            try:
                self._add(entry)
            except FoxfireError as error:
                raise error.within(f"control_input {entry.name!r}") from None
            shape = declared.get(entry.name)
            self._shapes[entry.name] = (1,) * (1 + bool(config.max_batch_size) if shape is None else len(shape))
        if function is not None:
            binder = Binder(function.inputs, function.outputs, function.defaults)
            for name, value in self.for_warm_up().items():
                try:
                    binder.bind_input(name, value)
                except FoxfireError as error:
                    raise error.within("control_input") from None

    def for_request(self, mark: SequenceMark) -> dict[str, Array]:
        is_set = {"START": mark.starts, "END": mark.ends, "READY": True}
        inputs = {
            name: np.full(self._shapes[name], values[int(is_set[kind])]) for name, (kind, values) in self._flags.items()
        }
        for name, dtype in self._ids.items():
            _check_id(mark.id, name, dtype)
            inputs[name] = np.full(self._shapes[name], mark.id, dtype)
        return inputs

    def warm_up_mark(self) -> SequenceMark:
        """Of a sequence with one request."""
        return SequenceMark("warm-up" if np.dtype(object) in self._ids.values() else 1, starts=True, ends=True)

    def for_warm_up(self) -> dict[str, Array]:
        return self.for_request(self.warm_up_mark())

    def _add(self, entry: Any) -> None:
        if entry.name in self._shapes or len(entry.control) != 1:
            raise _invalid("it must be listed once, with one control")
        control = entry.control[0]
        if control.kind not in control.Kind.values():
            raise _invalid(f"there is no kind {control.kind}")
        kind = control.Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_")
        if kind == "CORRID":
            datatype = datatype_of("it", control.data_type)
            if datatype not in _ID_TYPES:
                raise _invalid(f"a sequence's id is a string or an integer of 32 or 64 bits, not {datatype}")
            self._ids[entry.name] = numpy_type(CODES[datatype])
            return
        lists = [np.array(getattr(control, field), dtype) for field, dtype in _FLAG_TYPES.items()]
        given = [values for values in lists if len(values)]
        if [len(values) for values in given] != [2]:
            raise _invalid(f"it needs two values, for false and true, in one of {', '.join(_FLAG_TYPES)}")
        self._flags[entry.name] = kind, given[0]


def _check_id(value: int | str, name: str, dtype: np.dtype[Any]) -> None:
    if dtype.kind == "O":
        expected, is_valid = "a string", isinstance(value, str)
    else:
        expected, is_valid = f"a number that fits {dtype}", isinstance(value, int) and value <= np.iinfo(dtype).max
    if not is_valid:
        message = f"parameter 'sequence_id' goes to the input {name!r}, so it must be {expected}; got {value!r:.60}"
        raise FoxfireError(Status.INVALID_VALUE, message)


def carried_pairs(config: Config, function: Outline, folder: Path | None) -> list[Carried]:
    """Clients can ask for a state that is listed as an output. `folder` is the model's."""
    pairs, listed = [], {each.name for each in config.output}
    ranks = {spec.name: len(spec.shape or ()) for spec in function.inputs}
    for state in config.sequence_batching.state:
        try:
            initial = _initial_value(state, folder)
        except FoxfireError as error:
            raise error.within(f"state {state.input_name!r}") from None
        # Without a max_batch_size, the dims may still count on the batch axis with which Triton completes a model.
        has_rows = config.max_batch_size or ranks.get(state.input_name) == initial.ndim + 1
        initial = initial[np.newaxis] if has_rows else initial
        pairs.append(Carried(state.input_name, state.output_name, initial, visible=state.output_name in listed))
    return pairs


def _initial_value(state: Any, folder: Path | None) -> Array:
    """Without an `initial_state` Triton gives each variable size as 1, and leaves the values unset. Here they are 0."""
    code, dims = CODES[datatype_of("it", state.data_type)], tuple(1 if dim == -1 else dim for dim in state.dims)
    if len(state.initial_state) > 1:
        raise _invalid("it has more than one initial_state")
    for initial in state.initial_state:
        dims = tuple(initial.dims)
        if initial.data_type not in (0, state.data_type):
            raise _invalid("its initial_state has another data_type")
        if min(dims, default=0) < 0 or not fits(dims, tuple(state.dims)):
            raise _invalid(f"the dims of its initial_state must be fixed and fit {list(state.dims)}, got {list(dims)}")
        if initial.data_file and folder is not None:
            return read_tensor(folder / INITIAL_STATE_FOLDER / initial.data_file, code, dims)
    codec.element_count(code, dims)
    return np.full(dims, "" if numpy_type(code).kind == "O" else 0, numpy_type(code))
