"""Layers: functions that own their parameters, to be applied to inputs.

As in CNTK, `from graphkit.layers import *` also gives the names that layers are written with. So
`sequence`, `convolution` and `pooling` are the operations here, and not the modules of layers.
"""

import numpy as np

from graphkit.axis import Axis, InferredDimension
from graphkit.default_options import (
    default_options,
    default_override_or,
    get_default_override,
    is_default_override,
)
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed, glorot_uniform
from graphkit.layers import blocks, higher_order_layers, layers, models
from graphkit.layers.attention import *
from graphkit.layers.blocks import *
from graphkit.layers.convolution import *
from graphkit.layers.higher_order_layers import *
from graphkit.layers.layers import Activation, Dense, Dropout, Embedding, Label
from graphkit.layers.models import *
from graphkit.layers.normalization import *
from graphkit.layers.pooling import *
from graphkit.layers.sequence import *
from graphkit.layers.typing import *
from graphkit.ops import (
    Function,
    alias,
    batch_normalization,
    combine,
    convolution,
    convolution_transpose,
    dropout,
    placeholder,
    pooling,
    reconcile_dynamic_axes,
    reduce_mean,
    reshape,
    sequence,
    sigmoid,
    slice,
    softplus,
    splice,
    sqrt,
    tanh,
    times,
    unpooling,
)
from graphkit.variables import Constant, Parameter, Record, Variable
