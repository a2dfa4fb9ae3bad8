"""The options of a session and of a run. Those that only tune ONNX Runtime's speed, memory or log are kept unread."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from foxfire.host.running.run import Run
from foxfire.ort.errors import not_offered

# An entry in one of ONNX Runtime's own families may change an answer, unless it is known not to or is switched off.
_FAMILIES = ("session.", "optimization.", "mlas.", "ep.")
_HARMLESS = (
    "session.intra_op",
    "session.inter_op",
    "session.force_spinning_stop",
    "session.dynamic_block_base",
    "session.use_",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.disable_qdq_constant_folding",
    "session.disable_double_qdq_remover",
    "session.disable_aot_function_inlining",
    "session.qdqisint8allowed",
    "session.x64quantprecision",  # It asks for 8-bit sums that do not saturate, and ours never do.
    "session.strict_shape_type_inference",
    "session.allow_released_opsets_only",
    "optimization.disable_specified_optimizers",
    "mlas.disable_",
    "ep.dynamic.workload_type",
)


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    sizes_by_name: dict[str, int] = field(default_factory=dict, init=False)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        is_harmless = key.startswith(_HARMLESS) or (key, value) == ("session.load_model_format", "ONNX")
        if key.startswith(_FAMILIES) and value != "0" and not is_harmless:
            raise not_offered(f"the entry {key}={value}, which may change what the model gives", "leave it out")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.sizes_by_denotation[denotation.lower()] = size

    def has_providers(self) -> bool:
        return False

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise not_offered(f"the operator library {path!r}", "use foxfire.register_operator")

    def add_initializer(self, *_: object) -> NoReturn:
        raise not_offered("initializers given through SessionOptions", "save them with the model")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass(slots=True, eq=False)
class RunOptions:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False
    runs: set[Run] = field(default_factory=set, init=False, repr=False)  # Those in progress with these options.
    _terminate: bool = field(default=False, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    @property
    def terminate(self) -> bool:
        """Setting it stops the runs that have these options, and refuses new ones until it is cleared."""
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate = bool(value)
        if value:
            for run in self.runs.copy():
                run.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise not_offered("a LoRA adapter", "give its weights as inputs")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]
