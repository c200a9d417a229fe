"""The two parts of the onnx package that every model needs: its messages, and its operators.

`import onnx` also imports ml_dtypes, which can take longer than loading a model does. So these are
imported without their package. If that is imported later, it is handed the same two modules.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _Handover(importlib.abc.Loader):
    """Answers the next import of a module with the one that has been run already."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self._spec = module, module.__spec__

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == self._module.__name__ else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


def _without_package(name: str) -> Any:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
    if spec is None or spec.loader is None:
        return importlib.import_module(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.meta_path.insert(0, _Handover(module))
    return module


if TYPE_CHECKING:
    import onnx as protos
else:
    protos = _without_package("onnx.onnx_ml_pb2")
_schemas = _without_package("onnx.onnx_cpp2py_export").defs

#: Both take an operator, and perhaps an opset and a domain.
has_schema, schema_of = _schemas.has_schema, _schemas.get_schema
NEWEST_OPSET: int = _schemas.schema_version_map()[""][1]


def defaults_of(schema: Any) -> dict[str, protos.AttributeProto]:
    """The attributes that an operator has unless a node gives others."""
    found = {
        name: protos.AttributeProto.FromString(x._default_value)  # the package adds the public one
        for name, x in schema.attributes.items()
    }
    return {name: x for name, x in found.items() if x.type}


__all__ = ["NEWEST_OPSET", "defaults_of", "has_schema", "protos", "schema_of"]
