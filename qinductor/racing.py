"""Race registered ops against the templates, before the graph that holds the call is compiled.

A half is several kernels, and an op may have several results, so each contestant is compiled as a small
graph of its own. It is checked against the templates and timed. The times of built-in ops go into the
autotuner's cache. A user's op may have changed under its name, so its race is always run.
"""

import operator
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from qinductor import _torch, candidates, hardware, lowerings, reporting, trials
from qinductor.candidates import Arguments, Candidate
from qinductor.cuda import cudnn, gemm  # noqa: F401
from qinductor.cuda import halves as _built_in  # noqa: F401  (importing registers them)
from qinductor.ops import halves
from qinductor.options import Options
from qinductor.tiles import Pins

_RUNS, _HELD_CYCLES = 16, 50_000_000


@dataclass(frozen=True)
class _Contestant:
    name: str
    candidate: Candidate | None = None

    def hash_key(self) -> str:
        return self.name


_TEMPLATES = _Contestant("the templates")


class _Wrong(Exception):
    """Holds a contestant and its fault."""


class Race:
    """The referee for one graph."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._timings: dict[Any, dict[_Contestant, float]] = {}

    def winner(self, target: Any, calls: Sequence[Arguments], notes: list[str]) -> Candidate | None:
        name, running = candidates.name_of(target), []
        for candidate in candidates.registered(target):
            refusals = [
                verdict
                for call in calls
                if isinstance(verdict := candidate.verdict(call), str) or not verdict
            ]
            notes += [f"{candidate.name} declined {name}: {why}" for why in refusals if why]
            running += [] if refusals else [_Contestant(candidate.name, candidate)]
        if not running or any(_torch.hint(x.numel()) is None for x in _torch.tensors_in(calls)):
            return None  # a size that depends on data has no value to race at
        problem = repr(
            (_torch.tree_map_only(Tensor, _geometry, [*map(_without_sites, calls)]), lowerings.source_hash())
        )
        while running:
            key = (name, problem, *running)
            try:
                if key not in self._timings:
                    self._timings[key] = self._time(target, calls, problem, running)
            except _Wrong as error:
                wrong, fault = error.args
                reporting.warn(
                    f"{wrong.name} is left out as a candidate for {name}: {fault}",
                    strict=self._options.strict,
                )
                running.remove(wrong)
                continue
            best = min(self._timings[key], key=self._timings[key].__getitem__)
            notes += [f"{other.name} lost {name} to {best.name}" for other in running if other != best]
            return best.candidate
        return None

    def _time(self, target: Any, calls: Sequence[Arguments], problem: str, ops: list[_Contestant]) -> Any:
        measure, running = partial(self._measure, target, calls), [_TEMPLATES, *ops]
        if not all(op.candidate and op.candidate.is_built_in for op in ops):
            return measure(running)
        return _torch.cached_timings(f"qinductor_{candidates.name_of(target)}", problem, running, measure)

    def _measure(self, target: Any, calls: Sequence[Arguments], running: Sequence[_Contestant]) -> Any:
        with _torch.apart_from_this_graph():
            examples = trials.examples(calls)
            runs = {_TEMPLATES: self._compile(target, None, examples)}
            expected = runs[_TEMPLATES]()
            for contestant in running[1:]:
                try:
                    runs[contestant] = self._compile(target, contestant.candidate, examples)
                    actual = runs[contestant]()
                except Exception as error:
                    raise _Wrong(contestant, f"on random arguments it raised {error!r}") from error
                if fault := trials.fault(actual, expected):
                    raise _Wrong(contestant, fault)
            return {contestant: _milliseconds(run, expected[0].device) for contestant, run in runs.items()}

    def _compile(
        self, target: Any, candidate: Candidate | None, calls: Sequence[Arguments]
    ) -> Callable[[], Any]:
        graph, tensors = Graph(), _torch.tensors_in(calls)
        inputs = {id(x): graph.placeholder(f"x{at}") for at, x in enumerate(tensors)}
        results, count = [], _torch.count_results(target)
        for call in _torch.tree_map_only(Tensor, lambda x: inputs[id(x)], calls):
            function = candidate.op if candidate else halves.DEFINITIONS.get(target, target)
            result = graph.call_function(function, (), candidate.takes(call) if candidate else dict(call))
            parts = [graph.call_function(operator.getitem, (result, at)) for at in range(count) if count > 1]
            results += parts or [result]
        graph.output(tuple(results))
        config = {**self._options.inductor, "triton.cudagraphs": False}
        compiled, _ = lowerings.compile_graph(GraphModule({}, graph), tensors, config, Pins())
        return partial(compiled, *tensors)


def _milliseconds(run: Callable[[], Any], device: torch.device) -> float:
    """The GPU is held up until all runs are queued. In a model, too, earlier work hides their launches."""
    if device.type != "cuda":
        return _torch.benchmarker.benchmark(run, device=device)
    with torch.cuda.device(device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_RUNS)]
        _torch.hold_gpu(_HELD_CYCLES)
        for event in events:
            run()
            event.record()
        torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in pairwise(events))


def _without_sites(call: Arguments) -> dict[str, Any]:
    return {name: value for name, value in call.items() if name not in ("site", "sites")}


def _geometry(x: Tensor) -> str:
    return f"{x.dtype} {x.device.type} {[*map(_torch.hint, x.shape)]} {[*map(_torch.hint, x.stride())]}"


def referee(options: Options) -> Race | None:
    """None if the options leave registered ops out. Then nothing is offered."""
    return None if _why_off(options) else Race(options)


def _why_off(options: Options) -> str | None:
    if not options.cuda_ops:
        return "the option `cuda_ops` is off"
    return "a tile is pinned" if options.pins != Pins() else None


def why_no_cuda_ops(
    options: Options, inputs: Sequence[Any], kernels: Iterable[reporting.Kernel]
) -> list[str]:
    """Notes for the report: on the users' ops, and on the CUDA GEMM if the graph has a GEMM on a GPU."""
    off = _why_off(options)
    notes = [f"{op.name} is offered nothing: {off}" for op in candidates.of_users() if off]
    if not any(kernel.op.startswith("scaled_mm") for kernel in kernels):
        return notes
    targets = dict.fromkeys(hardware.target_of(x.device) for x in inputs if isinstance(x, Tensor))
    reasons = (off or gemm.why_unavailable(target) for target in targets if target.is_gpu)
    return notes + [f"the templates and libraries run without CUDA ops: {why}" for why in reasons if why]
