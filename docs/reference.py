"""Write the API reference, one page of HTML, from the docstrings of the installed graphkit."""

import argparse
import enum
import importlib
import inspect
import re
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from markdown_it import MarkdownIt

import graphkit as C

#: The public modules, in the page's order. A name is listed under the first that has it.
MODULES = {
    name: importlib.import_module(name.replace("C", "graphkit"))
    for name in """
        C.variables C.axis C.core C.ops C.sequence C.random C.nested C.losses C.metrics
        C.initializer C.default_options C.layers C.learners C.distributed C.train C.eval C.io
        C.io.transforms C.logging C.debugging C.device C.precision C.misc C.cntk_py
        C.weights C.quantization C
    """.split()  # noqa: SIM905
}
STYLE = """
body { font: 16px/1.5 sans-serif; max-width: 60em; margin: auto; padding: 1em; }
h3, h4 { font: 15px/1.5 monospace; margin: 1.5em 0 0; }
section section { margin-left: 2em; }
pre { background: #8882; padding: 0.5em; overflow-x: auto; }
nav a { font-family: monospace; margin-right: 0.5em; }
"""


class Entry(NamedTuple):
    """A public name, as a user writes it, and what it stands for."""

    name: str
    value: Any

    @property
    def is_constant(self) -> bool:
        """Whether it is a plain value, such as a number, which has no docstring of its own."""
        return not (_is_ours(self.value) or isinstance(self.value, property))

    @property
    def doc(self) -> str:
        """Its docstring, which a method may inherit and a class may not."""
        if self.is_constant:
            return f"`{self.value!r}`"
        own = inspect.isclass(self.value)
        return (
            inspect.cleandoc(self.value.__doc__ or "") if own else inspect.getdoc(self.value) or ""
        )


def _is_ours(value: Any) -> bool:
    is_defined_here = getattr(value, "__module__", "").startswith("graphkit")
    return is_defined_here and not isinstance(value, enum.Enum)


def contents() -> dict[str, list[Entry]]:
    """The functions, classes and constants of each public module."""
    found: dict[str, list[Entry]] = {path: [] for path in MODULES}
    listed = set()
    for path, module in MODULES.items():
        for name in sorted(getattr(module, "__all__", vars(module)), key=str.lower):
            value = getattr(module, name)
            if not (name[0] == "_" or inspect.ismodule(value) or (name, id(value)) in listed):
                listed.add((name, id(value)))
                prefix = "C" if getattr(C, name, None) is value else path
                found[path].append(Entry(f"{prefix}.{name}", value))
    return found


def _is_internal(value: Any) -> bool:
    return (value.__doc__ or "").startswith("Internal")


def _is_listed_elsewhere(base: type) -> bool:
    """Whether its members are left out of its subclasses: it is public, or wholly internal."""
    is_public = any(base is x for module in MODULES.values() for x in vars(module).values())
    return is_public or not _is_ours(base) or inspect.isabstract(base) or _is_internal(base)


def members(entry: Entry) -> list[Entry]:
    """The methods, properties and constants that a class adds to those of its public bases."""
    if entry.is_constant or not inspect.isclass(entry.value):
        return []
    own, *bases = entry.value.__mro__
    names = {name for name in dir(own) if name[0] != "_"} - set(getattr(own, "_fields", ()))
    names -= {name for base in filter(_is_listed_elsewhere, bases) for name in dir(base)}
    if "__call__" in vars(own):
        names.add("__call__")
    found = [Entry(f"{entry.name}.{name}", getattr(own, name)) for name in sorted(names)]
    return [x for x in found if not _is_internal(x.value)]


def _default(value: Any) -> str:
    """A default as a user would write it, or dots if that takes more than a glance."""
    value = value.value if C.is_default_override(value) else value
    if inspect.isclass(value):
        return value.__name__
    text = repr(value)
    return text if re.fullmatch(r"[-\w.,'()\[\] ]{1,9}", text) else "..."


def _arguments(entry: Entry) -> str:
    is_class = inspect.isclass(entry.value) and not issubclass(entry.value, (enum.Enum, Exception))
    if entry.is_constant or not (is_class or inspect.isroutine(entry.value)):
        return ""
    shown = []
    for x in inspect.signature(entry.value).parameters.values():
        stars = {x.VAR_POSITIONAL: "*", x.VAR_KEYWORD: "**"}.get(x.kind, "")
        if x.kind == x.KEYWORD_ONLY and not any(text[0] == "*" for text in shown):
            shown.append("*")
        if x.name != "self":
            default = "" if x.default is x.empty else f"={_default(x.default)}"
            shown.append(stars + x.name + default)
    return f"({', '.join(shown)})"


def _prose(doc: str) -> str:
    fenced = re.sub(r"^>>>.*(\n.+)*", r"```\n\g<0>\n```", doc, flags=re.MULTILINE)
    return MarkdownIt("commonmark", {"html": False}).render(fenced)


def _section(entry: Entry, level: int) -> str:
    title = f"<h{level}><b>{entry.name}</b>{escape(_arguments(entry))}</h{level}>"
    inner = "".join(_section(member, level + 1) for member in members(entry))
    return f'<section id="{entry.name}">{title}\n{_prose(entry.doc)}{inner}</section>\n'


def page() -> str:
    """The whole reference."""
    index, body = [], []
    for path, entries in contents().items():
        links = " ".join(f'<a href="#{x.name}">{x.name.split(".")[-1]}</a>' for x in entries)
        index.append(f"<p><b>{path}</b><br>{links}</p>\n")
        body.append(f"<h2>{path}</h2>\n{_prose(MODULES[path].__doc__)}")
        body += [_section(entry, 3) for entry in entries]
    title = f"graphkit {C.__version__} API reference"
    return (
        f'<!doctype html>\n<meta charset="utf-8"><title>{title}</title><style>{STYLE}</style>\n'
        f"<h1>{title}</h1>\n<p>The examples follow <code>import graphkit as C</code> and "
        f"<code>import numpy as np</code>.</p>\n<nav>{''.join(index)}</nav>\n{''.join(body)}"
    )


def main() -> None:
    """Write the page, and say where."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the file")
    path = parser.parse_args().output / "api.html"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page(), encoding="utf-8")
    print(path)


if __name__ == "__main__":
    main()
