"""Learners, which update parameters from gradients, and their schedules."""

from graphkit.learners import custom, factories, in_graph, learner, schedules
from graphkit.learners.custom import *
from graphkit.learners.factories import *
from graphkit.learners.in_graph import *
from graphkit.learners.learner import *
from graphkit.learners.schedules import *

__all__ = [
    *custom.__all__,
    *factories.__all__,
    *in_graph.__all__,
    *learner.__all__,
    *schedules.__all__,
]
