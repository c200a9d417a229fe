"""The kinds of variable, and records of named values."""

from __future__ import annotations

from typing import Any, NoReturn

from graphkit.graph.nodes import Constant, Parameter, Variable

__all__ = ["Constant", "Parameter", "Record", "Variable"]


class Record(dict[str, Any]):
    """A dict whose entries can be read, but not set, as attributes: `Record(rate=0.1).rate`."""

    def __init__(self, **args_dict: Any) -> None:
        super().__init__(args_dict)

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"the record has no entry {key!r}.")
        return self[key]

    def __setattr__(self, key: str, value: Any) -> NoReturn:
        raise AttributeError("a record cannot be changed; use updated_with.")

    def updated_with(self, **kwargs: Any) -> Record:
        """A copy with these entries added or replaced."""
        return Record(**(self | kwargs))
