"""Run the block ops by their definitions, on any device."""

from qinductor.ops import block_ops
from qinductor.ops.registry import Candidate


class Definitions:
    """A selector that gives each block op to its own definition."""

    def winner(self, target, calls, notes):
        return Candidate(target, target, None) if target in block_ops.DEFINITIONS else None
