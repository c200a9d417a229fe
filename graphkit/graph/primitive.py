"""A node that applies an operation: running its definition for types, and for lowering."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.apply import Apply, sources_of
from graphkit.graph.arrays import exact_up_to, rounded_index
from graphkit.graph.cloning import Cloner
from graphkit.graph.dtypes import Takes, working_dtype
from graphkit.graph.feeding import Feed
from graphkit.graph.lowering import Lowering, new_random_stream
from graphkit.graph.tensor import BATCH, BATCH_AXIS, Steps, Tensor, align
from graphkit.graph.variables import UNKNOWN, Constant, Stored, Type, Variable
from graphkit.initializer import resolve_seed
from graphkit.ir import FLOAT32, Node, Shape, ShapeError
from graphkit.ir.primitives.external import InParts
from graphkit.ir.sizes import estimate

#: From the operands' shapes, some with inferred lengths, and the attributes, to better shapes.
Settle = Callable[..., Sequence[Shape]]


class Operation(NamedTuple):
    """A definition, and what the graph needs to know besides."""

    op_name: str
    definition: Callable[..., Any]
    operand_names: tuple[str, ...]
    is_variadic: bool
    is_elementwise: bool
    takes_context: bool
    settle: Settle | None
    #: A number, or a function of the attributes.
    output_count: int | Callable[..., int]
    gives_truth_values: bool
    #: Whether CNTK visits the second operand first: never, for "parameters", or "always".
    right_first: str
    #: For a delay, which way its `offset` points.
    delay_sign: int
    #: From the operands' shapes, some None, and the attributes, to the likely shape of the result.
    guess: Callable[..., Shape | None] | None
    #: The attributes, with their defaults.
    options: inspect.Signature
    #: Whether it has a body: see `enclosing`. Attributes count the `bound` inputs and `results`.
    encloses: bool
    #: Whether it takes derivatives for its first inputs, as many as its attribute `variables` says.
    differentiates: bool
    takes: Takes
    #: The positions of the operands that are indices, and of those that keep their dtype too.
    indices: slice
    as_they_are: slice

    @property
    def key(self) -> str:
        """Its name in saved models, which stays the same if it moves to another module."""
        return f"{self.op_name}/{self.definition.__name__.lstrip('_')}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _operation_for, (self.key,)


def _operation_for(key: str) -> Operation:
    return OPERATIONS[key]


#: Every operation, by its key.
OPERATIONS: dict[str, Operation] = {}
#: What needs other ranks. `distributed`, which builds on this module, fills it in.
ACROSS_RANKS: dict[str, Callable[..., Any]] = {}


class Context(NamedTuple):
    """What a definition can do besides computing a value."""

    lowering: Lowering
    node: Primitive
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
        return [self.node.converted(x) for x in self.lowering.body(given, results, step)]

    def positions(self, found: Node, length: ir.Size, source: Node | None = None) -> Node:
        """Positions on an axis as floats like the first operand's, or as int64 if those round.

        As floats, they are NaN wherever `source` is.
        """
        dtype = np.dtype(self.node.inputs[0].dtype or FLOAT32)
        if dtype.kind != "f" or (
            length > exact_up_to(dtype) if isinstance(length, int) else dtype == ir.FLOAT16
        ):
            declared = self.node.outputs[-1]._type.dtype or ir.INT64
            if declared.kind == "f" and self.is_final:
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
        first = np.array(self.node.attributes[attribute], np.float64)
        return ir.cast(self.lowering.read(self.node.settings.setdefault(attribute, first)), dtype)

    def latest_operand(self, position: int) -> Node:
        """A parameter's or constant's value after what this run has written to it so far."""
        return self.lowering.latest(self._storage(position))

    def random_uniform(self, shape: Shape, dtype: np.dtype, seed: int | None) -> Node:
        """Fresh numbers strictly between 0 and 1 on every run."""
        if self.node.random_stream is None:
            self.node.random_stream = new_random_stream(resolve_seed(seed))
        return self.lowering.random_uniform(self.node.random_stream, shape, working_dtype(dtype))

    def sum_over_ranks(self, *nodes: Node) -> Sequence[Node]:
        """The sum of all ranks' values for each node."""
        return ACROSS_RANKS["sums"](self.lowering, nodes)

    def overwrite_operand(self, position: int, value: Node) -> None:
        """Have the run end by giving a parameter or constant a new value."""
        if self.lowering.step is not None:
            raise ShapeError(
                "cannot change a parameter or constant from inside a loop or a branch."
            )
        self.lowering.write(self._storage(position), value)

    def _storage(self, position: int) -> np.ndarray:
        target = self.node.inputs[position]._resolved()
        if not isinstance(target, Stored):
            raise ShapeError("can write only to a Parameter or a Constant.")
        return target._storage()


