"""Internal: what a graph is made of: variables and nodes, their types, and copies of them."""

from graphkit.graph.nodes.blocks import Block, find_one, search, walk
from graphkit.graph.nodes.cloning import Cloner, clone_graph, replace_placeholders
from graphkit.graph.nodes.cycles import components
from graphkit.graph.nodes.dtypes import Takes, promoted, working_dtype
from graphkit.graph.nodes.node import (
    CloneMethod,
    Combine,
    GraphNode,
    behind_blocks,
    inputs_under,
    leaves_under,
    needed_inputs,
    nodes_under,
    outer_sources,
    sources_of,
    subject_of,
    undelayed_sources,
)
from graphkit.graph.nodes.operands import (
    as_operands,
    as_variable,
    as_variables,
    flatten_outputs,
    is_symbolic,
)
from graphkit.graph.nodes.pickling import Wiring
from graphkit.graph.nodes.signatures import Signature, VariableType
from graphkit.graph.nodes.stored import Constant, Parameter, Stored, fits
from graphkit.graph.nodes.tracing import (
    captured_results,
    declared_input,
    match_arguments,
    rooted,
    trace,
)
from graphkit.graph.nodes.variables import (
    BATCH_AXIS,
    DEFAULT_DTYPE,
    UNKNOWN,
    UNKNOWN_SHAPE,
    Type,
    Variable,
    as_dynamic_axes,
    as_shape,
    default_dtype,
    new_placeholder,
    new_variable,
    require_known,
    serial_numbers,
)
