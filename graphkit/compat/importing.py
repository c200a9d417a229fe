"""Internal: making `import cntk` give graphkit."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from graphkit.compat import additions, internal

_INTERNAL = ("internal", "internal.sanitize", "internal.swig_helper", "internal.utils")


def install() -> None:
    """From now on, `cntk` and its submodules are graphkit's own modules, in this process.

    They also gain the undocumented names that CNTK programs use, and `cntk.__version__` is "2.7".
    A second call does nothing.
    """
    graphkit = sys.modules["graphkit"]
    if sys.modules.get("cntk") is graphkit:
        return
    if "cntk" in sys.modules:
        raise ImportError("CNTK itself is already imported. Restart Python, and call this first.")
    additions.add_all()
    # Importing a module anew would hide a function of the same name, such as `default_options`.
    loaded = {name: x for name, x in sys.modules.items() if name.split(".")[0] == "graphkit"}
    sys.modules.update({name.replace("graphkit", "cntk", 1): x for name, x in loaded.items()})
    sys.modules.update({f"cntk.{name}": internal for name in _INTERNAL})
    sys.modules["_cntk_py"] = graphkit.cntk_py
    sys.meta_path.insert(0, _CntkImporter())


class _CntkImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives graphkit's own module for a name under `cntk`, and not a second copy of it."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name.startswith("cntk.") and importlib.util.find_spec(_in_graphkit(name)):
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_in_graphkit(module.__name__))


def _in_graphkit(name: str) -> str:
    return name.replace("cntk", "graphkit", 1)
