"""Internal: graphkit's own files, behind `Function.save`, `load` and `restore`, and checkpoints.

`describing` lists a graph as plain entries, `building` makes a graph from those, and `restoring`
copies their values into a graph that exists. `encoding` and `archive` put them in a file.
`learner_states` checks what a checkpoint holds besides, and `user_states` restores user functions.
docs/files.md specifies the format. Every later release must read what this one writes.
"""

from graphkit.formats import models
from graphkit.graph import upward

__all__: list[str] = []

upward.save, upward.load, upward.restore = models.save, models.load, models.restore
