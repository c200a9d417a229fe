"""Internal: states of a loop that gain dynamic axes, because their next values have them."""

from collections.abc import Sequence

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.bodies import Body, argument
from graphkit.graph.lower import OperationNode
from graphkit.graph.nodes import BATCH_AXIS, Stored, Variable, sources_of


def widen_states(body: Body, count: int, flag: int | None) -> None:
    """Give the first `count` arguments the dynamic axes of their results, and of result `flag`."""
    outside, flags = list(body.bound), [] if flag is None else [flag]
    if not all(variable.known_now().is_settled for variable in (*outside, *body.results)):
        return _widen_for_placeholders(body, count, flags)
    while True:
        widened = {}
        for number, state in enumerate(body.arguments[:count]):
            axes = max([body.results[k].dynamic_axes for k in (number, *flags)], key=len)
            if len(axes) > len(state.dynamic_axes):
                widened[state] = argument(
                    state, *[x for x in outside if x.dynamic_axes == axes][:1]
                )
        if all(x.dynamic_axes == y.dynamic_axes for x, y in widened.items()):
            return None
        body.substitute(widened)


def _widen_for_placeholders(body: Body, count: int, flags: list[int]) -> None:
    """No axes are known yet, so each state gets those of all that could pass some on to it."""
    states, bound = body.arguments[:count], set(body.bound)
    nexts = {x: [body.results[k] for k in (number, *flags)] for number, x in enumerate(states)}

    def givers(state: Variable) -> list[Variable]:
        reached = ir.postorder(
            nexts[state], lambda x: nexts.get(x, ()) if x in bound else _axes_sources(x)
        )
        return [x for x in reached if x in bound]

    body.substitute({state: argument(state, *givers(state)) for state in states})


def _axes_sources(variable: Variable) -> Sequence[Variable]:
    """What a variable may have its dynamic axes from."""
    node = variable.producer
    if node is not None and node.op_name == "Gradients":
        return [node.inputs[node.outputs.index(variable)]]
    if node is not None and node.op_name == "ReduceElements":
        named = node.attributes.get("axis")
        if {BATCH_AXIS, Axis.all_axes()} & set(named if isinstance(named, tuple) else [named]):
            return ()
    return sources_of(variable)


def require_one_meaning(gradients: OperationNode) -> None:
    """Refuse a gradient that sums over the samples as it was written, and no longer does.

    Or the other way round. Which of the two the user meant cannot be told.
    """
    count = gradients.attributes["variables"]
    wrt, values = (
        gradients.inputs[:count],
        gradients.inputs[count:][: gradients.attributes["values"]],
    )
    written = _axes_as_written([*wrt, *values])
    for x in [x for x in wrt if not (isinstance(x.resolved(), Stored) or gradients.is_loaded)]:
        summed = any(written[y] > written[x] for y in values)
        if summed != any(len(y.dynamic_axes) > len(x.dynamic_axes) for y in values):
            raise ir.ShapeError(
                "could be one gradient for all samples, or one for each, since a state of its loop "
                "starts without the batch axis and then gains it.\nIf each sample has its own "
                "state, start it with C.reconcile_dynamic_axes(first, x), where x has that axis. "
                "If not, keep the axis out of its next value."
            )


def _axes_as_written(variables: Sequence[Variable]) -> dict[Variable, int]:
    """How many dynamic axes each had while the bodies around it were traced."""

    def sources(variable: Variable) -> Sequence[Variable]:
        return (
            () if variable.producer and variable.producer.body_results else _axes_sources(variable)
        )

    written: dict[Variable, int] = {}
    for x in ir.postorder(variables, sources):
        now = {y: len(y.dynamic_axes) for y in sources(x)}
        written[x] = len(x.dynamic_axes)
        if x.producer is not None and x.producer.op_name == "Argument":
            written[x] = written[x.producer.inputs[0]]
        elif now and written[x] <= max(now.values()):
            written[x] = min(written[x], max(written.get(y, now[y]) for y in now))
    return written
