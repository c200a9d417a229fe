"""The oracle: each primitive's NumPy meaning, one node after another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.backends.buffer import Buffer
from graphkit.backends.interface import Backend, Callback, Executable, Run
from graphkit.ir.program import body_of, parts_by_owner
from graphkit.ir.rewrite import EXPAND_COMPOSITES
from graphkit.ir.sizes import Polynomial, evaluate


class ReferenceBackend(Backend):
    """It compiles nothing."""

    def load(self, program: ir.Program, residents: Sequence[Buffer]) -> Executable:
        return _Interpreted(program, residents)


class _Interpreted(Executable):
    def __init__(self, program: ir.Program, residents: Sequence[Buffer]) -> None:
        super().__init__(program, residents)
        self._roots = EXPAND_COMPOSITES.apply(program.roots)
        self._order = ir.toposort(self._roots)

    def for_sizes(self, sizes: Mapping[str, int]) -> Run:
        program, roots, order = self.program, self._roots, self._order
        parts = parts_by_owner(order)
        last_reader = {operand: node for node in order for operand in node.inputs}
        for root in roots:
            last_reader.pop(root, None)
        ops = [node.op.map_attributes(lambda item: _with_sizes(item, sizes)) for node in order]
        loops = {x: _loop(x, parts[x], sizes) for x in parts if isinstance(x.op, ir.Scan)}

        def run(fed: Sequence[np.ndarray], callbacks: Sequence[Callback]) -> list[np.ndarray]:
            arrays = [*map(np.asarray, fed), *map(Buffer.read, self.residents)]
            values: dict[ir.Node, Any] = {}
            for node, op in zip(order, ops, strict=True):
                operands = [values[operand] for operand in node.inputs]
                if node in loops:
                    values[node] = loops[node](operands, callbacks)
                else:
                    values[node] = _apply(op, node, operands, arrays, callbacks)
                for operand in node.inputs:
                    if last_reader.get(operand) is node:
                        values.pop(operand, None)
            results = [np.array(values[root], order="C") for root in roots]
            count = len(program.outputs)
            for (target, _), value in zip(program.updates, results[count:], strict=True):
                arrays[target.op.slot][...] = value
            for buffer in self.updated:
                buffer.edit()
            return results[:count]

        return run


def _apply(
    op: Any,
    node: ir.Node,
    operands: list[Any],
    arrays: list[np.ndarray],
    callbacks: Sequence[Callback],
) -> Any:
    if isinstance(op, ir.Input):
        return arrays[op.slot]
    if isinstance(op, ir.Part):
        return operands[0][node.op]
    if isinstance(op, ir.NativeCall):
        results = [np.zeros(*x) for x in op.results]  # type: ignore[type-var]
        call_native(op, [np.array(x, order="C") for x in operands], results)
        return {ir.Result(k): result for k, result in enumerate(results)}
    if isinstance(op, ir.HostCall):
        # An earlier call is an operand only as a token to wait for.
        copies = [np.array(True if isinstance(x, dict) else x) for x in operands]
        return {ir.Result(k): result for k, result in enumerate(callbacks[op.callback](*copies))}
    with np.errstate(all="ignore"):
        return np.asarray(op.reference(*operands), node.dtype)


def call_native(call: ir.NativeCall, inputs: list[np.ndarray], results: list[np.ndarray]) -> None:
    """Run a numba_op from Python, sample by sample. Its `results` start as zeros."""
    for array in inputs:
        array.flags.writeable = False
    for sample in np.ndindex(results[0].shape[: call.dynamic]):
        given = [x[*sample[:count], ...] for x, count in zip(inputs, call.leading, strict=True)]
        if call.function(*given, *[result[*sample, ...] for result in results]) is not None:
            raise ValueError("the function of a numba_op must write to its output, not return it.")


def _loop(
    scan: ir.Node, parts: list[ir.Node], sizes: Mapping[str, int]
) -> Callable[..., dict[ir.Op, np.ndarray]]:
    turn = _Interpreted(body_of(scan, parts), []).for_sizes(sizes)
    steps = range(evaluate(scan.op.length, sizes))[:: -1 if scan.op.is_reversed else 1]
    first, last = len(scan.op.updates), len(scan.op.updates) + scan.op.sliced

    def run(operands: list[np.ndarray], callbacks: Sequence[Callback]) -> dict[ir.Op, np.ndarray]:
        states = [np.array(state) for state in operands[:first]]
        stacks = {
            part.op: np.zeros(_with_sizes(part.shape, sizes), part.dtype)
            for part in parts
            if isinstance(part.op, ir.Stacked)
        }
        for step in steps:
            if scan.op.can_stop and step >= states[0]:
                if scan.op.is_reversed:
                    continue
                break
            slices = [operand[step, ...] for operand in operands[first:last]]
            values = turn([*states, *slices, *operands[last:]], callbacks)
            for stack, value in zip(stacks.values(), values, strict=True):
                stack[step] = value
        return stacks | {ir.Final(number): state for number, state in enumerate(states)}

    return run


def _with_sizes(attribute: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(attribute, Polynomial):
        return evaluate(attribute, sizes)
    if isinstance(attribute, ir.TensorType):
        return attribute._replace(shape=_with_sizes(attribute.shape, sizes))
    if type(attribute) is tuple:
        return tuple(_with_sizes(item, sizes) for item in attribute)
    return attribute
