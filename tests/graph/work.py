"""Counting what programs do, as a measure of cost that does not depend on the machine."""

import contextlib
import math
from unittest import mock

from graphkit import ir
from graphkit.graph.run.stages import Stage
from graphkit.ir.sizes import evaluate


@contextlib.contextmanager
def largest_values():
    """For each program that is made ready, the elements of its largest value that is computed."""
    found, run_for = [], Stage.run_for

    def spy(stage, backend, sizes):
        nodes = [x for x in stage.program.nodes() if isinstance(x.op, COMPUTED)]
        shapes = [[evaluate(length, sizes) for length in x.shape] for x in nodes]
        found.append(max(map(math.prod, shapes), default=0))
        return run_for(stage, backend, sizes)

    with mock.patch.object(Stage, "run_for", spy):
        yield found


COMPUTED = (ir.Stacked, ir.Gather, ir.MatMul, ir.Concatenate)
