"""A static computational-graph toolkit with CNTK's API: `import graphkit as C`."""

from graphkit import (
    axis,
    cntk_py,
    core,
    debugging,
    device,
    distributed,
    eval,
    formats,
    initializer,
    io,
    layers,
    learners,
    logging,
    losses,
    metrics,
    misc,
    nested,
    onnx,
    ops,
    precision,
    random,
    train,
    variables,
)
from graphkit.axis import *
from graphkit.core import *
from graphkit.default_options import *
from graphkit.device import *
from graphkit.eval import *
from graphkit.initializer import *
from graphkit.io import MinibatchData
from graphkit.ir import ShapeError
from graphkit.learners import *
from graphkit.losses import *
from graphkit.metrics import *
from graphkit.ops import *
from graphkit.precision import *
from graphkit.quantization import *
from graphkit.train import *
from graphkit.variables import *
from graphkit.version import __version__
from graphkit.weights import *