class Primitive(Apply):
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
        self.body_results = attributes["results"] if operation.encloses else 0
        self.operation, self.attributes = operation, attributes
        self.op_name, self.gives_truth_values = operation.op_name, operation.gives_truth_values
        self.delay = operation.delay_sign and operation.delay_sign * attributes["offset"]
        self.random_stream: np.ndarray | None = None
        self.settings: dict[str, np.ndarray] = {}
        #: The dtype that it works in.
        self._dtype = FLOAT32

    @property
    def label(self) -> str:
        return self.operation.definition.__name__.lstrip("_")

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
                self.random_stream[:] = new_random_stream(seed)
        elif name == "dropoutRate" and "dropout_rate" in self.attributes:
            if not 0 <= value < 1:
                raise ValueError(f"a dropout rate is from 0 to below 1, not {value}.")
            self.attributes["dropout_rate"] = value
            self.settings.setdefault("dropout_rate", np.zeros(()))[...] = value
        else:
            super().set_attribute(name, value)

    def output_types(self) -> Sequence[Type]:
        for variable in self.inputs[
            : self.operation.differentiates and self.attributes["variables"]
        ]:
            variable._is_distinct = True
        dtype = self._agree_on_dtype()
        self._mark_indices()
        self._settle_operands()
        types = [variable._resolved()._type for variable in self.inputs]
        try:
            return self._types_from(types, dtype)
        except ShapeError:
            if all(type.is_settled for type in types):
                raise
            # It may have been the guess at a placeholder's dynamic axes.
            return [UNKNOWN] * len(self.outputs)

    def guess_types(self, like: Type) -> Sequence[Type]:
        types = [variable._resolved()._type for variable in self.inputs]
        shapes = [type.shape for type in types]
        with suppress(ShapeError):
            found = self._types_from(types, self._agree_on_dtype())
            if found[0].is_settled:
                return found
        shape = None
        known = [type.shape or () for type in types if type.has_shape]
        if self.operation.guess is not None:
            shape = self.operation.guess(*shapes, **self.attributes)
        elif self.delay and self.outputs[0]._type.has_shape:
            shape = self.outputs[0]._type.shape
        elif known and (self.delay or self.operation.is_elementwise):
            shape = max(known, key=lambda shape: (len(shape), estimate(ir.product(shape))))
        return [UNKNOWN if shape is None else like._replace(shape=shape)] * len(self.outputs)

    def _types_from(self, types: list[Type], dtype: np.dtype | None) -> Sequence[Type]:
        if not all(type.has_shape for type in types):
            return [UNKNOWN] * len(self.outputs)
        self._dtype, is_final = dtype or FLOAT32, all(x.is_settled for x in types)
        stand_ins = self._converted([_stand_in(slot, type) for slot, type in enumerate(types)])
        results = self._run(stand_ins, Lowering(Feed([])) if self.operation.takes_context else None)
        return [
            Type(x.shape, self._dtype_of(x, dtype), _declared(x.axes) if is_final else None)
            for x in results
        ]

    def _agree_on_dtype(self) -> np.dtype | None:
        """The dtype that it works in, if that is known yet. Numbers that wait for one get it."""
        operands, aside = [x._resolved() for x in self.inputs], self._kept_aside()
        deciding = [x for k, x in enumerate(operands) if k not in aside]
        if all(x._is_from_constants and np.dtype(x.dtype).kind == "f" for x in deciding):
            # A table of constants follows its float indices, as any constant does.
            deciding += [x for x in operands if np.dtype(x.dtype).kind == "f"]
        dtype = self.operation.takes.dtype_for(deciding or operands)
        for k, x in enumerate(operands):
            if dtype is None or not isinstance(x, Constant):
                continue
            if x._integers is not None and dtype.kind != "f" and k not in aside:
                x._adopt(dtype)
            elif x._awaits_dtype:
                x._adopt(working_dtype(dtype) if dtype.kind == "f" else FLOAT32)
        return dtype

    def _kept_aside(self) -> set[int]:
        """The positions of the operands that are not converted to the others' dtype."""
        positions = range(len(self.inputs))
        return {*positions[self.operation.indices], *positions[self.operation.as_they_are]}

    def _converted(self, operands: list[Tensor]) -> list[Tensor]:
        aside = self._kept_aside()
        return [x if k in aside else self.converted(x) for k, x in enumerate(operands)]

    def converted(self, x: Tensor) -> Tensor:
        """An operand, or a result of the node's body, in the dtype that the definition gets."""
        is_kept = self.operation.takes is Takes.A_MIX and x.node.dtype.kind != "f"
        return x if is_kept else x.holding(ir.cast(x.node, working_dtype(self._dtype)))

    def _dtype_of(self, result: Tensor, dtype: np.dtype | None) -> np.dtype | None:
        if (chosen := self.attributes.get("dtype")) or dtype is None:
            return chosen
        is_own = self.operation.takes is Takes.A_MIX or (
            self.gives_truth_values and dtype.kind != "f"
        )
        return result.node.dtype if is_own and result.node.dtype.kind != "f" else dtype

    def _mark_indices(self) -> None:
        """Find the leaves whose whole numbers reach an index. Rounding them would change it."""
        marked = self.inputs[self.operation.indices]
        if any(output._is_index for output in self.outputs):
            marked = [*marked, *self.carries(self.outputs[0])]

        def unmarked(variable: Variable) -> Sequence[Variable]:
            if (
                variable._is_index
                or np.dtype(variable._resolved()._type.dtype or FLOAT32).kind != "f"
            ):
                return ()
            owner = variable._owner
            return owner.carries(variable) if isinstance(owner, Primitive) else sources_of(variable)

        for x in ir.postorder([x._resolved() for x in marked], unmarked):
            if isinstance(x, Constant) and x._rounded and not x._awaits_dtype:
                if x._integers is None:
                    raise rounded_index(f"the value of {x!r}", x._rounded, np.dtype(x.dtype))
                x._adopt(x._integers.dtype)
            x._is_index = True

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
        leaves = [variable._resolved() for variable in self.inputs]
        shapes: list[Any] = [leaf._type.shape for leaf in leaves]
        if (
            self.operation.settle is None
            or None in shapes
            or all(x._type.has_shape for x in leaves)
        ):
            return
        for leaf, shape in zip(
            leaves, self.operation.settle(*shapes, **self.attributes), strict=True
        ):
            if shape == leaf._type.shape or not (isinstance(leaf, Stored) or leaf.is_input):
                continue
            if not all(isinstance(new, int) or new in leaf._type.shape for new in shape):  # type: ignore[operator]
                raise ShapeError("cannot infer a length from a free one.\nGive the full shape.")
            leaf._settle(shape)

    def lower(self, lowering: Lowering, output: Variable) -> None:
        self._dtype = self._agree_on_dtype() or FLOAT32
        outer = self.inputs[: len(self.inputs) - self.body_results]
        operands = self._converted([lowering.tensors[x] for x in outer])
        with self.explaining_errors(() if self.body_results else operands):
            is_laid_out = any(isinstance(x.node.op, InParts) for x in operands)
            spread = ACROSS_RANKS["on_parts"](self, operands, lowering) if is_laid_out else None
            results = self._run(operands, lowering) if spread is None else [spread]
        for variable, result in zip(self.outputs, results, strict=True):
            wanted = working_dtype(np.dtype(variable.dtype))
            lowering.tensors[variable] = result.holding(ir.cast(result.node, wanted))

    def _run(self, operands: list[Tensor], lowering: Lowering | None) -> Sequence[Tensor]:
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
            result = operation.definition(
                **dict(zip(operation.operand_names, values, strict=True)), **keywords
            )
        if operation.is_elementwise:
            return [Tensor(result, axes)]
        return [result] if isinstance(result, Tensor) else result

    def copy(self, cloner: Cloner) -> Apply:
        twin = type(self)(self.operation, cloner.all(self.inputs), dict(self.attributes), self.name)
        if self.delay and self.outputs[0]._type.is_settled:
            twin.outputs[0]._type = UNKNOWN._replace(shape=self.outputs[0]._type.shape)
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
