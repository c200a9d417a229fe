"""Running CNTK programs unchanged: the name `cntk`, and what they touch beyond its documented API.

Nothing here is imported, or changes graphkit, until `install` is called.
"""

from graphkit.compat.importing import install

__all__ = ["install"]
