"""For each public op, a rule that applies it to valid operands. Importing a module adds its own."""

from tests.fuzz.rules import control, elementwise, extensions, networks, sequences, tensors
from tests.fuzz.rules.table import RULES
