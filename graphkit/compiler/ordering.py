"""The order in which steps run, and the copies that this order makes needless."""

from collections import defaultdict
from collections.abc import Iterable

from graphkit import ir
from graphkit.compiler.nest import Nest, copy_nest
from graphkit.compiler.steps import Beside, Product, Repeat, Step, Whole
from graphkit.ir import Node, Program


def in_running_order(steps: list[Step], program: Program, is_body: bool) -> list[Step]:
    """Run each step as late as it can, which keeps buffers short-lived and in the cache.

    An input is overwritten as early as it can be: after its last reader, and after all that can
    fail. So a weight's gradient is used while it is in the cache, and its memory serves the next.
    """
    order = _Order(steps, program)
    order.put_in_place(is_body)
    kept, names = [], order.names
    # Other steps know a buffer by its shape, and not only by its address.
    opaque = [step for step in steps if not isinstance(step.work, (Nest, Product, Whole, Repeat))]
    pinned = {*program.inputs, *program.outputs, *[x for step in opaque for x in step.reads]}
    updated = {target for target, _ in program.updates}
    for work, reads, writes in order.steps():
        if isinstance(work, Repeat):  # it names its operands too
            fixed, sliced = [
                {inner: names.get(outer, outer) for inner, outer in operands.items()}
                for operands in (work.fixed, work.sliced)
            ]
            stop = None if work.stop is None else names.get(work.stop, work.stop)
            work = work._replace(fixed=fixed, sliced=sliced, stop=stop)
        step = Step(work, *[tuple(names.get(x, x) for x in side) for side in (reads, writes)])
        # A transpose that is stored turns out to be a plain copy if its operand lay that way.
        is_view = _is_copy(step) and isinstance(writes[0].op, ir.View)
        is_view = is_view and writes[0] not in pinned and step.reads[0] not in updated
        if is_view and order.is_fixed(*reads, *writes):
            names[writes[0]] = step.reads[0]
        elif not (_is_copy(step) and step.reads == step.writes):
            kept.append(step)
    return kept


def with_loops_in_pairs(steps: list[Step]) -> list[Step]:
    """A loop waits for the next one if no step until then needs it, so both can run at once."""
    ordered: list[Step] = []
    waiting: Step | None = None
    for step in steps:
        if waiting and _must_follow(step, waiting):
            ordered.append(waiting)
            waiting = None
        if not isinstance(step.work, Repeat):
            ordered.append(step)
        elif waiting is None:
            waiting = step
        else:
            reads, writes = waiting.reads + step.reads, waiting.writes + step.writes
            ordered.append(Step(Beside(waiting, step), reads, writes))
            waiting = None
    return [*ordered, waiting] if waiting else ordered


def _must_follow(step: Step, loop: Step) -> bool:
    calls_out = isinstance(step.work, ir.HostCall)
    updates = any(isinstance(x.op, ir.Input) for x in step.writes)
    overwrites = not set(step.writes).isdisjoint([*loop.reads, *loop.writes])
    return calls_out or updates or overwrites or not set(step.reads).isdisjoint(loop.writes)


def _is_copy(step: Step) -> bool:
    return len(step.writes) == 1 and step.work == copy_nest(
        step.writes[0].size, step.writes[0].dtype
    )


def _can_fail(step: Step) -> bool:
    """A loop counts, since Ctrl-C may stop it."""
    if isinstance(step.work, Nest):
        return step.work.can_fail
    return isinstance(step.work, (Repeat, ir.HostCall, ir.NativeCall))


def _table_of(node: Node) -> Node:
    """What a `Put`, or the state of a loop, starts as a copy of."""
    return node.inputs[0].inputs[node.op.state] if isinstance(node.op, ir.Final) else node.inputs[0]


class _Order:
    """What each step waits for. Steps are known by their numbers."""

    def __init__(self, steps: list[Step], program: Program) -> None:
        self._steps, self._program, inputs = steps, program, set(program.inputs)
        self._writers: dict[Node, list[int]] = defaultdict(list)
        for number, step in enumerate(steps):
            for buffer in step.writes:
                self._writers[buffer].append(number)
        self._needs = [
            [k for buffer in step.reads if buffer not in inputs for k in self._writers[buffer]]
            for step in steps
        ]
        self._results = [k for output in program.outputs for k in self._writers[output]]
        updating = dict.fromkeys(k for x, _ in program.updates for k in self._writers[x])
        live = self._before([*self._results, *updating])
        self._readers: dict[Node, list[int]] = defaultdict(list)
        depths: dict[int, int] = {}
        for number in live:
            depths[number] = 1 + max([depths.get(k, 0) for k in self._needs[number]], default=0)
            for buffer in steps[number].reads:
                self._readers[buffer].append(number)
        self._checks = [number for number in live if _can_fail(steps[number])]
        self._updating = dict.fromkeys(sorted(updating, key=depths.__getitem__))
        for number in updating:
            readers = [k for x in steps[number].writes if x in inputs for k in self._readers[x]]
            self._needs[number] += [k for k in readers if k not in updating]
        #: The buffer that stands for another.
        self.names: dict[Node, Node] = {}
        self._claimed: set[Node] = set()

    def _before(self, numbers: Iterable[int]) -> list[int]:
        return ir.postorder(numbers, self._needs.__getitem__)

    def steps(self) -> list[Step]:
        """Those that are needed, in order."""
        numbers = self._before([*self._results, *self._checks, *self._updating])
        return [self._steps[number] for number in numbers]

    def is_fixed(self, *buffers: Node) -> bool:
        """Whether no `Put` or loop changes them."""
        return self._claimed.isdisjoint(buffers)

    def put_in_place(self, is_body: bool) -> None:
        """Let each `Put` have the buffer of its table, if all other readers can come first.

        So may the state of a loop have that of its first value.
        """
        program, taken = self._program, dict[Node, Node]()
        tables = {x: _table_of(x) for x in self._writers if isinstance(x.op, (ir.Put, ir.Final))}
        tables = {x: y for x, y in tables.items() if self._readers[x] and x.size != 0}
        for put, table in tables.items():
            if not isinstance(table.op, ir.Input) and self._claim(put, []):
                taken[put] = table
        for target, value in program.updates:
            first = value
            while first in taken:
                first = taken[first]
            is_chain = tables.get(first) is target
            is_plain = is_chain and _is_copy(self._steps[self._writers[target][0]])
            if is_plain and self._claim(first, [] if is_body else self._checks):
                taken[first] = target
        for put in taken:
            name = put
            while name in taken:
                name = taken[name]
            self.names[put] = name

    def _claim(self, put: Node, also_first: list[int]) -> bool:
        table, (copy, write) = _table_of(put), self._writers[put]
        others = [k for k in self._readers[table] if k != copy] + also_first
        is_shown = not {table, put}.isdisjoint(self._program.outputs)
        if is_shown or table in self._claimed or table in put.inputs[1:]:
            return False
        if any(k == write or k in self._updating for k in self._before(others)):
            return False
        self._needs[write] += others
        self._claimed.add(table)
        return True
