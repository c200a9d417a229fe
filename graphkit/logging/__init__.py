"""Reporting the progress of training, and searching and drawing graphs."""

from graphkit.logging import graph, progress_print
from graphkit.logging.graph import *
from graphkit.logging.progress_print import *
from graphkit.logging.trace_level import TraceLevel, get_trace_level, set_trace_level

__all__ = ["TraceLevel", "get_trace_level", "graph", "progress_print", "set_trace_level"]
__all__ += graph.__all__ + progress_print.__all__
