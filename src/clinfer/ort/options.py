"""Session and run options. With onnxruntime installed they extend its own, so that its sessions take them."""

import enum
from collections.abc import Callable
from typing import Any

from clinfer.ort import real


def _enumeration(name: str, **members: int) -> Any:
    return real.attribute(name) if real.IS_INSTALLED else enum.IntEnum(name, members, module=__name__)  # type: ignore[misc]


GraphOptimizationLevel = _enumeration(
    "GraphOptimizationLevel",
    ORT_DISABLE_ALL=0,
    ORT_ENABLE_BASIC=1,
    ORT_ENABLE_EXTENDED=2,
    ORT_ENABLE_LAYOUT=3,
    ORT_ENABLE_ALL=99,
)
ExecutionMode = _enumeration("ExecutionMode", ORT_SEQUENTIAL=0, ORT_PARALLEL=1)
ExecutionOrder = _enumeration("ExecutionOrder", DEFAULT=0, PRIORITY_BASED=1, MEMORY_EFFICIENT=2)


class _PlainOptions:
    """Holds what programs set where there is no onnxruntime. None of it changes an answer."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"The options have no entry {key!r}.")
        return self._entries[key]


class _PlainSessionOptions(_PlainOptions):
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    inter_op_num_threads = intra_op_num_threads = 0
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath = ""
    profile_file_prefix = "onnxruntime_profile_"

    add_session_config_entry = _PlainOptions._add_entry
    get_session_config_entry = _PlainOptions._get_entry


class _PlainRunOptions(_PlainOptions):
    terminate = only_execute_path_to_fetches = False

    add_run_config_entry = _PlainOptions._add_entry
    get_run_config_entry = _PlainOptions._get_entry


_SessionBase: Any = real.original("SessionOptions") if real.IS_INSTALLED else _PlainSessionOptions
_RunBase: Any = real.original("RunOptions") if real.IS_INSTALLED else _PlainRunOptions


def _only_onnxruntime(base: Any, name: str) -> Callable[..., Any]:
    """A method that changes what a model computes in a way that only the real engine can follow."""

    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        real.original("InferenceSession", name)
        self._needs_onnxruntime = name
        return getattr(base, name)(self, *arguments, **keywords)

    return method


class SessionOptions(_SessionBase):
    add_initializer = _only_onnxruntime(_SessionBase, "add_initializer")
    add_external_initializers = _only_onnxruntime(_SessionBase, "add_external_initializers")
    add_external_initializers_from_files_in_memory = _only_onnxruntime(
        _SessionBase, "add_external_initializers_from_files_in_memory"
    )
    register_custom_ops_library = _only_onnxruntime(_SessionBase, "register_custom_ops_library")

    def __init__(self) -> None:
        super().__init__()
        self._fixed_sizes: dict[str, int] = {}

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._fixed_sizes[name] = size
        if real.IS_INSTALLED:
            super().add_free_dimension_override_by_name(name, size)


class RunOptions(_RunBase):
    add_active_adapter = _only_onnxruntime(_RunBase, "add_active_adapter")


def needs_onnxruntime(options: Any) -> str:
    """What in these session or run options only the real engine can honour, if anything."""
    if real.IS_INSTALLED and isinstance(options, _SessionBase):
        # Programs read these files afterwards.
        for name in ("enable_profiling", "optimized_model_filepath"):
            if getattr(options, name):
                return name
        if getattr(options, "has_providers", bool)():
            return "add_provider"
    return getattr(options, "_needs_onnxruntime", "")


def fixed_sizes(options: Any) -> dict[str, int]:
    return getattr(options, "_fixed_sizes", {})
