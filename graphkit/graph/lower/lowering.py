"""From the user's graph to an IR program."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.graph.lower.inputs import Feed
from graphkit.graph.lower.tensor import Steps, Tensor, per_step
from graphkit.graph.nodes import (
    BATCH_AXIS,
    GraphNode,
    Stored,
    Variable,
    components,
    outer_sources,
    sources_of,
    working_dtype,
)
from graphkit.ir import INT64, Node, Program, Size
from graphkit.ir.sparse import SparseInPieces

#: A Python function that a program calls. Its first argument is a dict that lasts for one run.
HostFunction = Callable[..., Sequence[np.ndarray]]

#: Spreads the seeds of a loop's turns far apart.
_SEED_STEP, _NESTED_STEP = 0x2545F4914F6CDD1D, 2**32 + 15
#: Room for so few turns of a loop costs less than counting them does.
_FEW_TURNS = 16


class Question(NamedTuple):
    """An integer that is computed from the data before the program itself runs."""

    value: Node
    #: The size symbol that it gives a value to, or else None.
    symbol: str | None = None
    #: The error if it is not 0, or else None.
    complaint: str | None = None


class Computation(GraphNode):
    """A node that computes something, and does not just group others."""

    def lower(self, lowering: Lowering) -> None:
        """Record the tensors of its outputs. Its sources have theirs."""
        raise NotImplementedError


class Lowering:
    """Collects the inputs, updates and host functions of one program while its nodes are built.

    With `sizes`, the program is built for those lengths in place of symbols.
    """

    def __init__(
        self, feed: Feed, sizes: Mapping[str, int] | None = None, is_training: bool = False
    ) -> None:
        self.is_training = is_training
        self.tensors: dict[Variable, Tensor] = {}
        #: The whole shape of each variable, those in bodies too, for messages.
        self.shapes: dict[Variable, ir.Shape] = {}
        #: The buffers that the program uses in place. Their slots follow those of the fed inputs.
        self.residents: dict[Buffer, Node] = {}
        self.host_functions: list[HostFunction] = []
        #: For each use of a `UserFunction`, whether a gradient may ask for what its calls gave.
        self.python_calls: dict[Any, bool] = {}
        #: Whether a size is that of such a call's result, so that all stages must share the calls.
        self.measures_python_calls = False
        self.questions: list[Question] = []
        #: By its symbol, the limit of each loop whose turns may be counted before the program runs.
        #: It is None if nobody will count them, as in an exported file.
        self.turn_limits: dict[str, int] | None = None
        #: The number that each symbol from `divisible` stands for.
        self.fixed_sizes: dict[str, int] = {}
        #: Expressions that were taken not to be negative, besides those that the nodes assume.
        self.assumed: set[Size] = set()
        #: The number of samples in a minibatch: a size, or a node if it depends on the data.
        self.sample_count: Size | Node = 1
        #: The current step or entry, while the body of a loop or a `vmap` is being lowered.
        self.step: Node | None = None
        #: The number of the entry in each `vmap` around it, from the outside in.
        self.entries: list[Node] = []
        #: The `Statistics` of that body.
        self.statistics: Any = None
        #: For each node with a state, such as `past_value`, what a later minibatch continues from.
        self.carried: dict[GraphNode, Node] = {}
        #: For each that is continued: the inputs that say which sequences are, and with what.
        self.resumed: dict[GraphNode, tuple[Variable, Variable]] = {}
        #: One tensor on each sequence axis. All others on it have its lengths and its padding.
        self.sequences: dict[str, Tensor] = {}
        self._sizes = sizes or {}
        self._inputs: list[Node] = []
        self._updates: dict[Node, Node] = {}
        self._labels = itertools.count()
        #: The parameters and constants as the program sees them, and as each open body does.
        self._stored: list[dict[Variable, Node]] = [{}]
        self._take_inputs(feed)
        self._fed = dict(self.tensors)

    def _take_inputs(self, feed: Feed) -> None:
        for shape, dtype in feed.types:
            self._new_input(tuple(ir.sizes.evaluate(size, self._sizes) for size in shape), dtype)
        extra = iter(self._inputs[len(feed.variables) :])
        others = {
            x: list(itertools.islice(extra, 3 if x in feed.in_pieces else 1)) for x in feed.sparse
        }
        steps = {axis: Steps(axis.name, next(extra)) for axis in feed.axes}
        for variable, node in zip(feed.variables, self._inputs, strict=False):
            node = _for_arithmetic(node)
            if variable in feed.in_pieces:
                indices, values, owners = others[variable]
                values = _for_arithmetic(values)
                node = SparseInPieces(variable.shape[-1])(node, indices, values, owners)
            elif variable in others:
                node = ir.Sparse(variable.shape[-1])(*others[variable], node)
            tensor = Tensor(node, tuple(steps.get(axis, axis) for axis in variable.dynamic_axes))
            self.tensors[variable] = tensor
            if tensor.is_sequence:
                self.sequences[tensor.axes[1].name] = tensor
            if tensor.axes:
                self.sample_count = node.shape[0]

    def tensor(self, variable: Variable) -> Tensor:
        """The value of a variable, lowering whatever it needs."""

        def pending(item: Variable) -> Sequence[Variable]:
            return () if item in self.tensors else outer_sources(item)

        self.require_in_scope([variable])
        variable.known_now()  # the first data may have settled lengths that parameters wait for
        for group in components([variable], pending):
            if len(group) > 1:
                delay: Any = next(x.producer for x in group if x.producer and x.producer.delay)
                delay.lower_cycle(self, group)
            else:
                self.lower_one(group[0])
        return self.tensors[variable]

    def require_in_scope(self, variables: Iterable[Variable]) -> None:
        """Outside its body, an argument has a type but no value."""
        if any(x.is_argument and x not in self._stored[-1] for x in variables):
            raise ValueError(
                "a value from inside a loop, a branch or a vmap is used outside it, where it has "
                "no turn or entry. Return it from that function, and use the result."
            )

    def lower_one(self, variable: Variable) -> None:
        """Record the tensor of a variable whose sources have theirs."""
        if variable in self.tensors:
            return
        siblings = [variable] if variable.producer is None else variable.producer.outputs
        distinct = [x for x in siblings if x.is_distinct and x not in self.tensors]
        if isinstance(owner := variable.producer, Computation):
            if owner.op_name != "Argument" and not owner.body_results:
                self.require_in_scope(map(Variable.resolved, owner.inputs))
            owner.lower(self)
        elif isinstance(variable, Stored):
            self.tensors[variable], distinct = Tensor(self.stored(variable)), []
        else:  # the way into a block, or out of one
            self.tensors[variable] = self.tensors[sources_of(variable)[0]]
        self._keep_apart([x for x in distinct if x in self.tensors])
        self.shapes[variable] = self.tensors[variable].node.shape

    def stored(self, variable: Stored) -> Node:
        """A parameter or constant. A body's stems from the one outside, so its gradient adds up."""
        node = self.read(variable.storage())
        for seen in self._stored:
            if variable not in seen:
                is_apart = variable.is_distinct
                seen[variable] = ir.Distinct(next(self._labels))(node) if is_apart else node
            node = seen[variable]
        return node

    def _keep_apart(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            tensor = self.tensors[variable]
            self.tensors[variable] = tensor.holding(ir.Distinct(next(self._labels))(tensor.node))

    @contextmanager
    def scope(self, tensors: dict[Variable, Tensor], step: Node | None) -> Iterator[None]:
        """Within it, variables are lowered afresh from `tensors`, perhaps for a step of a loop."""
        outer = self.tensors, self.step
        if step is not None and self.step is not None:
            step = self.step * _NESTED_STEP + step
        self.tensors, self.step = tensors, self.step if step is None else step
        try:
            yield
        finally:
            self.tensors, self.step = outer

    def body(
        self,
        arguments: Mapping[Variable, Tensor],
        results: Sequence[Variable],
        step: Node | None,
        runs_once: bool = False,
    ) -> list[Tensor]:
        """The `results` of a body, for these values of its arguments.

        If it `runs_once`, in all or for each entry, a later minibatch can continue its recurrences.
        """
        asked, carried = len(self.questions), dict(self.carried)
        with self.scope(self._fed | dict(arguments), step):
            self._keep_apart([x for x in self.tensors if x.is_distinct])
            self._stored.append({x: self.tensors[x].node for x in arguments})
            try:
                found = [self.tensor(result) for result in results]
            finally:
                self._stored.pop()
        if len(self.questions) > asked and not (runs_once and step is None):
            raise ir.ShapeError("has a body that changes or compares the lengths of sequences.")
        if not runs_once:
            self.carried = carried  # a recurrence in a loop starts afresh each time
        return found

    def result(self, variable: Variable, node: Node | None = None) -> Tensor:
        """The variable's value, or a node such as its gradient, in the variable's dtype."""
        tensor = self.tensor(variable)
        return tensor.holding(
            ir.cast(tensor.node if node is None else node, np.dtype(variable.dtype))
        )

    def read(self, buffer: Buffer) -> Node:
        """The value that a buffer has when a run starts."""
        if buffer not in self.residents:
            self.residents[buffer] = self._new_input(buffer.shape, buffer.dtype)
        return _for_arithmetic(self.residents[buffer])

    def latest(self, buffer: Buffer) -> Node:
        """The value that a buffer would have after the writes recorded so far."""
        first = self.read(buffer)
        return _for_arithmetic(self._updates.get(self.residents[buffer], first))

    def write(self, buffer: Buffer, value: Node) -> None:
        """Have the run end by overwriting a buffer."""
        self.read(buffer)
        target = self.residents[buffer]
        self._updates[target] = ir.broadcast(ir.cast(value, target.dtype), target.shape)

    @property
    def written(self) -> list[Buffer]:
        """The residents that a run overwrites."""
        return [buffer for buffer, node in self.residents.items() if node in self._updates]

    def random_uniform(self, stream: Buffer, shape: ir.Shape, dtype: np.dtype) -> Node:
        """Fresh numbers in (0, 1) on every run. `stream` comes from `new_random_stream`."""
        state = self.latest(stream)
        seed, draws = [ir.reshape(ir.narrow(state, 0, position, 1), ()) for position in (0, 1)]
        self.write(stream, state + ir.Iota(2, INT64)())
        seed = seed if self.step is None else seed + self.step * _SEED_STEP
        return ir.RandomUniform(shape, dtype)(seed, draws)

    def idle_dropout(self, x: Node, rate: Node) -> Node:
        """What dropout gives in evaluation. An exporter keeps a note of it."""
        return x

    def resume(self, node: GraphNode, fresh: Node) -> Node:
        """Each sequence's first state: `fresh`, or if it is continued, what `node` last carried."""
        if node not in self.resumed:
            return fresh
        continues, earlier = [self.tensors[variable].node for variable in self.resumed[node]]
        for number in self.entries:
            earlier = ir.Gather(1, 0)(earlier, ir.ToIndex(earlier.shape[1])(number))
        earlier = ir.assume_shape(earlier, fresh.shape)
        return ir.select(per_step(continues > 0, fresh), earlier, fresh)

    def longest(self, lengths: Node) -> Size:
        """The largest of some lengths as a size. Whatever they need is computed twice."""
        return self.measured(ir.maximum(ir.reduce("maximum", lengths, range(lengths.rank)), 1))

    @property
    def can_measure(self) -> bool:
        """Whether a size may depend on values here. Inside a loop or another body, none may."""
        return self.step is None and len(self._stored) == 1

    def measured(self, count: Node) -> Size:
        """An integer as a size. A program of its own computes it first."""
        name = next((x.symbol for x in self.questions if x.symbol and x.value is count), None)
        if name is None:
            name = f"measured{len(self.questions)}"
            self.questions.append(Question(count, symbol=name))
        return self._sizes.get(name, ir.symbol(name))

    def room_for_turns(self, limit: int) -> Size:
        """The length for a loop that stops by itself, after `limit` turns at most."""
        if self.turn_limits is None or limit <= _FEW_TURNS:
            return limit
        name = f"turns{len(self.turn_limits)}"
        self.turn_limits[name] = limit
        return ir.symbol(name)

    def divisible(self, length: Size) -> Size:
        """A length as a symbol, so that a backend can run a loop's kernels on a share of it."""
        if self.turn_limits is None or not isinstance(length, int) or length < 2:
            return length
        self.fixed_sizes[name := f"entries{len(self.fixed_sizes)}"] = length
        return ir.symbol(name)

    def require(self, holds: Node, complaint: str) -> None:
        """Have a call raise ValueError, before it changes anything, unless all of `holds` do."""
        failures = ir.reduce_sum(ir.cast(~holds, INT64), range(holds.rank))
        self.questions.append(Question(failures, complaint=complaint))

    def sequence(self, node: Node, steps: Steps, origin: str) -> Tensor:
        """A tensor on an axis that is not fed. If others are on it, their lengths must agree."""
        tensor = Tensor(node, (BATCH_AXIS, steps))
        return self.matching(tensor, self.sequences.setdefault(steps.name, tensor), origin)

    def matching(self, x: Tensor, like: Tensor, origin: str) -> Tensor:
        """The sequences of `x` on the axis of `like`."""
        own, wanted = x.whole_steps.lengths, like.whole_steps.lengths
        if own is not wanted:
            same = ir.equal(ir.assume_shape(own, wanted.shape), wanted)
            self.require(same, f"{origin} needs sequences of equal lengths.")
        return like.holding(x.padded_to(like.node.shape[1]).node)

    def add_host_functions(self, *functions: HostFunction) -> int:
        """The position of the first of them among the program's callbacks."""
        self.host_functions += functions
        return len(self.host_functions) - len(functions)

    def program(self, outputs: Sequence[Node]) -> Program:
        """The finished program."""
        return Program(tuple(self._inputs), tuple(outputs), tuple(self._updates.items()))

    def _new_input(self, shape: Any, dtype: np.dtype) -> Node:
        self._inputs.append(ir.Input(len(self._inputs), shape, dtype)())
        return self._inputs[-1]


def _for_arithmetic(node: Node) -> Node:
    return ir.cast(node, working_dtype(node.dtype))


def new_random_stream(seed: int) -> Buffer:
    """A seed, and the count of the draws made with it."""
    return Buffer(np.array([seed, 0], np.uint64).view(np.int64))
