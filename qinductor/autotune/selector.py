"""Decide which op runs a call, before the graph that holds the call is compiled.

A built-in op rounds otherwise than the templates, so it is never timed: it runs whatever it accepts. A
user's op is checked and timed against what would run without it. A block op is several kernels, and an op
may have several results, so each candidate is compiled as a small graph of its own.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule

from qinductor import _torch, hardware, lowerings, reporting
from qinductor.autotune import timer
from qinductor.cuda import cudnn  # noqa: F401
from qinductor.cuda.sm90 import block_ops as _built_in  # noqa: F401  (importing registers them)
from qinductor.cuda.sm90 import gemm
from qinductor.ops import block_ops, check, fused, registry
from qinductor.ops.registry import Arguments, Candidate
from qinductor.options import Options
from qinductor.templates.tiles import Pins


class Autotuner:
    """The selector for one graph. Where it takes a candidate, None stands for the templates."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._timings: dict[Any, dict[Candidate | None, float]] = {}

    def winner(self, target: Any, calls: Sequence[Arguments], notes: list[str]) -> Candidate | None:
        if any(_torch.hint(x.numel()) is None for x in _torch.tensors_in(calls)):
            return None  # a size that depends on data can be neither compared nor timed at
        name, accepting = registry.name_of(target), []
        for candidate in registry.registered(target):
            refusals = [
                verdict
                for call in calls
                if isinstance(verdict := candidate.verdict(call), str) or not verdict
            ]
            notes += [f"{candidate.name} declined {name}: {why}" for why in refusals if why]
            accepting += [] if refusals else [candidate]
        own = next((op for op in accepting if op.is_built_in), None)
        users = [op for op in accepting if not op.is_built_in]
        if not users:
            return own
        siteless = [{**call, "site": None, "sites": None} for call in calls]
        key = (repr(_torch.tree_map_only(Tensor, _geometry, siteless)), own, *users)
        if key not in self._timings:
            self._timings[key] = self._measure(target, calls, own, users)
        times = self._timings[key]
        best = min(times, key=times.__getitem__, default=own)
        to = best.name if best else "the templates"
        notes += [f"{op.name} lost {name} to {to}" for op in users if op in times and op is not best]
        return best

    def _measure(
        self, target: Any, calls: Sequence[Arguments], own: Candidate | None, users: Sequence[Candidate]
    ) -> dict[Candidate | None, float]:
        """The times of ``own`` and of the users' ops that agree with it. Empty if none does."""
        with _torch.apart_from_this_graph():
            examples = check.examples(calls)
            runs = {own: compile_calls(target, own, examples, self._options)}
            expected = runs[own]()
            for op in users:
                try:
                    run = compile_calls(target, op, examples, self._options)
                    fault = check.fault(run(), expected)
                except Exception as error:
                    fault = f"on random arguments it raised {error!r}"
                if fault:
                    message = f"{op.name} is left out as a candidate for {registry.name_of(target)}: {fault}"
                    reporting.warn(message, strict=self._options.strict)
                else:
                    runs[op] = run
            device = expected[0].device
            return {op: timer.milliseconds(run, device) for op, run in runs.items() if len(runs) > 1}


def compile_calls(
    target: Any, candidate: Candidate | None, calls: Sequence[Arguments], options: Options
) -> Callable[[], Any]:
    """Calls of an op, on real tensors, as a graph of their own. It returns all their results."""
    graph, tensors = Graph(), _torch.tensors_in(calls)
    inputs = {id(x): graph.placeholder(f"x{at}") for at, x in enumerate(tensors)}
    function = candidate.op if candidate else block_ops.DEFINITIONS.get(target, target)
    results, count = [], _torch.count_results(target)
    for call in _torch.tree_map_only(Tensor, lambda x: inputs[id(x)], calls):
        result = graph.call_function(function, (), candidate.takes(call) if candidate else dict(call))
        parts = [graph.call_function(operator.getitem, (result, at)) for at in range(count) if count > 1]
        results += parts or [result]
    graph.output(tuple(results))
    config = {**options.inductor, "triton.cudagraphs": False}
    compiled, _ = lowerings.compile_graph(GraphModule({}, graph), tensors, config, options.pins)
    return partial(compiled, *tensors)


def _geometry(x: Tensor) -> str:
    return f"{x.dtype} {x.device.type} {[*map(_torch.hint, x.shape)]} {[*map(_torch.hint, x.stride())]}"


def selector(options: Options) -> Autotuner | None:
    """None if the options leave registered ops out. Then nothing is offered."""
    return None if _why_off(options) else Autotuner(options)


def _why_off(options: Options) -> str | None:
    if not options.cuda_ops:
        return "the option `cuda_ops` is off"
    return "a tile is pinned" if options.pins != Pins() else None


def why_no_cuda_ops(options: Options, inputs: Sequence[Any], graph: Graph) -> list[str]:
    """Notes for the report: on the users' ops, and on the CUDA GEMM if the graph has a GEMM on a GPU."""
    off = _why_off(options)
    notes = [f"{op.name} is offered nothing: {off}" for op in registry.of_users() if off]
    if not graph.find_nodes(op="call_function", target=fused.scaled_mm):
        return notes
    targets = dict.fromkeys(hardware.target_of(x.device) for x in inputs if isinstance(x, Tensor))
    reasons = (off or gemm.why_unavailable(target) for target in targets if target.is_gpu)
    return notes + [f"the templates and libraries run without CUDA ops: {why}" for why in reasons if why]
