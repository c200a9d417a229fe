"""Attention in bfloat16 by cuDNN, whose Python frontend builds a graph for each problem."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Problem(NamedTuple):
    """The buffers are those of a `NarrowAttend`."""

    layers: int
    queries: int
    keys: int
    width: int
    is_causal: bool
    is_back: bool


class Attend(NamedTuple):
    """A call. Its buffers are the operands, the results and the workspace."""

    graph: Any
    buffers: Sequence[Any]
    writes: Sequence[Any]
    work: int


def find_frontend() -> Any:
    """The module, or None if it is not installed."""
    try:
        import cudnn
    except ImportError:
        return None
    return cudnn


def graph_of(cudnn: Any, problem: Problem, **options: Any) -> Any:
    """The graph, not yet built. Its tensors are numbered from 1, in the order of the buffers."""
    types, (layers, queries, keys, width, is_causal, is_back) = cudnn.data_type, problem
    graph = cudnn.pygraph("attention", types.BFLOAT16, types.FLOAT, types.FLOAT, **options)
    of_queries, of_keys = [(rows, width, types.BFLOAT16) for rows in (queries, keys)]
    statistics, tensors = (queries, 1, types.FLOAT), list[Any]()

    def layout(rows: int, columns: int) -> tuple[list[int], list[int]]:
        return [1, layers, rows, columns], [layers * rows * columns, rows * columns, columns, 1]

    operands = [of_queries, of_keys, of_keys, *[of_queries, statistics, of_queries] * is_back]
    for rows, columns, kind in operands:
        tensors.append(graph.tensor(*layout(rows, columns), kind, uid=len(tensors) + 1))
    settings = {"attn_scale": width**-0.5, "use_causal_mask": is_causal}
    if is_back:
        *first, logarithms, grad = tensors
        results = graph.sdpa_backward(*first, grad, logarithms, **settings)
    else:
        results = graph.sdpa(*tensors, generate_stats=True, **settings)
    kinds = operands[:3] if is_back else [of_queries, statistics]
    for number, (result, (rows, columns, kind)) in enumerate(zip(results, kinds, strict=True)):
        lengths, strides = layout(rows, columns)
        result.set_output(True).set_dim(lengths).set_stride(strides).set_data_type(kind)
        result.set_uid(len(tensors) + 1 + number)
    return graph


class Frontend:
    """A handle of its own, on one stream of the current context."""

    def __init__(self, cudnn: Any, stream: int) -> None:
        self._cudnn, self._handle = cudnn, cudnn.create_handle()
        cudnn.set_stream(handle=self._handle, stream=stream)
        self._graphs: dict[Problem, Any] = {}

    def graph_for(self, problem: Problem) -> Any:
        """The built graph, or None if cuDNN refuses the problem."""
        if problem not in self._graphs:
            cudnn = self._cudnn
            try:
                graph = graph_of(cudnn, problem, handle=self._handle)
                graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError):
                graph = None
            self._graphs[problem] = graph
        return self._graphs[problem]

    def attend(self, call: Attend, addresses: Sequence[int]) -> None:
        """Put a call on the stream."""
        call.graph.execute(dict(enumerate(addresses[:-1], 1)), addresses[-1], self._handle)
