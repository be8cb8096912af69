"""Runs every candidate kernel of an op, not only the autotuner's winner."""

import collections
import itertools

import torch

from qinductor import lowerings
from qinductor.lowerings import attention, conv, experts, gemm, hopper, rows, select
from qinductor.templates.tiles import Pins


class EachCandidate:
    """Compiles several calls of one op into a graph, and gives each call the next candidate."""

    def __init__(self, monkeypatch, calls):
        self.calls, self.offered, self.taken, self.graphs = calls, set(), set(), 0
        turns = collections.defaultdict(itertools.count)

        def take_turns(name, recipe, candidates, *rest):
            self.offered |= set(candidates)
            description = list(candidates)[next(turns[name]) % len(candidates)]
            self.taken.add(description)
            return select.select(name, recipe, {description: candidates[description]}, *rest)

        for module in (attention, conv, experts, gemm, hopper, rows):
            monkeypatch.setattr(module, "select", take_turns)
        monkeypatch.setattr(gemm, "remembered", lambda problem, find_winner: find_winner())

    def compile(self, op, dynamic=False):
        """``op`` takes the call's site, then the compiled function's arguments."""

        def backend(gm, inputs):
            self.offered.clear()
            self.taken.clear()
            self.graphs += 1
            run, chosen = lowerings.compile_graph(gm, inputs, {"fx_graph_cache": False}, Pins())
            self.chosen = [kernel.choice for _, kernel in sorted(chosen.kernels.items())]
            assert self.taken == self.offered
            return run

        def calls(*args):
            return [op(site, *args) for site in range(self.calls)]

        return torch.compile(calls, backend=backend, fullgraph=True, dynamic=dynamic)
