"""Internal: from a call with the user's data to a compiled program that is ready to run."""

from graphkit.graph.run.feeding import Feeder, match_keys
from graphkit.graph.run.plan import Plan, Plans
from graphkit.graph.run.stages import ReadyProgram
