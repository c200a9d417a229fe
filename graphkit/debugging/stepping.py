"""`debug_model`: stepping through the forward and backward passes at a prompt."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import Any, TextIO

import numpy as np

from graphkit.graph.function import Function, as_function
from graphkit.graph.nodes import (
    CloneMethod,
    Cloner,
    GraphNode,
    Variable,
    components,
    leaves_under,
    nodes_under,
    walk,
)
from graphkit.graph.user_function import UserFunction
from graphkit.ops import output_variable

_HELP = """\
n [count]  go on to the next node, or that many further
u f, u b   go on until the forward pass, or the backward pass
u NAME     go on until a node of that name
u lambda value, node: CONDITION
           go on until the condition holds; it may use np
c          go on without stopping again
p          print the value, or in the backward pass the gradient
d          start pdb, with `value` and `node`
q          quit"""

#: Says whether to stop, given the pass, the value and the node.
_Condition = Callable[[str, Any, Any], Any]


def debug_model(
    model: Function,
    in_stream: TextIO | None = None,
    out_stream: TextIO | None = None,
    exit_func: Callable[[], Any] = sys.exit,
) -> Function:
    """A twin of `model`, on the same inputs and parameters, that stops at a prompt at each node.

    Type `h` there for the commands. A block is one node. There are no stops inside a recurrence, or
    at constants and sparse inputs. The streams default to standard input and output.
    """
    prompt = _Prompt(in_stream or sys.stdin, out_stream or sys.stdout, exit_func)
    leaves = leaves_under(model.outputs)
    cloner = Cloner(CloneMethod.share, {leaf: leaf for leaf in leaves})
    overwritten = _overwritten(model.root_node)

    def add_stop(variable: Variable) -> None:
        node = variable.producer.handle if variable.producer else variable
        cloner.clones[variable] = _Stop(cloner.clones[variable], node, prompt).output

    for leaf in leaves:
        if not (leaf.is_constant or leaf.is_sparse or leaf in overwritten):
            add_stop(leaf)
    for group in components(nodes_under(model.outputs), _owners_of_inputs):
        outputs = [output for node in group for output in node.outputs]
        cloner.all(outputs)  # a cycle is copied whole, so only what follows it sees the stops
        for output in outputs:
            add_stop(output)
    twin = as_function(cloner.root(model.root_node), model.signature)
    return twin


def _owners_of_inputs(node: GraphNode) -> list[GraphNode]:
    return [variable.producer for variable in node.inputs if variable.producer is not None]


def _overwritten(root: GraphNode) -> set[Variable]:
    """Parameters that an op writes to, and so must get itself."""
    nodes = [x for x in walk(root, -1) if isinstance(x, GraphNode)]
    writers = [node for node in nodes if node.op_name in ("Assign", "BatchNormalization")]
    return {x.resolved() for node in writers for x in node.inputs if x.resolved().is_parameter}


class _Stop(UserFunction):
    """Passes on a value and its gradient, and shows both to the prompt."""

    def __init__(self, value: Variable, node: Any, prompt: _Prompt) -> None:
        super().__init__([value])
        self._node, self._prompt = node, prompt

    def infer_outputs(self) -> list[Variable]:
        (x,) = self.inputs
        return [output_variable(x.shape, x.dtype, x.dynamic_axes, x.needs_gradient)]

    def forward(self, value: Any, *_: Any) -> Any:
        self._prompt.visit("forward", value, self._node)
        return None, value

    def backward(self, state: None, gradient: Any) -> Any:  # type: ignore[override]
        self._prompt.visit("backward", gradient, self._node)
        return gradient


class _Prompt:
    def __init__(self, reader: TextIO, writer: TextIO, exit_func: Callable[[], Any]) -> None:
        self._reader, self._writer, self._exit = reader, writer, exit_func
        self._pass = ""
        self._stops_at: _Condition = lambda *_: True

    def visit(self, direction: str, value: Any, node: Any) -> None:
        if direction != self._pass:
            self._pass = direction
            self._say(f" {direction} ".center(80, "="))
        self._say(f"{node} with uid '{node.uid}'")
        if self._stops_at(direction, value, node):
            while (condition := self._obey(self._ask(), value, node)) is None:
                pass
            self._stops_at = condition

    def _say(self, text: str, end: str = "\n") -> None:
        print(text, end=end, file=self._writer, flush=True)

    def _ask(self) -> str:
        self._say(f"[graphkit {self._pass}] >>> ", end="")
        return self._reader.readline() or "c"  # at the end of the input, nobody is left to ask

    def _obey(self, command: str, value: Any, node: Any) -> _Condition | None:
        """Where to stop next, or None to ask again."""
        match command.strip().split(maxsplit=1):
            case ["n"]:
                return lambda *_: True
            case ["n", count] if count.isdecimal():
                visits = itertools.count(1)
                return lambda *_: next(visits) >= int(count)
            case ["u", "f" | "b" as letter]:
                return lambda direction, *_: direction.startswith(letter)
            case ["u", code] if code.startswith("lambda "):
                return self._typed_condition(code)
            case ["u", name]:
                return lambda _, __, reached: reached.name == name
            case ["c"]:
                return lambda *_: False
            case ["q"]:
                self._exit()
                return lambda *_: False
            case ["p"]:
                self._say(f"{'Value' if self._pass == 'forward' else 'Gradient'}:\n{value}")
            case ["d"]:
                import pdb

                pdb.Pdb(stdin=self._reader, stdout=self._writer).set_trace()
            case _:
                self._say(_HELP)
        return None

    def _typed_condition(self, code: str) -> _Condition | None:
        try:
            holds = eval(code, {"np": np})  # the user's own code, as at any Python prompt
        except SyntaxError as error:
            self._say(f"SyntaxError: {error.msg}")
            return None
        return lambda _, value, node: holds(value, node)
