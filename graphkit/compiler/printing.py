"""A schedule as text that reads like the loops it stands for."""

from collections import Counter

from graphkit import ir
from graphkit.compiler.nest import Address, Check, Compute, Constant, Index, Load, Nest, loop_name
from graphkit.compiler.steps import Beside, Product, Repeat, Schedule, Step, Whole, bodies_of
from graphkit.ir import Node, Shape

_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "or": "|"},
    **{"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="},
}
_WORTH_NAMING = 4


def summary(step: Step) -> str:
    """One line that says what kind of work a step is."""
    work = step.work
    if isinstance(work, Product):
        stack = "" if work.stack == 1 else f"{work.stack} of "
        return f"matmul {stack}{_box((work.rows, work.depth))} @ {_box((work.depth, work.columns))}"
    if isinstance(work, Repeat):
        return f"{work.length} turns of {len(work.body.steps)} steps"
    if isinstance(work, Beside):
        return " beside ".join(map(summary, work))
    if isinstance(work, Whole):
        return f"{type(work.node.op).__name__} {_box(step.writes[0].shape)}"
    if not isinstance(work, Nest):
        return "user function" if isinstance(work, (ir.HostCall, ir.NativeCall)) else repr(work)
    costs: Counter[str] = Counter()
    for item in work.body:
        if isinstance(item, Compute) and item.function != "cast":
            costs[item.function] += ir.FUNCTIONS[item.function].cost
        elif isinstance(item, Load) and item.address.lookup is not None:
            costs["gather"] += 100
    for write in work.writes:
        if write.combine:
            costs["reduce" if write.address.lookup is None else "scatter"] += 100
    names = [name for name, _ in costs.most_common(_WORTH_NAMING)] or ["copy"]
    return f"loops {_box(work.extents)}: {', '.join(names)}"


def listing(schedule: Schedule) -> str:
    """Every step, with the body of each loop nest. Buffers are indexed as flat arrays."""
    names = {buffer: f"in{slot}" for slot, buffer in enumerate(schedule.inputs)}
    names |= {buffer: f"out{slot}" for slot, (buffer, _) in enumerate(schedule.outputs)}
    lines = [f"{names[buffer]}: {_type(buffer)}" for buffer in schedule.inputs]
    for number, step in enumerate(schedule.steps):
        for position, buffer in enumerate(step.writes):
            names.setdefault(buffer, f"t{number}{f'_{position}' if len(step.writes) > 1 else ''}")
        results = ", ".join(f"{names[buffer]}: {_type(buffer)}" for buffer in step.writes)
        lines += ["", f"step {number}, {summary(step)}"]
        lines.append(f"  ({', '.join(names[buffer] for buffer in step.reads)}) -> {results}")
        if isinstance(step.work, Nest):
            lines += _nest(step.work, [names[buffer] for buffer in (*step.reads, *step.writes)])
        for body in bodies_of(step):
            lines += [f"  | {line}".rstrip() for line in listing(body).splitlines()]
    return "\n".join(lines)


def _box(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _type(buffer: Node) -> str:
    return f"{buffer.dtype}{_box(buffer.shape)}"


def _nest(nest: Nest, buffers: list[str]) -> list[str]:
    values: list[str] = []

    def element(address: Address) -> str:
        terms = [str(address.offset)] if address.offset != 0 or address.lookup is None else []
        if address.lookup is not None:
            terms.append(values[address.lookup] + (f"*{address.stride}" * (address.stride != 1)))
        return f"{buffers[address.buffer]}[{' + '.join(terms)}]"

    def formula(item: Load | Check | Compute) -> str:
        if isinstance(item, Compute):
            operands = [values[operand] for operand in item.operands]
            if item.function in _INFIX:
                return f" {_INFIX[item.function]} ".join(operands)
            return (
                f"{item.dtype if item.function == 'cast' else item.function}({', '.join(operands)})"
            )
        guard = "" if item.guard is None else f" if {values[item.guard]}"
        if isinstance(item, Load):
            return element(item.address) + guard
        return f"index({values[item.value]}, bound={item.bound}){guard}"

    body: list[str] = []
    for item in nest.body:
        if isinstance(item, (Constant, Index)):
            values.append(
                f"{item.value:g}" if isinstance(item, Constant) else f"({item.expression})"
            )
        else:
            body.append(f"v{len(body)} = {formula(item)}")
            values.append(f"v{len(body) - 1}")
    for write in nest.writes:
        operator = _INFIX.get(write.combine or "", write.combine or "")
        body.append(f"{element(write.address)} {operator}= {values[write.value]}")
    loops = ", ".join(f"{loop_name(loop)} < {extent}" for loop, extent in enumerate(nest.extents))
    return [f"  for {loops}:" if loops else "  once:", *[f"    {line}" for line in body]]
