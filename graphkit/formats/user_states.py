"""Giving a user function that exists the state that a file has for it.

Its class can only make a new object from a state. So one is made from each of the two states, and
the attributes in which they differ are taken over.
"""

import copy
import json
from typing import Any

from graphkit.formats.archive import Unusable
from graphkit.formats.building import user_node
from graphkit.formats.describing import Entry
from graphkit.formats.encoding import encoded
from graphkit.graph.nodes import GraphNode, is_symbolic


def changed_attributes(node: GraphNode, saved: Entry) -> dict[str, Any]:
    """The attributes that give the node's user function the saved state. Nothing is changed yet."""
    user: Any = node.handle
    if _as_text(state := user.serialize()) == (wanted := _as_text(saved["state"])):
        return {}
    now = vars(user_node(saved | {"state": state}, node.inputs).handle)
    then = user_node(saved, node.inputs)
    own = {
        name: value
        for name, value in vars(then.handle).items()
        if name not in ("root_node", "_plans") and not is_symbolic(value)
    }
    differing = {k: x for k, x in own.items() if k not in now or _as_text(x) != _as_text(now[k])}
    # Other objects, such as a generator of random numbers, are taken only if the state needs them.
    others = {name: value for name, value in own.items() if _as_text(value) is None}
    if [x.shape for x in then.outputs] == [x.shape for x in node.outputs]:
        for attributes in (differing, differing | others):
            vars(trial := copy.copy(user)).update(attributes)
            if _as_text(trial.serialize()) == wanted:
                return attributes
    raise Unusable(f"has a state that this {node.label} cannot take; open it with load_model")


def _as_text(value: Any) -> str | None:
    """The same for values that a file would hold alike, and None for those it cannot hold."""
    try:
        plain = encoded(value, lambda x: f"{x.dtype}{x.shape}{x.tobytes().hex()}")
    except TypeError:
        return None
    return json.dumps(plain, sort_keys=True)
