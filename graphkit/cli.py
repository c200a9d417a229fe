"""Internal: the `graphkit` command. See docs/command-line.md."""

import argparse
import importlib.util
import runpy
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphkit import compat
from graphkit.files import is_stream, replacing, user_path
from graphkit.formats.models import load_any
from graphkit.graph.function import Function, traced_function
from graphkit.graph.nodes import Variable, needed_inputs
from graphkit.graph.saving import ModelFormat
from graphkit.logging.graph import depth_first_search, get_node_outputs
from graphkit.onnx.verification import difference, working_feeds
from graphkit.quantization import quantize
from graphkit.quantization.samples import read_npz
from graphkit.version import __version__

__all__ = ["main"]

_FORMAT_OF_EXTENSION = {".onnx": "onnx", ".model": "graphkit", ".graphkit": "graphkit"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command, and give its exit status."""
    options = _parser().parse_args(arguments)
    try:
        if options.command == "convert":
            _convert(options)
        elif options.command == "inspect":
            print("\n".join(map(_printable, _summary(options.model))))
        else:
            _require_runnable(options.script[0], options.is_module)
    except (ValueError, OSError, ImportError) as error:
        print(f"graphkit: {_printable(_one_line(error))}", file=sys.stderr)
        return 1
    if options.command == "run":  # a script's own errors keep their tracebacks
        _run(options.script, options.is_module)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("graphkit", description="Work with models and CNTK scripts.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    convert = commands.add_parser("convert", help="write a model in another format")
    convert.add_argument("source", metavar="IN", type=user_path, help="CNTK, ONNX or graphkit")
    convert.add_argument("target", metavar="OUT", type=user_path)
    convert.add_argument("--format", choices=["onnx", "graphkit"], help="default: by extension")
    convert.add_argument(
        "--output", metavar="NAME", action="append", help="keep this value; may be repeated"
    )
    convert.add_argument("--opset", type=int, help="of an ONNX file")
    convert.add_argument(
        "--no-verify", dest="verify", action="store_false", help="do not run OUT to compare it"
    )
    convert.add_argument("--quantize", action="store_true", help="write ONNX with 8-bit weights")
    convert.add_argument(
        "--data", metavar="NPZ", type=user_path, help="typical inputs, for 8-bit products too"
    )

    inspect = commands.add_parser("inspect", help="list a model's inputs, outputs and ops")
    inspect.add_argument("model", metavar="MODEL", type=user_path)

    run = commands.add_parser("run", help="run a script in which `import cntk` gives graphkit")
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    run.add_argument("script", metavar="SCRIPT", nargs=argparse.PARSER, help="with its arguments")
    return parser


def _one_line(error: Exception) -> str:
    message = "; ".join(line.strip().rstrip(".") for line in str(error).splitlines())
    message = message.replace("pass data, or verify=False", "give --data, or use --no-verify")
    if message.startswith("verifying an ONNX file needs"):
        message += "; install it, or use --no-verify"
    return message.replace(":; ", ": ").replace("pass data as `verify`", "use --no-verify")


def _printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    text = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
    encoding = sys.stdout.encoding or "utf-8"  # on Windows, a pipe's has few letters
    return text.encode(encoding, "backslashreplace").decode(encoding)


# ---- convert


def _convert(options: argparse.Namespace) -> None:
    source, target = options.source, options.target
    if not (format := options.format or _FORMAT_OF_EXTENSION.get(target.suffix.lower())):
        raise ValueError(f"end {target} with {', '.join(_FORMAT_OF_EXTENSION)}, or give --format.")
    if format != "onnx" and options.opset is not None:
        raise ValueError("--opset is only for ONNX.")
    if format != "onnx" and options.quantize:
        raise ValueError("--quantize is only for ONNX.")
    if options.data and not options.quantize:
        raise ValueError("--data is only for --quantize.")
    if target.exists() and any(target.samefile(x) for x in (source, options.data) if x):
        raise ValueError(f"{target} is the file that is read; choose another name.")
    model = Function.load(source)
    data = options.data and read_npz(options.data, model.signature)
    if options.output:
        outputs = tuple(_output_called(name, model) for name in options.output)
        needed = needed_inputs(outputs)
        model = traced_function(outputs, [x for x in model.signature if x in needed])
    if options.quantize:
        report = sys.stderr if is_stream(target) else sys.stdout  # OUT may be /dev/stdout
        print(
            quantize(model, data, target, opset=options.opset, verify=options.verify), file=report
        )
        return
    if format == "onnx":
        model.save(target, ModelFormat.ONNX, opset=options.opset, verify=options.verify)
        return
    with replacing(target) as path:
        model.save(path, ModelFormat.CNTKv2)
        if options.verify:
            _require_same_results(model, Function.load(path))


def _output_called(name: str, model: Function) -> Variable:
    """One of the model's outputs, or else a value inside it."""
    for candidates in (model.outputs, get_node_outputs(model)):
        found = list(dict.fromkeys(x for x in candidates if name in (x.name, x.uid)))
        if len(found) > 1:
            raise ValueError(f"{name!r} may mean any of {', '.join(x.uid for x in found)}.")
        if found:
            return found[0]
    names = ", ".join(x.name or x.uid for x in model.outputs)
    raise ValueError(f"nothing in the model is called {name!r}. Its outputs are {names}.")


def _require_same_results(model: Function, copy: Function) -> None:
    def results(function: Function, data: list[Any]) -> list[np.ndarray]:
        feed = dict(zip(function.signature, data, strict=True))
        found = function._with_dense_results().eval(feed, function.outputs)
        values = [found[x] if isinstance(found, dict) else found for x in function.outputs]
        return [np.concatenate(x) if isinstance(x, list) else x for x in values]

    for feed in working_feeds(model, model.signature):
        runs = [results(function, [*feed.values()]) for function in (copy, model, model)]
        for output, got, want, again in zip(model.outputs, *runs, strict=True):
            if problem := difference(got, want, is_random=difference(again, want) is not None):
                raise ValueError(f"in the new file, {output!r} {problem}.")


# ---- inspect


def _summary(path: Path) -> Iterator[str]:
    format, model = load_any(path)
    yield f"format: {format}"
    for title, variables in (("inputs", model.signature), ("outputs", model.outputs)):
        yield f"{title}: {len(variables)}"
        yield from map(_row, variables)
    count = sum(int(np.prod(x.shape)) for x in model.parameters if min(x.shape, default=0) >= 0)
    yield f"parameters: {len(model.parameters)}, with {count:,} values"
    yield from map(_row, model.parameters)
    nodes = depth_first_search(model, lambda x: isinstance(x, Function) and x.op_name != "Combine")
    yield f"ops: {len(nodes)}"
    for name, uses in sorted(Counter(node.op_name for node in nodes).items()):
        yield f"  {name}: {uses}"


def _row(variable: Variable) -> str:
    name = variable.name or variable.uid
    if not variable.known_now().is_settled:
        return f"  {name}: unknown"
    axes = ["batch", "sequence"][: len(variable.dynamic_axes)]
    lengths = ", ".join([*axes, *[str(n) if n >= 0 else "?" for n in variable.shape]])
    return f"  {name}: {'sparse ' * variable.is_sparse}{np.dtype(variable.dtype)}[{lengths}]"


# ---- run


def _require_runnable(name: str, is_module: bool) -> None:
    """Also puts the folder that Python would on the path."""
    sys.path.insert(0, str(Path.cwd() if is_module else Path(name).resolve().parent))
    if not is_module:
        Path(name).open("rb").close()
    # To look for a submodule would run its package.
    elif not (package := name.partition(".")[0]) or not importlib.util.find_spec(package):
        raise ImportError(f"there is no module named {name!r}.")


def _run(command: list[str], is_module: bool) -> None:
    compat.install()
    sys.argv = command
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(command[0], run_name="__main__")
