"""Internal: CNTK's version 1 files, which BrainScript and NDL wrote.

`stream` reads single values, `payloads` the settings of each type of node, and `network` a whole
file. `converting` makes a version 2 model of that, which is built like any other. `fitting` has the
builders that must first see the shapes of their operands, since a file does not store those.
"""

from graphkit.cntk_files.building import build
from graphkit.cntk_files.version_1.converting import converted
from graphkit.cntk_files.version_1.fitting import Fitting
from graphkit.cntk_files.version_1.network import read_network
from graphkit.graph.function import Function


def load(data: bytes) -> Function:
    """The graph in a file."""
    model = converted(read_network(data))
    return build(model, Fitting(model).builder_for)
