"""Race registered ops against the templates, before the graph that holds the call is compiled.

A half is several kernels, and an op may have several results, so each contestant is compiled as a small
graph of its own. It is checked against the templates and timed. The times go into the autotuner's cache.
"""

import math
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

from qinductor import _torch, candidates, hardware, lowerings, reporting
from qinductor.candidates import Arguments, Candidate
from qinductor.cuda import gemm
from qinductor.cuda import halves as _built_in  # noqa: F401  (importing registers them)
from qinductor.ops import halves
from qinductor.options import Options
from qinductor.tiles import Pins

# Two right results differ at most by two independent roundings to FP8, which leave 28 dB.
_LEAST_DECIBELS = 20
_RUNS, _HELD_CYCLES = 16, 50_000_000


@dataclass(frozen=True)
class _Contestant:
    name: str
    candidate: Candidate | None = None

    def hash_key(self) -> str:
        return self.name


_TEMPLATES = _Contestant("the templates")


class _Wrong(Exception):
    """Holds a contestant and its fault. No time is cached, so a mended op is tried anew."""


class Race:
    """The referee for one graph."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._timings: dict[Any, dict[_Contestant, float]] = {}

    def winner(self, target: Any, calls: Sequence[Arguments], notes: list[str]) -> Candidate | None:
        if _why_off(self._options):
            return None
        name, running = target.name().removeprefix("qinductor::"), []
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
                    measure = partial(self._measure, target, calls)
                    self._timings[key] = _torch.cached_timings(
                        f"qinductor_{name}", problem, [_TEMPLATES, *running], measure
                    )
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

    def _measure(self, target: Any, calls: Sequence[Arguments], running: Sequence[_Contestant]) -> Any:
        with _torch.apart_from_this_graph():
            generator = torch.Generator(_torch.tensors_in(calls)[0].device).manual_seed(0)
            examples = _torch.tree_map_only(
                Tensor, partial(_example, generator=generator), [*map(dict, calls)]
            )
            runs = {
                contestant: self._compile(target, contestant.candidate, examples) for contestant in running
            }
            expected = runs[_TEMPLATES]()
            for contestant in running[1:]:
                if fault := _fault(runs[contestant](), expected):
                    raise _Wrong(contestant, fault)
            return {contestant: _milliseconds(run, generator.device) for contestant, run in runs.items()}

    def _compile(
        self, target: Any, candidate: Candidate | None, calls: Sequence[Arguments]
    ) -> Callable[[], Any]:
        graph, tensors = Graph(), _torch.tensors_in(calls)
        inputs = {id(x): graph.placeholder(f"x{at}") for at, x in enumerate(tensors)}
        results = []
        for call in _torch.tree_map_only(Tensor, lambda x: inputs[id(x)], calls):
            function = candidate.op if candidate else halves.DEFINITIONS.get(target, target)
            result = graph.call_function(function, (), candidate.takes(call) if candidate else dict(call))
            count = _torch.count_results(candidate.op if candidate else target)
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


def _example(like: Tensor, generator: torch.Generator) -> Tensor:
    """Noise. Most float32 operands are scales, and these bring a product of such codes to about 1."""
    sizes, strides = [*map(_torch.hint, like.shape)], [*map(_torch.hint, like.stride())]
    length = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    noise = torch.randn(length, generator=generator, device=like.device, dtype=torch.bfloat16)
    if like.dtype == torch.float32:
        noise = (1 + noise.abs() / 2) * 2**-9
    elif like.dtype.itemsize == 1:
        noise = (32 * noise).clamp(-127 * like.dtype.is_signed, 127)
    return noise.to(like.dtype).as_strided(sizes, strides)


def _fault(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    given, wanted = ([(tuple(x.shape), x.dtype, x.device) for x in results] for results in (actual, expected))
    if given != wanted:
        return f"it returns {given}, not {wanted}"
    for result, right in zip(actual, expected, strict=True):
        known = right.float().isfinite()
        signal, noise = (
            x.where(known, 0).norm().item() for x in (right.float(), result.float() - right.float())
        )
        if not noise <= signal * 10 ** (-_LEAST_DECIBELS / 20):
            return f"its result differs from the templates' by {noise / (signal or math.nan):.0%}"
    return None


def _why_off(options: Options) -> str | None:
    if not options.cuda_ops:
        return "the option `cuda_ops` is off"
    return "a tile is pinned" if options.pins != Pins() else None


def why_no_cuda_ops(
    options: Options, inputs: Sequence[Any], kernels: Iterable[reporting.Kernel]
) -> list[str]:
    """Notes for the report of a graph that has a GEMM on a GPU."""
    if not any(kernel.op.startswith("scaled_mm") for kernel in kernels):
        return []
    targets = dict.fromkeys(hardware.target_of(x.device) for x in inputs if isinstance(x, Tensor))
    reasons = (_why_off(options) or gemm.why_unavailable(target) for target in targets if target.is_gpu)
    return [f"the templates and libraries run without CUDA ops: {why}" for why in reasons if why]
