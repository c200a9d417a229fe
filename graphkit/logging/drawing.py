"""Internal: a graph in the DOT language, and pictures of it by Graphviz."""

import shutil
import subprocess
from collections.abc import Sequence

from graphkit.files import FileName, replacing, user_path
from graphkit.graph.nodes import GraphNode, Variable, VariableType

_FORMATS = ("dot", "svg", "pdf", "png")
_COLOURS = {"Input": "gold", "Parameter": "palegreen", "Constant": "gray90", "Placeholder": "pink"}
# Graphviz reads HTML entities even in plain labels.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def draw(items: Sequence[GraphNode | Variable], filename: FileName) -> None:
    """Write a file in the format that its name ends in. `items` begin with the root."""
    kind = user_path(filename).suffix.lower()[1:]
    if kind not in _FORMATS:
        raise ValueError(f"cannot draw to '{filename}': end it in .dot, .svg, .pdf or .png.")
    source = _dot(items).encode()
    content = source if kind == "dot" else _rendered(source, kind)
    with replacing(filename) as path:
        path.write_bytes(content)


def _rendered(source: bytes, kind: str) -> bytes:
    if (program := shutil.which("dot")) is None:
        raise RuntimeError(
            f"a .{kind} picture needs Graphviz's `dot` on the PATH. A .dot file does not."
        )
    run = subprocess.run([program, f"-T{kind}"], input=source, capture_output=True)
    if run.returncode:
        raise RuntimeError(f"Graphviz failed: {run.stderr.decode(errors='replace')}")
    return run.stdout


def _dot(items: Sequence[GraphNode | Variable]) -> str:
    numbers = {item: number for number, item in enumerate(items)}

    def edge(variable: Variable, end: str) -> str:
        start = numbers.get(
            variable.producer or variable, "outside"
        )  # a block's body has arguments
        return f"{start} -> {end} [label={_label(str(VariableType.of(variable)))}];"

    lines = ["node [style=filled];", "edge [fontsize=9];"]
    for item, number in numbers.items():
        if isinstance(item, Variable):
            label, colour = _label(item.kind, item.name), _COLOURS[item.kind]
            lines.append(f"{number} [label={label}, fillcolor={colour}];")
        else:
            label = _label(item.op_name, item.name)
            lines.append(f"{number} [label={label}, shape=box, fillcolor=lightblue];")
            lines += [edge(variable, str(number)) for variable in item.inputs]
    assert isinstance(items[0], GraphNode)
    for position, output in enumerate(items[0].outputs):
        lines.append(f"output{position} [label={_label('Output', output.name)}, fillcolor=gold];")
        lines.append(edge(output, f"output{position}"))
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _label(*lines: str) -> str:
    """A quoted string that shows these lines as they are."""
    visible = ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in x) for x in lines if x]
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in visible) + '"'
