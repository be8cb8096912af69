"""Time the GEMM of codes on each candidate tile, for someone who wants to pin one."""

import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from qinductor import hardware, layouts, reporting
from qinductor.autotune import timer
from qinductor.autotune.selector import compile_calls
from qinductor.layouts.weight import QuantizedWeight
from qinductor.ops import check, fused
from qinductor.ops.registry import Arguments
from qinductor.options import Options
from qinductor.reporting import QinductorError
from qinductor.templates import gemm
from qinductor.templates.tiles import Pin, Pins, Tile

Shape = tuple[int, int, int]  # M, N and K

# The worst row of a right result is above 45 dB: it differs by bfloat16's rounding and by short FP8 sums.
_LEAST_DECIBELS = 35
_SETTINGS = {"recipe": "rescale(t0, t1, t2, t3)", "fast_accum": True, "site": 0}
_CALLS_A_REPLAY = 10


@dataclass
class Timing:
    tile: Tile | None  # None stands for the autotuner's own choice, which may be a library's GEMM
    microseconds: list[float] = field(default_factory=list)  # by shape
    fault: str | None = None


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
        scheme = target.resolve(self.scheme)
        layout = layouts.named("int8" if scheme == "none" else scheme).fitted(1, target, rotate=False)
        if why := target.why_no_triton_gemm(layout.codes.dtype):
            raise QinductorError(f"qinductor: there is no tile to tune: {why}")
        return layout

    def rank(self, device: torch.device, own: Sequence[Tile] = ()) -> list[Timing]:
        """Try the user's ``own`` tiles and the usual ones on every shape. The fastest in sum comes first."""
        require_gpu(device)
        layout, target = self.layout(device), hardware.target_of(device)
        problems = [gemm.Problem(*shape, torch.bfloat16) for shape in self.shapes]
        usual = (found.tile for problem in problems for found in gemm.candidates(target, problem, Pin()))
        timings = [Timing(tile) for tile in dict.fromkeys([*own, *usual, None])]
        with torch.inference_mode(False), torch.no_grad():
            for problem in problems:
                x, w, rows, columns, bias = _operands(problem, layout, self.scalar_scale, device)
                expected = fused.scaled_mm(x, w, [rows, columns, bias], dtype=torch.float32, **_SETTINGS)
                # Each tile has a result of its own, so none passes on memory that an earlier one filled.
                for factor, timing in enumerate(timings, 1):
                    operands = [rows * factor, columns, bias * factor]
                    call = {"x": x, "w": w, "operands": operands, "dtype": torch.bfloat16, **_SETTINGS}
                    timing.fault = timing.fault or self._try(timing, problem, call, expected * factor)
        return sorted(timings, key=lambda timing: math.inf if timing.fault else sum(timing.microseconds))

    def _try(self, timing: Timing, problem: gemm.Problem, call: Arguments, expected: Tensor) -> str | None:
        """Add the time for one problem, or return why it has none."""
        tile, device = timing.tile, expected.device
        if tile and (why := gemm.why_impossible(hardware.target_of(device), problem, tile)):
            return f"impossible: {why}"
        try:
            run = compile_calls(fused.scaled_mm, None, [call], Options(pins=Pins.read({}, tile)))
            (actual,) = run()
        except Exception as error:  # whatever Triton makes of a tile that the estimates let pass
            return f"failed: {type(error).__name__}: {textwrap.shorten(str(error), 160)}"
        if fault := check.fault([actual.float()], [expected], _LEAST_DECIBELS, by_row=True):
            return f"wrong at {problem.m} x {problem.n} x {problem.k}: {fault}"
        replay = timer.milliseconds(_captured(run, device), device, self.warmup, self.iterations)
        timing.microseconds.append(replay * 1000 / _CALLS_A_REPLAY)
        return None

    def table(self, timings: Sequence[Timing]) -> str:
        header = ["rank", "tile", *("{}x{}x{}, us".format(*shape) for shape in self.shapes), "result"]
        rows: list[list[Any]] = []
        for rank, timing in enumerate(timings, 1):
            fault = timing.fault
            times = [""] * len(self.shapes) if fault else [f"{t:.1f}" for t in timing.microseconds]
            rows.append(["" if fault else rank, timing.tile or "no pin", *times, fault or "right"])
        return reporting.table(header, rows)

    def advice(self, timings: Sequence[Timing], device: torch.device) -> str:
        """Lines for an environment file that pin the best tile."""
        tile = winner(timings)
        lines = ["# To pin the best tile for every GEMM:", *Pin.of(tile, "QINDUCTOR_").lines()]
        if self.layout(device).codes.dtype == torch.int8:
            lines += ["# Or for INT8 alone, unless INT8_TRITON_AUTOTUNE is 1:"]
            lines += Pin.of(tile, "INT8_TRITON_").lines()
        if timings[0].tile is None:
            lines += [
                "# No pin was faster still: the autotuner then picks for each shape, and among libraries."
            ]
        return "\n".join(lines)


def require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise QinductorError("qinductor: tiles are tuned on a GPU, and there is none")


def winner(timings: Sequence[Timing]) -> Tile:
    for timing in timings:
        if timing.tile and not timing.fault:
            return timing.tile
    raise QinductorError("qinductor: no tile gave a right result on every shape")


def _operands(
    problem: gemm.Problem, layout: layouts.Layout, scalar_scale: bool, device: torch.device
) -> tuple[Tensor, ...]:
    """Codes of normal noise, which take as long as real ones, then their scales and a bias."""
    generator, parts = torch.Generator(device).manual_seed(0), []
    for rows, per_tensor in ((problem.m, False), (problem.n, scalar_scale)):
        noise = torch.randn(rows, problem.k, generator=generator, device=device)
        parts.append(QuantizedWeight.of(noise, replace(layout, per_tensor=per_tensor), device).parts)
    x, w = parts
    bias = torch.randn(problem.n, generator=generator, device=device).bfloat16()
    return x["codes"], w["codes"], x["scales"][:, None], w["scales"], bias


def _captured(call: Callable[[], Any], device: torch.device) -> Callable[[], None]:
    """Several calls as a CUDA graph. Without one, Python would be timed instead of a small GEMM."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_CALLS_A_REPLAY):
            call()
    return graph.replay
