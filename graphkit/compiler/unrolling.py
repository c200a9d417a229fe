"""Unrolling: a short loop becomes a copy of the body for each of its turns."""

from graphkit.compiler.nest import (
    Address,
    Check,
    Compute,
    Index,
    Instruction,
    Load,
    Nest,
    Write,
    loop_name,
)
from graphkit.ir import Size
from graphkit.ir.sizes import evaluate, symbol


def unrolled(nest: Nest, loop: int) -> Nest:
    """The nest without a loop of known length.

    What the turns have in common is computed once. What they fold into one element is combined
    in the body, so it stays in a register and is written once.
    """
    turns = nest.extents[loop]
    assert isinstance(turns, int)
    later = {loop_name(k): symbol(loop_name(k - 1)) for k in range(loop + 1, len(nest.extents))}
    body: dict[Instruction, int] = {}
    writes: dict[object, Write] = {}
    for turn in range(turns):
        copy = _Copy({**later, loop_name(loop): turn})
        for item in nest.body:
            copy.values.append(body.setdefault(copy.instruction(item), len(body)))
        for number, write in enumerate(nest.writes):
            address, value = copy.address(write.address), copy.values[write.value]
            if write.combine and (earlier := writes.get((number, address))):
                total = Compute(write.combine, (earlier.value, value), nest.body[write.value].dtype)
                value = body.setdefault(total, len(body))
            writes[number, address] = write._replace(address=address, value=value)
    return Nest((*nest.extents[:loop], *nest.extents[loop + 1 :]), (*body,), (*writes.values(),))


class _Copy:
    """One turn: what the counters are, and where its values are in the new body."""

    def __init__(self, counters: dict[str, Size]) -> None:
        self._counters = counters
        self.values: list[int] = []

    def instruction(self, item: Instruction) -> Instruction:
        if isinstance(item, Index):
            return Index(evaluate(item.expression, self._counters))
        if isinstance(item, Load):
            return item._replace(address=self.address(item.address), guard=self._value(item.guard))
        if isinstance(item, Compute):
            return item._replace(operands=tuple(self.values[x] for x in item.operands))
        if isinstance(item, Check):
            return item._replace(value=self.values[item.value], guard=self._value(item.guard))
        return item

    def address(self, address: Address) -> Address:
        offset = evaluate(address.offset, self._counters)
        return address._replace(offset=offset, lookup=self._value(address.lookup))

    def _value(self, old: int | None) -> int | None:
        return None if old is None else self.values[old]
