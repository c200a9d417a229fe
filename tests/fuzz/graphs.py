"""Random valid graphs, each from a short recipe."""

import random
from typing import NamedTuple

from hypothesis import strategies as st

from graphkit.graph.nodes.node import sources_of
from graphkit.ir import postorder
from tests.fuzz.rules.table import step
from tests.fuzz.workbench import Workbench


class Recipe(NamedTuple):
    """The seed settles the data. Each byte seeds one op, so dropping bytes shrinks the graph."""

    seed: int
    steps: bytes

    def __repr__(self):
        return f"{self.seed}:{self.steps.hex()}"

    @classmethod
    def parse(cls, text):
        seed, steps = text.split(":")
        return cls(int(seed), bytes.fromhex(steps))


def strategy(max_steps):
    return st.builds(Recipe, st.integers(0, 2**32), st.binary(min_size=2, max_size=max_steps))


def build(recipe):
    """The workbench, and the outputs: every value that nothing uses, and a few that are used."""
    g, values = Workbench(recipe.seed), []
    for byte in recipe.steps:
        g.rng = random.Random(f"{recipe.seed} {byte}")
        values += step(g)
    used = {x for y in postorder(values, sources_of) for x in sources_of(y)}
    return g, [x for x in dict.fromkeys(values) if x not in used or g.chance(0.15)]


def listing(outputs):
    """The graph as text, a line for each value."""
    names, lines = {}, []
    for x in postorder(outputs, sources_of):
        names[x] = f"v{len(names)}"
        if x.owner is None:
            made = f"{x.value}" if x.is_constant and x.shape == () else x.kind
        else:
            node = x.producer
            operands = ", ".join(names.get(y, "later") for y in sources_of(x))
            made = f"{node.label}({operands}) {node.attributes or ''}"
        kind = f"{'#*'[: len(x.dynamic_axes)]}{list(x.shape)}"
        lines.append(f"{'>' if x in outputs else ' '} {names[x]} {kind} = {made}")
    return "\n".join(lines)
