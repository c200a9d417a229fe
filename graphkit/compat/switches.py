"""Internal: the switches of `cntk_py`. One that would change a result is here only if it works."""

import functools
import os

from graphkit import debugging, device, learners, logging
from graphkit.graph.user_lines import warn
from graphkit.initializer import resolve_seed

__all__ = [
    "always_allow_setting_default_device",
    "default_unit_gain_value",
    "disable_cpueval_optimization",
    "disable_forward_values_sharing",
    "disable_gradient_accumulation_optimization",
    "disable_node_timeing",
    "disable_profiler",
    "enable_cpueval_optimization",
    "enable_forward_values_sharing",
    "enable_gradient_accumulation_optimization",
    "enable_node_timing",
    "enable_profiler",
    "enable_synchronous_gpukernel_execution",
    "generate_random_seed",
    "get_max_num_cputhreads",
    "get_trace_level",
    "is_synchronous_gpukernel_execution_enabled",
    "set_checked_mode",
    "set_computation_network_trace_level",
    "set_default_unit_gain_value",
    "set_gpumemory_allocation_trace_level",
    "set_math_lib_trace_level",
    "set_max_num_cputhreads",
    "set_trace_level",
    "start_profiler",
    "stop_profiler",
]

default_unit_gain_value = learners.default_unit_gain_value
set_default_unit_gain_value = learners.set_default_unit_gain_value
get_max_num_cputhreads, set_max_num_cputhreads = device.get_num_threads, device.set_num_threads
get_trace_level, set_trace_level = logging.get_trace_level, logging.set_trace_level
set_checked_mode = debugging.set_checked_mode
set_computation_network_trace_level = debugging.set_computation_network_trace_level
start_profiler, stop_profiler = debugging.start_profiler, debugging.stop_profiler
enable_profiler, disable_profiler = debugging.enable_profiler, debugging.disable_profiler
enable_node_timing = functools.partial(debugging.set_node_timing, True)
disable_node_timeing = functools.partial(debugging.set_node_timing, False)  # CNTK's spelling


def generate_random_seed() -> int:
    """The next automatic seed."""
    return resolve_seed(None)


def enable_synchronous_gpukernel_execution() -> None:
    """Have CUDA wait for each kernel. It reads this once, so call it before a GPU is used."""
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"


def is_synchronous_gpukernel_execution_enabled() -> bool:
    """Whether CUDA is told to wait for each kernel."""
    return os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def set_gpumemory_allocation_trace_level(level: int) -> None:
    """Above 0 it warns that there is no such trace."""
    if level > 0:
        warn("graphkit has no such trace. C.debugging.profile() lists what a step runs.")


set_math_lib_trace_level = set_gpumemory_allocation_trace_level


def _without_effect() -> None:
    """In CNTK this trades memory for speed, and changes no result. Here the compiler decides."""


enable_forward_values_sharing = disable_forward_values_sharing = _without_effect
enable_cpueval_optimization = disable_cpueval_optimization = _without_effect
enable_gradient_accumulation_optimization = _without_effect
disable_gradient_accumulation_optimization = _without_effect


def always_allow_setting_default_device() -> None:
    """That is always allowed."""
