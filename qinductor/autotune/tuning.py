"""Time the GEMM of codes on each candidate tile, for someone who wants to pin one."""

import math
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch, hardware, layouts, lowerings, reporting
from qinductor.ops import fused
from qinductor.reporting import QinductorError
from qinductor.templates import gemm
from qinductor.templates.tiles import Pin, Pins, Tile

Shape = tuple[int, int, int]  # M, N and K

# The worst row of a right result is above 45 dB: it differs by bfloat16's rounding and by short FP8 sums.
_LEAST_DECIBELS = 35
_RECIPE = "rescale(t0, t1, t2, t3)"
_CALLS_A_REPLAY = 10


@dataclass
class Trial:
    tile: Tile | None  # None stands for the autotuner's own choice, which may be a library's GEMM
    microseconds: list[float] = field(default_factory=list)  # by shape
    fault: str | None = None

    @property
    def total(self) -> float:
        return math.inf if self.fault else sum(self.microseconds)


@dataclass(frozen=True)
class Tuner:
    shapes: Sequence[Shape]
    scheme: str = "auto"
    scalar_scale: bool = False
    warmup: int = 10
    iterations: int = 50

    def __post_init__(self) -> None:
        if self.warmup < 0 or self.iterations < 1 or min(map(min, self.shapes)) < 1:
            raise ValueError("qinductor: sizes and iterations must be 1 or more, and the warm-up 0 or more")

    def layout(self, device: torch.device) -> layouts.Layout:
        """Raises ``QinductorError`` if the device has no Triton GEMM of the scheme."""
        target = hardware.target_of(device)
        if not target.is_gpu and _torch.inductor_config.cpu_backend != "triton":
            raise QinductorError("qinductor: tiles are tuned on a GPU, and there is none")
        scheme = target.resolve(self.scheme)
        layout = layouts.named("int8" if scheme == "none" else scheme).fitted(1, target, rotate=False)
        if why := target.why_no_triton_gemm(layout.codes.dtype):
            raise QinductorError(f"qinductor: there is no tile to tune: {why}")
        return layout

    def rank(self, device: torch.device, own: Sequence[Tile] = ()) -> list[Trial]:
        """Try the user's ``own`` tiles and the usual ones on every shape. The fastest in sum comes first."""
        layout, target = self.layout(device), hardware.target_of(device)
        problems = [gemm.Problem(*shape, torch.bfloat16) for shape in self.shapes]
        usual = (found.tile for problem in problems for found in gemm.candidates(target, problem, Pin()))
        trials = [Trial(tile) for tile in dict.fromkeys([*own, *usual, None])]
        with torch.inference_mode(False), torch.no_grad():
            for problem in problems:
                x, w, rows, *rest = _operands(problem, layout, self.scalar_scale, device)
                expected = fused.scaled_mm(x, w, [rows, *rest], _RECIPE, torch.float32, True, 0)
                # Each trial has a result of its own, so none passes on memory that an earlier one filled.
                for factor, trial in enumerate(trials, 1):
                    arguments = (x, w, rows * factor, rest[0], rest[1] * factor)
                    trial.fault = trial.fault or self._try(trial, problem, arguments, expected * factor)
        return sorted(trials, key=lambda trial: trial.total)

    def _try(self, trial: Trial, problem: gemm.Problem, arguments: Any, expected: Tensor) -> str | None:
        """Add the time for one problem to the trial, or return why it has none."""
        pin = Pin.of(trial.tile) if trial.tile else Pin()
        try:
            gemm.candidates(hardware.target_of(expected.device), problem, pin)
        except QinductorError as impossible:
            return "impossible: " + str(impossible).rpartition(": ")[2]
        run = _compile(pin)
        try:
            actual = run(*arguments)
        except Exception as error:  # whatever Triton makes of a tile that the estimates let pass
            return f"failed: {type(error).__name__}: {textwrap.shorten(str(error), 160)}"
        noise = (actual - expected).square().sum(1) / expected.square().sum(1)
        if not (decibels := -10 * noise.max().log10().item()) > _LEAST_DECIBELS:
            return f"wrong result at {problem.m} x {problem.n} x {problem.k}: {decibels:.0f} dB"
        times = _times(lambda: run(*arguments), expected.device, self.warmup + self.iterations)
        trial.microseconds.append(statistics.median([*times][self.warmup :]))
        return None

    def table(self, trials: Sequence[Trial]) -> str:
        header = ["rank", "tile", *("{}x{}x{}, us".format(*shape) for shape in self.shapes), "result"]
        rows = []
        for rank, trial in enumerate(trials, 1):
            times = ["" if trial.fault else f"{t:.1f}" for t in trial.microseconds]
            times += [""] * (len(self.shapes) - len(times))
            rows.append(["" if trial.fault else rank, trial.tile or "no pin", *times, trial.fault or "right"])
        return reporting.table(header, rows)

    def advice(self, trials: Sequence[Trial], device: torch.device) -> str:
        """Lines for an environment file that pin the best tile."""
        tile = winner(trials)
        lines = ["# To pin the best tile for every GEMM:", *Pin.of(tile, "QINDUCTOR_").lines()]
        if self.layout(device).codes.dtype == torch.int8:
            lines += ["# Or for INT8 alone, unless INT8_TRITON_AUTOTUNE is 1:"]
            lines += Pin.of(tile, "INT8_TRITON_").lines()
        if trials[0].tile is None:
            lines += [
                "# No pin was faster still: the autotuner then picks for each shape, and among libraries."
            ]
        return "\n".join(lines)


def winner(trials: Sequence[Trial]) -> Tile:
    for trial in trials:
        if trial.tile and not trial.fault:
            return trial.tile
    raise QinductorError("qinductor: no tile gave a right result on every shape")


def _operands(
    problem: gemm.Problem, layout: layouts.Layout, scalar_scale: bool, device: torch.device
) -> tuple[Tensor, ...]:
    """Codes of normal noise, which take as long as real ones, then their scales and a bias."""
    generator, parts = torch.Generator(device).manual_seed(0), []
    for rows, per_tensor in ((problem.m, False), (problem.n, scalar_scale)):
        parts.append(layout.empty(rows, problem.k, device))
        noise = torch.randn(rows, problem.k, generator=generator, device=device)
        replace(layout, per_tensor=per_tensor).quantize([noise], parts[-1])
    x, w = parts
    bias = torch.randn(problem.n, generator=generator, device=device).bfloat16()
    return x["codes"], w["codes"], x["scales"][:, None], w["scales"], bias


def _compile(pin: Pin) -> Callable[..., Tensor]:
    def call(x: Tensor, w: Tensor, *operands: Tensor) -> Tensor:
        return fused.scaled_mm(x, w, list(operands), _RECIPE, torch.bfloat16, True, 0)

    def backend(gm: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        return lowerings.compile_graph(gm, inputs, {"triton.cudagraphs": False}, Pins(pin, pin))[0]

    return torch.compile(_torch.with_own_cache(call), backend=backend, dynamic=False, fullgraph=True)


def _times(call: Callable[[], Any], device: torch.device, count: int) -> Iterator[float]:
    """Microseconds a call. A GPU replays a CUDA graph, or Python would be timed instead of a small GEMM."""
    if device.type == "cpu":
        for _ in range(count):
            start = time.perf_counter()
            call()
            yield (time.perf_counter() - start) * 1e6
        return
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(_CALLS_A_REPLAY):
                call()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
    yield from (a.elapsed_time(b) * 1000 / _CALLS_A_REPLAY for a, b in pairwise(events))
