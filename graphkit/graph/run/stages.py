"""A computation as programs on a backend: first those that answer its questions, then its own."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import backends, ir
from graphkit.backends.allocation import TooLarge
from graphkit.backends.buffer import Buffer
from graphkit.graph.data import StepLock, Value, pauses, sequences_of
from graphkit.graph.lower import MAX_RANK, Lowering, Question, Tensor
from graphkit.graph.nodes import GraphNode
from graphkit.graph.run import precision
from graphkit.graph.run.out_of_memory import explained
from graphkit.graph.run.turns import counters_for, counting_first
from graphkit.ir.sizes import Size, estimate, evaluate

#: Without inputs, an expression this small is done in NumPy sooner than a kernel is compiled.
_TRIVIAL_ELEMENTS, _TRIVIAL_NODES, _TRIVIAL_TURNS = 2**12, 64, 32
#: The place of any byte must fit 64 bits.
_MAX_ELEMENTS = 2**60


class ReadyProgram(NamedTuple):
    """A program made ready for data of certain shapes."""

    run: backends.Run
    sample_count: int
    #: Gives the callbacks for `run`, all sharing one dict; None if the program has none.
    callbacks: Callable[[dict[Any, Any]], Sequence[backends.Callback]] | None
    #: The buffers that the program uses in place.
    residents: Sequence[Buffer]
    explained: Callable[[MemoryError], MemoryError]
    #: Whether it may run on a GPU, so that a `Request` is worth making.
    may_use_gpu: bool

    def __call__(self, arrays: Sequence[np.ndarray], memory: Any = None) -> list[Any]:
        """Run it. User functions leave their state in the dict `memory`, or find it there."""
        try:
            if self.callbacks is None:
                return self.run(arrays, ())
            return self.run(arrays, self.callbacks({} if memory is None else memory))
        except MemoryError as error:
            raise self.explained(error) from None

    def remembering(self, earlier: dict[Any, Any]) -> "ReadyProgram":
        """The program for one run, in which user functions find what they left in `earlier`."""
        callbacks: Any = self.callbacks

        def with_earlier(memory: dict[Any, Any]) -> Sequence[backends.Callback]:
            memory.update(earlier)
            return callbacks(memory)

        return self._replace(callbacks=with_earlier)


class Stage:
    """One program, and the questions that its outputs answer.

    `exact` are the values of all questions. Every stage must find the same, so no precision rounds
    what they depend on.
    """

    def __init__(
        self,
        program: ir.Program,
        residents: Sequence[Buffer],
        assumed: set[Size],
        exact: Sequence[ir.Node],
        questions: Sequence[Question] = (),
    ) -> None:
        self.program, self.questions, self._residents = program, questions, residents
        self._assumptions = program.assumptions() | assumed
        self._exact = exact
        #: For each backend and precision.
        self.loaded: dict[tuple[backends.Backend, str], backends.Executable] = {}

    def holds_for(self, sizes: Mapping[str, int]) -> bool:
        """Whether the program is right for these sizes."""
        # A bound that is still symbolic concerns a size that a later stage measures.
        try:
            bounds = [evaluate(bound, sizes) for bound in self._assumptions]
        except ZeroDivisionError:  # by the length of an empty axis
            return False
        return not any(isinstance(bound, int) and bound < 0 for bound in bounds)

    def run_for(self, backend: backends.Backend | None, sizes: Mapping[str, int]) -> backends.Run:
        """The program on a backend, or on the default one."""
        backend = backend or backends.named("reference" if self._is_trivial else "cpu")
        if (key := (backend, precision.in_force())) not in self.loaded:
            _require_possible(self.program.nodes(), sizes)
            program = ir.with_precision(self.program, key[1], self._exact)
            self.loaded[key] = backend.load(program, self._residents)
        return self.loaded[key].for_sizes(sizes)

    @functools.cached_property
    def _is_trivial(self) -> bool:
        if len(self.program.inputs) > len(self._residents):
            return False
        nodes = self.program.nodes()
        turns = math.prod(estimate(x.op.length) for x in nodes if isinstance(x.op, ir.Scan))
        is_short = len(nodes) <= _TRIVIAL_NODES and turns <= _TRIVIAL_TURNS
        return is_short and all(estimate(x.size) <= _TRIVIAL_ELEMENTS for x in nodes)


class Stages:
    """The stages of a finished lowering. Sequences among its results come back as `Value`s.

    One that `is_detached` writes nothing, and is fed its residents too, after the data. What its
    delays leave for the next minibatch goes into `carried`.
    """

    def __init__(
        self,
        lowering: Lowering,
        results: Sequence[ir.Node | Tensor],
        is_detached: bool,
        carried: dict[GraphNode, np.ndarray],
    ) -> None:
        self._residents, self._functions = list(lowering.residents), lowering.host_functions
        self._sample_count = lowering.sample_count
        self.measures_python_calls = lowering.measures_python_calls
        self._writing = StepLock(() if is_detached else lowering.written)
        self._shapes = lowering.shapes | {x: y.node.shape for x, y in lowering.tensors.items()}
        ragged = {k: x for k, x in enumerate(results) if isinstance(x, Tensor) and x.is_sequence}
        self._count = len(results)
        #: For each result that is a sequence, the position of its lengths among the outputs.
        self.ragged = {position: k for k, position in enumerate(ragged, len(results))}
        self.delays, self._carried = list(lowering.carried), {} if is_detached else carried
        outputs = [x.node if isinstance(x, Tensor) else x for x in results]
        outputs += [x.whole_steps.lengths for x in ragged.values()]
        program = lowering.program([*outputs, *map(lowering.carried.__getitem__, self.delays)])

        questions = list(lowering.questions)
        if isinstance(self._sample_count, ir.Node):
            questions.append(Question(self._sample_count))
        exact = [x.value for x in questions]
        self.stages: list[Stage] = []
        while questions:  # a size must be known before whatever has it can run
            count = next((k for k, x in enumerate(questions, 1) if x.symbol), len(questions))
            asked, questions = questions[:count], questions[count:]
            asking = ir.Program(program.inputs, tuple(x.value for x in asked))
            self.stages.append(Stage(asking, self._residents, lowering.assumed, exact, asked))
        program = program._replace(updates=()) if is_detached else program
        in_place = [] if is_detached else self._residents
        self.stages.append(Stage(program, in_place, lowering.assumed, exact))
        self._limits, self._fixed = lowering.turn_limits or {}, lowering.fixed_sizes
        self._counting = {
            x: Stage(x.program, in_place, set(), exact) for x in counters_for(program, self._limits)
        }

    @property
    def all_stages(self) -> list[Stage]:
        """With those that count the turns of loops."""
        return [*self._counting.values(), *self.stages]

    def call(self, number: int, sizes: Mapping[str, int]) -> ReadyProgram:
        """A stage, ready to run."""
        stage, sizes = self.stages[number], {**sizes, **self._fixed}
        main, *counting = [
            functools.partial(x.run_for, backends.in_force())
            for x in (stage, *self._counting.values())
        ]
        counters = [] if stage.questions else list(zip(self._counting, counting, strict=True))
        with self.explaining_memory(sizes):
            run = counting_first(main, counters, {**sizes, **self._limits})
        return self.ready(stage, run, sizes)

    @contextlib.contextmanager
    def explaining_memory(self, sizes: Mapping[str, int]) -> Iterator[None]:
        """Within it, a MemoryError names the tensor that is too large."""
        try:
            yield
        except MemoryError as error:
            raise explained(error, self._shapes, sizes) from None

    def ready(self, stage: Stage, run: backends.Run, sizes: Mapping[str, int]) -> ReadyProgram:
        """A stage whose outputs `run` gives. It may give a sequence as a `Value` already."""
        explain = functools.partial(explained, shapes=self._shapes, sizes=sizes)
        if stage.program.updates:
            run = functools.partial(_one_at_a_time, self._writing, run)
        if not stage.questions and (self.ragged or self.delays):
            run = functools.partial(self._with_sequences, run)
        callbacks = functools.partial(_bind_all, self._functions) if self._functions else None
        count = (
            0 if isinstance(self._sample_count, ir.Node) else evaluate(self._sample_count, sizes)
        )
        may_use_gpu = backends.in_force() is not None
        return ReadyProgram(run, count, callbacks, self._residents, explain, may_use_gpu)

    def _with_sequences(self, run: backends.Run, *arguments: Any) -> list[Any]:
        outputs: list[Any] = run(*arguments)
        for position, lengths in self.ragged.items():
            if type(outputs[position]) is not Value:
                outputs[position] = sequences_of(outputs[position], outputs[lengths])
        carried = outputs[self._count + len(self.ragged) :]
        self._carried.update(zip(self.delays, map(np.asarray, carried), strict=True))
        return outputs[: self._count]


def take_answers(
    questions: Sequence[Question], answers: Sequence[np.ndarray], sizes: dict[str, int]
) -> int | None:
    """Raise any complaint, and add to `sizes`. Returns the number of samples if that was asked."""
    count = None
    for question, answer in zip(questions, answers, strict=True):
        if question.symbol:
            sizes[question.symbol] = answer.item()
        elif question.complaint is None:
            count = answer.item()
        elif answer.item():
            raise ValueError(question.complaint)
    return count


def _require_possible(nodes: Sequence[ir.Node], sizes: Mapping[str, int]) -> None:
    """These limits hold even for a value that is never stored."""
    for node in ir.one_of_each_kind(nodes):
        if node.rank > MAX_RANK:
            raise ir.ShapeError(
                f"the graph needs a tensor of {node.rank} axes, and one has at most {MAX_RANK}."
            )
        shape = [estimate(evaluate(length, sizes)) for length in node.shape]
        if math.prod(length or 1 for length in shape) >= _MAX_ELEMENTS:
            raise TooLarge(shape, node.dtype)
        # The padding inside a convolution or a pooling shows in no operand or result.
        if isinstance(node.op, ir.Composite) and node.op._fields:
            inner = _expansion(node)
            bounds = [n for x in inner for n in (*x.shape, *x.op.assumptions(*x.inputs))]
            if any(isinstance(bound, int) and bound < 0 for bound in bounds):
                raise ir.ShapeError("the graph has a window that lies outside its operand.")
            _require_possible(inner, sizes)


def _expansion(node: ir.Node) -> list[ir.Node]:
    def inner(x: ir.Node) -> list[ir.Node]:
        return [operand for operand in x.inputs if operand not in node.inputs]

    return ir.postorder([node.op.expand(*node.inputs)], inner)


def _one_at_a_time(lock: StepLock, run: backends.Run, *arguments: Any) -> list[np.ndarray]:
    with lock:
        if pauses:
            lock.give_way()
        return run(*arguments)


def _bind_all(functions: Sequence[Any], memory: dict[Any, Any]) -> list[backends.Callback]:
    return [functools.partial(function, memory) for function in functions]
