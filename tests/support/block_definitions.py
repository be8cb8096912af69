"""Run the block ops by their definitions, on any device."""

from qinductor.ops import block_ops
from qinductor.ops.registry import Candidate


class Definitions:
    """A selector that gives each half to its own op."""

    def winner(self, target, calls, notes):
        return Candidate(target, target, None) if target in block_ops.DEFINITIONS else None
