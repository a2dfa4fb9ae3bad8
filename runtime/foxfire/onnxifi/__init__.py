"""The ONNXIFI calls, in process. docs/onnxifi.md is the reference.

Handles are strings. A call that ONNXIFI has fail raises a FoxfireError with that status. The submodules are private.
"""

from foxfire.descriptors import Descriptor, Quantization, Result
from foxfire.onnxifi.constants import BackendInfo, BackendProperty, EventState, GraphProperty, LogLevel, Optimization
from foxfire.onnxifi.library import Library as _Library
from foxfire.onnxifi.options import ProcessOptions as _ProcessOptions
from foxfire.state import Carried

__all__ = [
    "BackendInfo",
    "BackendProperty",
    "Carried",
    "Descriptor",
    "EventState",
    "GraphProperty",
    "LogLevel",
    "Optimization",
    "Quantization",
    "Result",
    "cancel_event",
    "get_backend_compatibility",
    "get_backend_ids",
    "get_backend_info",
    "get_current_batch_size",
    "get_event_state",
    "get_extension_function_address",
    "get_graph_report",
    "get_option",
    "init_backend",
    "init_event",
    "init_graph",
    "init_sequence",
    "release_backend",
    "release_backend_id",
    "release_event",
    "release_graph",
    "release_sequence",
    "run_graph",
    "set_graph_io",
    "set_io_and_run",
    "set_option",
    "signal_event",
    "wait_event",
    "wait_event_for",
]

_library = _Library(_ProcessOptions())

get_backend_ids = _library.get_backend_ids
release_backend_id = _library.release_backend_id
get_backend_info = _library.get_backend_info
get_backend_compatibility = _library.get_backend_compatibility
get_extension_function_address = _library.get_extension_function_address
get_option = _library.get_option
set_option = _library.set_option

init_backend = _library.init_backend
release_backend = _library.release_backend

init_graph = _library.init_graph
get_graph_report = _library.get_graph_report
set_graph_io = _library.set_graph_io
run_graph = _library.run_graph
set_io_and_run = _library.set_io_and_run
get_current_batch_size = _library.get_current_batch_size
release_graph = _library.release_graph

init_sequence = _library.init_sequence
release_sequence = _library.release_sequence

init_event = _library.init_event
signal_event = _library.signal_event
cancel_event = _library.cancel_event
get_event_state = _library.get_event_state
wait_event = _library.wait_event
wait_event_for = _library.wait_event_for
release_event = _library.release_event
