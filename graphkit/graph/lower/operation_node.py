"""A node that applies an operation: running its definition for types, and for lowering."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.axis import Axis
from graphkit.backends.buffer import Buffer
from graphkit.graph import upward
from graphkit.graph.data import rounded_index
from graphkit.graph.lower import recurrence
from graphkit.graph.lower.context import Context
from graphkit.graph.lower.definition import (
    AsItIs,
    Indices,
    NodeAsItIs,
    Operation,
    Role,
    settle_by_broadcasting,
)
from graphkit.graph.lower.inputs import Feed
from graphkit.graph.lower.lowering import Computation, Lowering, new_random_stream
from graphkit.graph.lower.tensor import BATCH, Steps, Tensor, align
from graphkit.graph.nodes import (
    BATCH_AXIS,
    UNKNOWN,
    CloneMethod,
    Constant,
    GraphNode,
    Stored,
    Takes,
    Type,
    Variable,
    behind_blocks,
    sources_of,
    working_dtype,
)
from graphkit.initializer import resolve_seed
from graphkit.ir import FLOAT32, ShapeError
from graphkit.ir.primitives.external import InParts
from graphkit.ir.sizes import estimate


class OperationNode(Computation):
    """An operation applied to variables."""

    #: Whether it comes from a file, which must open even if building it anew would be refused.
    is_loaded = False

    def __init__(
        self,
        operation: Operation,
        inputs: Sequence[Variable],
        attributes: dict[str, Any],
        name: str,
    ) -> None:
        count = operation.output_count
        super().__init__(inputs, name, count(**attributes) if callable(count) else count)
        self.body_results = attributes["results"] if operation.role is Role.ENCLOSES else 0
        self.operation, self.attributes = operation, attributes
        self.op_name = operation.key.split("/")[0]
        self.gives_truth_values = operation.takes in (Takes.COMPARABLES, Takes.BITS)
        if operation.role in (Role.LOOKS_BACK, Role.LOOKS_AHEAD):
            self.delay = attributes["offset"] * (1 if operation.role is Role.LOOKS_BACK else -1)
        self.random_stream: Buffer | None = None
        #: The adjustable attributes that programs read.
        self.settings: dict[str, Buffer] = {}
        #: The dtype that it works in.
        self._dtype = FLOAT32

    @property
    def label(self) -> str:
        return self.operation.key.split("/")[1]

    def listed_inputs(self, for_arguments: bool) -> Sequence[Variable]:
        rule = self.operation.right_first
        is_swapped = rule == "always" or (rule == "parameters" and not for_arguments)
        return self.inputs[::-1] if is_swapped else self.inputs

    def choose_seed(self) -> None:
        """If it draws random numbers, take an automatic seed now, and not at the first draw."""
        if self.random_stream is None and "seed" in self.attributes:
            self.random_stream = new_random_stream(resolve_seed(self.attributes["seed"]))

    def set_attribute(self, name: str, value: Any) -> None:
        if name == "rngSeed" and "seed" in self.attributes:
            self.attributes["seed"] = seed = resolve_seed(value)
            if self.random_stream is not None:
                self.random_stream.edit()[:] = new_random_stream(seed).read()
        elif name in (adjustable := self.operation.adjustable or {}):
            attribute, check = adjustable[name]
            check(value)
            self.attributes[attribute] = value
            if attribute in self.settings:
                self.settings[attribute].edit()[...] = value
        else:
            super().set_attribute(name, value)

    def output_types(self) -> Sequence[Type]:
        if self.operation.role is Role.DIFFERENTIATES:
            for variable in self.inputs[: self.attributes["variables"]]:
                variable.is_distinct = True
        dtype = self._agree_on_dtype()
        self._mark_indices()
        self._settle_operands()
        types = [variable.resolved().known for variable in self.inputs]
        try:
            return self._types_from(types, dtype)
        except ShapeError:
            if all(type.is_settled for type in types):
                raise
            # It may have been the guess at a placeholder's dynamic axes.
            return [UNKNOWN] * len(self.outputs)

    def guess_types(self, like: Type) -> Sequence[Type]:
        types = [variable.resolved().known for variable in self.inputs]
        shapes = [type.shape for type in types]
        with suppress(ShapeError):
            found = self._types_from(types, self._agree_on_dtype())
            if found[0].has_layout:
                return found
        shape = None
        known = [type.shape or () for type in types if type.has_shape]
        if self.operation.guess is not None:
            shape = self.operation.guess(*shapes, **self.attributes)
        elif self.delay and self.outputs[0].known.has_shape:
            shape = self.outputs[0].known.shape
        elif known and (self.delay or self.operation.is_elementwise):
            shape = max(known, key=lambda shape: (len(shape), estimate(ir.product(shape))))
        return [UNKNOWN if shape is None else like._replace(shape=shape)] * len(self.outputs)

    def _types_from(self, types: list[Type], dtype: np.dtype | None) -> Sequence[Type]:
        if not all(type.has_shape for type in types):
            return [self._partial_type(types)] * len(self.outputs)
        self._dtype, has_axes = dtype or FLOAT32, all(x.has_layout for x in types)
        stand_ins = self._converted([_stand_in(slot, type) for slot, type in enumerate(types)])
        results = self.run_definition(
            stand_ins, Lowering(Feed([])) if self.operation.takes_context else None
        )
        return [
            Type(x.shape, self._dtype_of(x, dtype), _declared(x.axes) if has_axes else None)
            for x in results
        ]

    def _partial_type(self, types: list[Type]) -> Type:
        """What is known of the result while an operand has dynamic axes, but no shape yet."""
        all_axes = [x.axes for x in types if x.axes is not None]
        if len(all_axes) < len(types) or not (self.delay or self.operation.is_elementwise):
            return UNKNOWN
        axes = max(all_axes, key=len)
        # As in CNTK, a state is taken to keep its first shape, unless that is one number.
        if self.delay and types[0].shape is None and types[1].has_shape:
            is_number = ir.product(types[1].shape or ()) == 1 and not types[1].axes
            return Type(None if is_number else types[1].shape, None, types[0].axes)
        return Type(None, None, types[0].axes if self.delay else axes)

    def _agree_on_dtype(self) -> np.dtype | None:
        """The dtype that it works in, if that is known yet. Numbers that wait for one get it."""
        operands, aside = [x.resolved() for x in self.inputs], self._kept_aside()
        deciding = [x for k, x in enumerate(operands) if k not in aside]
        if all(x.is_from_constants and ir.is_float(np.dtype(x.dtype)) for x in deciding):
            # A table of constants follows its float indices, as any constant does.
            deciding += [x for x in operands if ir.is_float(np.dtype(x.dtype))]
        dtype = self.operation.takes.dtype_for(deciding or operands)
        for k, x in enumerate(operands):
            if dtype is None or not isinstance(x, Constant):
                continue
            if x.integers is not None and not ir.is_float(dtype) and k not in aside:
                x.adopt(dtype)
            elif x.awaits_dtype:
                x.adopt(working_dtype(dtype) if ir.is_float(dtype) else FLOAT32)
        return dtype

    def _kept_aside(self) -> set[int]:
        """The positions of the operands that are not converted to the others' dtype."""
        return set(self.operation.positions_of((AsItIs, NodeAsItIs, Indices), len(self.inputs)))

    def _converted(self, operands: list[Tensor]) -> list[Tensor]:
        aside = self._kept_aside()
        return [x if k in aside else self.converted(x) for k, x in enumerate(operands)]

    def converted(self, x: Tensor) -> Tensor:
        """An operand, or a result of the node's body, in the dtype that the definition gets."""
        is_kept = self.operation.takes is Takes.A_MIX and not ir.is_float(x.node.dtype)
        return x if is_kept else x.holding(ir.cast(x.node, working_dtype(self._dtype)))

    def _dtype_of(self, result: Tensor, dtype: np.dtype | None) -> np.dtype | None:
        if (chosen := self.attributes.get("dtype")) or dtype is None:
            return chosen
        is_own = self.operation.takes is Takes.A_MIX or (
            self.gives_truth_values and not ir.is_float(dtype)
        )
        return result.node.dtype if is_own and not ir.is_float(result.node.dtype) else dtype

    def _mark_indices(self) -> None:
        """Find the leaves whose whole numbers reach an index. Rounding them would change it."""
        marked = [self.inputs[k] for k in self.operation.positions_of([Indices], len(self.inputs))]
        if any(output.is_index for output in self.outputs):
            marked = [*marked, *self.carries(self.outputs[0])]

        def unmarked(variable: Variable) -> Sequence[Variable]:
            if variable.is_index or not ir.is_float(
                np.dtype(variable.resolved().known.dtype or FLOAT32)
            ):
                return ()
            owner = variable.producer
            return (
                owner.carries(variable)
                if isinstance(owner, OperationNode)
                else sources_of(variable)
            )

        for x in ir.postorder([x.resolved() for x in marked], unmarked):
            if isinstance(x, Constant) and x.rounded and not x.awaits_dtype:
                if x.integers is None:
                    raise rounded_index(f"the value of {x!r}", x.rounded, np.dtype(x.dtype))
                x.adopt(x.integers.dtype)
            x.is_index = True

    def carries(self, output: Variable) -> Sequence[Variable]:
        """The operands whose whole numbers it moves or counts with, to give this output."""
        is_exact = self.operation.takes not in (Takes.FLOATS, Takes.ONLY_FLOATS, Takes.A_MIX)
        if self.op_name == "Argument":
            return self.inputs[:1]
        if self.body_results:
            return self.inputs
        aside = self._kept_aside()
        exact = [x for k, x in enumerate(self.inputs) if k not in aside]
        return exact if is_exact and not self.gives_truth_values else ()

    def _settle_operands(self) -> None:
        leaves = [variable.resolved() for variable in self.inputs]
        shapes: list[Any] = [leaf.known.shape for leaf in leaves]
        settle = self.operation.settle or (self.operation.is_elementwise and settle_by_broadcasting)
        if not settle or None in shapes or all(x.known.has_shape for x in leaves):
            return
        options = self.attributes
        if options.get("infer_input_rank_to_map") == 0:
            options = options | {"infer_input_rank_to_map": leaves[0].gained_axes}
        for operand, shape in zip(leaves, settle(*shapes, **options), strict=True):
            leaf = behind_blocks(operand)
            if shape == leaf.known.shape or not (isinstance(leaf, Stored) or leaf.is_input):
                continue
            if not all(isinstance(new, int) or new in leaf.known.shape for new in shape):  # type: ignore[operator]
                raise ShapeError("cannot infer a length from a free one.\nGive the full shape.")
            leaf.settle(shape)

    def lower_cycle(self, lowering: Lowering, cycle: Sequence[Variable]) -> None:
        """As a delay, record the tensors of the variables on its cycle."""
        recurrence.lower_cycle(lowering, cycle)

    def lower(self, lowering: Lowering) -> None:
        self._dtype = self._agree_on_dtype() or FLOAT32
        outer = self.inputs[: len(self.inputs) - self.body_results]
        operands = self._converted([lowering.tensors[x] for x in outer])
        if self.operation.role is Role.DIFFERENTIATES:
            lowering.python_calls.update(dict.fromkeys(lowering.python_calls, True))
        with self.explaining_errors(() if self.body_results else operands):
            is_laid_out = any(isinstance(x.node.op, InParts) for x in operands)
            spread = upward.compute_on_parts(self, operands, lowering) if is_laid_out else None
            results = self.run_definition(operands, lowering) if spread is None else [spread]
        for variable, result in zip(self.outputs, results, strict=True):
            wanted = working_dtype(np.dtype(variable.dtype))
            lowering.tensors[variable] = result.holding(ir.cast(result.node, wanted))

    def run_definition(self, operands: list[Tensor], lowering: Lowering | None) -> Sequence[Tensor]:
        """The results of the definition."""
        operation, keywords = self.operation, dict(self.attributes)
        count = len(self.inputs) - self.body_results
        values: Sequence[Any] = operands[:count]
        if operation.is_elementwise:
            values, axes = align(*operands)
        if operation.takes_context and lowering is not None:
            keywords["context"] = Context(lowering, self, operands[count:])
        if operation.is_variadic:
            result = operation.definition(*values, **keywords)
        else:
            named = {x.name: value for x, value in zip(operation.operands, values, strict=True)}
            result = operation.definition(**named, **keywords)
        if operation.is_elementwise:
            return [Tensor(result, axes)]
        return [result] if isinstance(result, Tensor) else result

    def copy(self, inputs: Sequence[Variable], method: CloneMethod) -> GraphNode:
        twin = type(self)(self.operation, inputs, dict(self.attributes), self.name)
        if self.delay and self.outputs[0].known.is_settled:
            twin.outputs[0].known = UNKNOWN._replace(shape=self.outputs[0].known.shape)
        return twin


def _stand_in(slot: int, type: Type) -> Tensor:
    axes = (BATCH_AXIS,) if type.axes is None else type.axes
    dynamic = (ir.symbol(BATCH), ir.symbol("steps"))[: len(axes)]
    if len(axes) > 1:
        axes = (BATCH_AXIS, Steps(axes[1].name, ir.Input(slot, dynamic[:1], ir.INT64)()))
    node = ir.Input(slot, (*dynamic, *(type.shape or ())), working_dtype(type.dtype or FLOAT32))()
    return Tensor(node, axes)


def _declared(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return (axes[0], Axis(axes[1].name)) if len(axes) > 1 else axes
