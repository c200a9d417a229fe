"""Layers: functions that own their parameters, to be applied to inputs."""

from graphkit.default_options import default_options
from graphkit.layers import blocks, layers, models, sequence
from graphkit.layers.blocks import *
from graphkit.layers.layers import Dense
from graphkit.layers.models import *
from graphkit.layers.sequence import *
