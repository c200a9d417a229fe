"""What the definition of an operation can ask of the program that it is part of."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph import upward
from graphkit.graph.data import exact_up_to
from graphkit.graph.lower.lowering import Lowering, new_random_stream
from graphkit.graph.lower.tensor import Steps, Tensor
from graphkit.graph.nodes import Stored, sources_of, working_dtype
from graphkit.initializer import resolve_seed
from graphkit.ir import FLOAT32, Node, Shape, ShapeError


class Context(NamedTuple):
    """What a definition can do besides computing a value."""

    lowering: Lowering
    #: The `OperationNode` whose definition is running.
    node: Any
    #: While types are being inferred: stand-ins for the results of the node's body.
    stand_ins: Sequence[Tensor] = ()

    @property
    def is_training(self) -> bool:
        """Whether a gradient is being computed, which switches on dropout and batch statistics."""
        return self.lowering.is_training

    @property
    def origin(self) -> str:
        """The operation and the user's line, for messages."""
        return f"{self.node.label} ({self.node.origin})"

    def require(self, holds: Node, problem: str) -> None:
        """Have a call raise ValueError unless all of `holds` do. It is computed beforehand."""
        self.lowering.require(holds, f"{self.origin} {problem}")

    def sequence(self, node: Node, steps: Steps) -> Tensor:
        """A result on a sequence axis that this operation makes."""
        return self.lowering.sequence(node, steps, self.origin)

    def enter(
        self,
        arguments: Sequence[Tensor],
        wanted: slice = slice(None),
        step: Node | None = None,
        wrap: Callable[[Node], Node] | None = None,
        runs_once: bool = False,
    ) -> list[Tensor]:
        """Some results of the node's body. `wrap` is applied to its parameters and constants."""
        if self.stand_ins:
            return list(self.stand_ins[wanted])
        inputs = self.node.inputs
        given = dict(zip(inputs, arguments[: self.node.attributes["bound"]], strict=False))
        results = inputs[-self.node.body_results :][wanted]
        if wrap is not None:
            reached = ir.postorder(results, lambda x: () if x in given else sources_of(x))
            stored = [x for x in reached if isinstance(x, Stored)]
            given |= {x: Tensor(wrap(self.lowering.stored(x))) for x in stored}
        return [self.node.converted(x) for x in self.lowering.body(given, results, step, runs_once)]

    def positions(self, found: Node, length: ir.Size, source: Node | None = None) -> Node:
        """Positions on an axis as floats like the first operand's, or as int64 if those round.

        As floats, they are NaN wherever `source` is.
        """
        dtype = np.dtype(self.node.inputs[0].dtype or FLOAT32)
        if not ir.is_float(dtype) or (
            length > exact_up_to(dtype) if isinstance(length, int) else ir.is_half(dtype)
        ):
            declared = self.node.outputs[-1].known.dtype or ir.INT64
            if ir.is_float(declared) and self.is_final:
                raise ShapeError(
                    f"has {length} positions, which {dtype} cannot tell apart.\n"
                    "Convert the operand to np.float64, or declare the length."
                )
            return found
        if not isinstance(length, int) and dtype == FLOAT32:
            self.lowering.assumed.add(exact_up_to(dtype) - length)
        found = ir.cast(found, working_dtype(dtype))
        return found if source is None else ir.select(ir.is_nan(source), math.nan, found)

    @property
    def is_final(self) -> bool:
        """Whether a program is being built, and not only types inferred."""
        return self.node.inputs[0] in self.lowering.tensors

    def setting(self, attribute: str, dtype: np.dtype) -> Node:
        """A numeric attribute as a scalar that `set_attribute` can change without compiling."""
        first = Buffer(np.array(self.node.attributes[attribute], np.float64))
        return ir.cast(self.lowering.read(self.node.settings.setdefault(attribute, first)), dtype)

    def latest_operand(self, position: int) -> Node:
        """A parameter's or constant's value after what this run has written to it so far."""
        return (self.lowering.statistics or self.lowering).latest(self._storage(position))

    def random_uniform(self, shape: Shape, dtype: np.dtype, seed: int | None) -> Node:
        """Fresh numbers strictly between 0 and 1 on every run."""
        if self.node.random_stream is None:
            self.node.random_stream = new_random_stream(resolve_seed(seed))
        return self.lowering.random_uniform(self.node.random_stream, shape, working_dtype(dtype))

    def sum_over_ranks(self, *nodes: Node) -> Sequence[Node]:
        """The sum of all ranks' values for each node."""
        return upward.sum_over_ranks(self.lowering, nodes)

    def overwrite_operand(self, position: int, value: Node) -> None:
        """Have the run end by giving a parameter or constant a new value."""
        (self.lowering.statistics or self.lowering).write(self._storage(position), value)

    def _storage(self, position: int) -> Buffer:
        target = self.node.inputs[position].resolved()
        if not isinstance(target, Stored):
            raise ShapeError("can write only to a Parameter or a Constant.")
        return target.storage()
