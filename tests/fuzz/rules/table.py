"""The table of rules, and taking one step with it."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import graphkit as C
from tests.fuzz.workbench import size


class Rule(NamedTuple):
    #: From the workbench and the op to a value, or a list of them.
    build: Callable
    #: How often it is chosen.
    weight: float
    #: It works on one sample and one step at a time, so it can stand in a loop.
    is_local: bool
    #: Its gradient is its derivative, and it gives the same value in every run.
    is_smooth: bool


RULES: dict[str, Rule] = {}


def rule(names, weight=1, is_local=True, is_smooth=True):
    def add(build):
        RULES.update(dict.fromkeys(names.split(), Rule(build, weight, is_local, is_smooth)))
        return build

    return add


def step(g):
    """Apply a random op, offer its results as operands, and return them."""
    allowed = {
        name: rule.weight
        for name, rule in RULES.items()
        if (rule.is_local or not g.depth) and (rule.is_smooth or g.mood != "smooth")
    }
    (name,) = g.rng.choices(list(allowed), list(allowed.values()))
    try:
        made = RULES[name].build(g, operator.attrgetter(name)(C))
    except (ValueError, IndexError):
        if g.mood != "empty":  # an op may refuse an empty axis, as argmax must
            raise
        return []
    results = [
        y for x in (made if isinstance(made, (list, tuple)) else [made]) for y in _outputs(x)
    ]
    g.pool += [x for x in results if abs(size(x)) <= 2 * g.max_size and len(x.shape) < 6]
    return results


def _outputs(x):
    return x.outputs if isinstance(x, C.Function) else [x]
