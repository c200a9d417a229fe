"""Loss functions."""

from graphkit.losses.criteria import *
from graphkit.losses.many_classes import *
from graphkit.losses.ranking import *
from graphkit.losses.similarity import *
