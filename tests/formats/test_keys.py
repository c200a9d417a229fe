"""Saved files name operations and their attributes, so none of those names may go away.

`python -m tests.formats.test_keys` adds new operations and attributes to the pinned ones.
"""

import json
from pathlib import Path

import pytest

from graphkit.graph.lower.definition import OPERATIONS
from graphkit.graph.operation import operation
from graphkit.ir import Node

PINS = Path(__file__).with_name("operations.json")


def names(described):
    operands = None if described.is_variadic else len(described.operands)
    return {
        "operands": operands,
        "outputs": None if callable(described.output_count) else described.output_count,
        "attributes": list(described.options.parameters),
    }


def broken_promises(pins):
    for key, pinned in pins.items():
        if key not in OPERATIONS:
            yield f"{key} is gone"
            continue
        now, options = names(OPERATIONS[key]), OPERATIONS[key].options.parameters
        if (now["operands"], now["outputs"]) != (pinned["operands"], pinned["outputs"]):
            yield f"{key} has other operands or outputs"
        yield from [f"{key} has lost {x}" for x in pinned["attributes"] if x not in options]
        for name, option in options.items():
            if name not in pinned["attributes"] and option.default is option.empty:
                yield f"{key} needs a default for {name}"


def test_saved_files_can_still_be_read():
    assert not list(broken_promises(json.loads(PINS.read_text()))), "old files need a conversion"


def test_renames_are_noticed():
    pin = {"operands": 2, "outputs": 1, "attributes": ["delay"]}
    assert len(list(broken_promises({"Old/name": pin, "PastValue/past_value": pin}))) == 3


def test_a_key_cannot_be_taken_twice():
    def tanh(x: Node):
        return x

    with pytest.raises(ValueError, match="already an operation 'Tanh/tanh'"):
        operation("Tanh/tanh")(tanh)


def test_renaming_a_definition_changes_no_key(monkeypatch):
    def renamed(x: Node):
        return x

    monkeypatch.delitem(OPERATIONS, "Tanh/tanh")
    assert operation("Tanh/tanh")(renamed)(1).root_node.operation is OPERATIONS["Tanh/tanh"]


if __name__ == "__main__":
    pins = json.loads(PINS.read_text())
    if problems := list(broken_promises(pins)):
        raise SystemExit("\n".join(problems))
    lines = [f"{json.dumps(k)}: {json.dumps(names(x))}" for k, x in sorted(OPERATIONS.items())]
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
