"""Internal: a function's programs, one for each case that its free lengths can fall into.

Most functions have one. An imported `If` on a length, for example, makes two.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphkit import ir
from graphkit.graph.lower import Feed, Lowering, OperationNode
from graphkit.graph.nodes import Variable, sources_of
from graphkit.ir import Node, Program, Size
from graphkit.ir.comparisons import TYPICAL, ExactComparisons, in_each_case
from graphkit.onnx import thresholds
from graphkit.onnx.training import KeepingTraining

#: Each case is a copy of the graph in the file, and each attempt a lowering.
_MAX_CASES, _MAX_ATTEMPTS = 16, 64
_CURE = "Give the inputs fixed lengths, by cloning the model onto new ones, and export that."


class Case(NamedTuple):
    """The program for the sizes that give the `decisions` of its comparisons."""

    comparisons: ExactComparisons
    lowering: Lowering
    program: Program

    def bounds(self) -> list[Size]:
        """What must not be negative, where an ONNX runtime would not itself object."""
        found = set(self.comparisons.assumed)
        for node in ir.postorder(self.program.roots, _inside):
            if isinstance(node.op, ir.AssumeShape):
                found.update(node.op.assumptions(*node.inputs))
            elif isinstance(node.op, ir.Slice) and node.op not in self.comparisons.clamped:
                found.update(self._inside_axis(node))
        known = ExactComparisons((), shortest=0, derives=True)
        return sorted([bound for bound in found if not known.is_sure(bound)], key=str)

    def _inside_axis(self, node: Node) -> Iterator[Size]:
        """A slice that takes nothing lies anywhere."""
        length, known = node.op.length, ExactComparisons((), shortest=0, derives=True)
        for bound in node.op.assumptions(*node.inputs):
            if isinstance(length, int):
                yield bound
            elif not known.is_sure(bound - length + 1):  # as for the last of a whole axis
                yield bound * length


def _inside(node: Node) -> tuple[Node, ...]:
    """The operands, and the body of a loop."""
    if isinstance(node.op, ir.Scan):
        return (*node.inputs, *node.op.updates)
    return (*node.inputs, node.op.value) if isinstance(node.op, ir.Stacked) else node.inputs


class _Exporting(KeepingTraining):
    def __init__(self, fed: Sequence[Variable], operands: set[Variable]) -> None:
        super().__init__(Feed(fed, keeps_sparse=False))
        self._operands = operands
        for variable in fed:
            if variable.has_sequence_axis():  # the caller may pad with anything
                self.tensors[variable] = self.tensors[variable].repadded()

    def lower_one(self, variable: Variable) -> None:
        """An axis declared as 1 stays so for ops such as `squeeze`, or else the run fails."""
        super().lower_one(variable)
        tensor, declared = self.tensors[variable], variable.resolved().known.shape or ()
        if variable in self._operands and len(declared) == tensor.rank:
            pairs = zip(tensor.shape, declared, strict=True)
            shape = [1 if said == 1 and not isinstance(n, int) else n for n, said in pairs]
            node = ir.assume_shape(tensor.node, (*tensor.dynamic_shape, *shape))
            self.tensors[variable] = tensor if node is tensor.node else tensor.holding(node)

    def longest(self, lengths: Node) -> Size:
        size, comparisons = super().longest(lengths), ir.exact_comparisons()
        assert comparisons is not None
        comparisons.learn(size - 1)
        return size


def cases_of(outputs: Sequence[Variable], fed: Sequence[Variable]) -> list[Case]:
    """The typical case first. Sizes that fall into none are an error in graphkit too."""
    variables = ir.postorder(outputs, sources_of)
    for variable in variables:
        variable.known_now()  # declared types are not those of one case
    nodes = [x.producer for x in variables if isinstance(x.producer, OperationNode)]
    operands = {operand for node in nodes for operand in node.inputs}

    def build() -> tuple[Lowering, Program]:
        lowering = _Exporting(fed, operands)
        return lowering, lowering.program([lowering.result(x).masked(0) for x in outputs])

    # An op that needs a fixed length gets none from `x[:4]`, unless that is taken case by case.
    for derives in (True, False):
        attempts = in_each_case(build, shortest=0, derives=derives)
        found = list(itertools.islice(attempts, _MAX_ATTEMPTS + 1))
        if not isinstance(found[0][1], ValueError):
            break
    cases = [Case(x, *result) for x, result in found if not isinstance(result, ValueError)]
    failures = [(x, result) for x, result in found if isinstance(result, ValueError)]
    if not cases:
        raise failures[0][1]
    if len(found) > _MAX_ATTEMPTS or len(cases) > _MAX_CASES:
        raise ValueError(
            f"the model cannot be exported: it compares its free lengths in over {_MAX_CASES} "
            f"ways that change what it computes. {_CURE}"
        )
    for comparisons, error in failures:
        if _works_with_numbers(outputs, fed, comparisons):
            raise ValueError(
                f"the model cannot be exported for all lengths. {_CURE} For some, {error}"
            )
    return cases


def _works_with_numbers(
    outputs: Sequence[Variable], fed: Sequence[Variable], case: ExactComparisons
) -> bool:
    """Whether graphkit runs data of some lengths for which the symbolic case has failed."""
    feed = Feed(fed, keeps_sparse=False)
    typical = dict.fromkeys(thresholds.symbols_in(feed), TYPICAL)
    for sizes in [typical, *thresholds.around(case.thresholds, typical)]:
        if _falls_into(case, sizes):
            lowering = Lowering(feed, sizes)
            try:
                lowering.program([lowering.result(x).node for x in outputs]).assumptions()
            except (ValueError, IndexError):
                continue
            return True
    return False


def _falls_into(case: ExactComparisons, sizes: Mapping[str, int]) -> bool:
    lengths = dict(sizes)
    signs = [(thresholds.sign_of(size, lengths), answer) for size, answer in case.decisions]
    return all(sign in (None, answer) for sign, answer in signs)
