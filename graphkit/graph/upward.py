"""The calls that go against the direction of imports. The module named with each one sets it.

`x + y` and `model.save(...)` are methods, but the code that does their work is built on the classes
that have them. Those classes are above this module too, so here they are `Any`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphkit.files import FileName
from graphkit.ir import Node

#: `graph.function`: the `Function` that stands for one node.
function_for_node: Callable[[Any], Any]
#: `ops`: the public function behind each of Python's operators.
operators: Mapping[str, Callable[..., Any]]

#: `formats`: a function to a file, a file or its bytes to a function, and a file's values into one.
save: Callable[[Any, FileName], None]
load: Callable[[FileName | bytes], Any]
restore: Callable[[Any, FileName], None]
#: `onnx`: the same for ONNX. Saving takes options too.
save_onnx: Callable[..., None]
load_onnx: Callable[[FileName | bytes], Any]

#: `train.fitting`: `Function.train` and `Function.test`.
train: Callable[..., Any]
test: Callable[..., Any]

#: `distributed.collectives`: in a lowering, the sum of all ranks' values for each node.
sum_over_ranks: Callable[[Any, Sequence[Node]], Sequence[Node]]
#: `distributed.propagation`: a node's result from operands that are laid out across ranks, or None.
compute_on_parts: Callable[[Any, list[Any], Any], Any]
#: `distributed.split_models`: has a lowered model with layouts check the ranks' data.
require_same_data: Callable[[Any], None]
