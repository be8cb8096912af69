"""The bare GEMM at FLUX's large shapes: the CUDA kernel against the library and the Triton template.

    python benchmarks/gemm.py

Each kind runs with the tile that the autotuner picks for it, scales by row and by column, and adds a bias.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from harness import machine, print_table, sqnr, sustained

from qinductor import lowerings
from qinductor.lowerings import gemm, select
from qinductor.ops import codes, fused
from qinductor.templates.tiles import Pins

SHAPES = [(4608, 21504, 3072), (4608, 3072, 15360), (4096, 12288, 3072), (4096, 3072, 12288)]
# The start of the candidates' descriptions.
KINDS = {"library": "torch.", "Triton": "triton", "CUDA": "cuda"}
RIVALS = {"FP8": (torch.float8_e4m3fn, "library"), "INT8": (torch.int8, "Triton")}
LEAST_SQNR, WINDOW_MS = 45, 600


def product(x: torch.Tensor, w: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
    return fused.scaled_mm(x, w, list(operands), "rescale(t0, t1, t2, t3)", torch.bfloat16, True, 0)


def operands_of(m: int, n: int, k: int, dtype: torch.dtype) -> list[torch.Tensor]:
    (x, x_scales), (w, w_scales) = (
        codes.quantize(torch.randn(rows, k, device="cuda") * k**-0.25, dtype, codes.QuantSpec.filling(dtype))
        for rows in (m, n)
    )
    return [x, w, x_scales, w_scales[:, 0], torch.randn(n, device="cuda", dtype=torch.bfloat16)]


def contender(start: str, operands: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
    def of_one_kind(name: str, recipe: str, candidates: dict[str, Any], *rest: Any) -> Any:
        own = {description: make for description, make in candidates.items() if description.startswith(start)}
        if not own:
            raise SystemExit(f"No `{start}` kernel is offered.")
        return select.select(name, recipe, own, *rest)

    def backend(gm: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        run, chosen = lowerings.compile_graph(gm, inputs, {"fx_graph_cache": False}, Pins())
        print(f"{operands[0].dtype} {chosen.kernels[0].shape}: {chosen.kernels[0].choice}", file=sys.stderr)
        return run

    run = partial(torch.compile(product, backend=backend, dynamic=False), *operands)
    with mock.patch.multiple(gemm, select=of_one_kind, _OUTRUN_BY_CUDA=(), SPARE_BYTES=1 << 40):
        if not (decibels := sqnr(run(), product(*operands))) > LEAST_SQNR:
            raise SystemExit(f"The `{start}` kernel is wrong: {decibels:.1f} dB")
    return run


def steady_microseconds(run: Callable[[], torch.Tensor]) -> float:
    """The card's clock swings by several percent for some tenths of a second after the load changes."""
    calls = round(WINDOW_MS / sustained(run, warmup=5, repeats=20)["median"])
    return sustained(run, warmup=calls // 3, repeats=calls)["median"] * 1000


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="in each, every kind has a turn")
    args = parser.parse_args()
    rows = []
    for name, (dtype, rival) in RIVALS.items():
        for m, n, k in SHAPES:
            torch.compiler.reset()
            operands = operands_of(m, n, k, dtype)
            runs = {kind: contender(start, operands) for kind, start in KINDS.items()}
            rounds = [[*map(steady_microseconds, runs.values())] for _ in range(args.rounds)]
            times = dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
            cells = [f"{time:.0f}" for time in (*times.values(), 2e-6 * m * n * k / times["CUDA"])]
            rows.append([name, f"{m} × {n} × {k}", *cells, f"{times[rival] / times['CUDA']:.3f} × {rival}"])
    print(machine())
    print_table(["", "M × N × K", *(f"{kind}, µs" for kind in KINDS), "CUDA, TFLOP/s", "Speed"], rows)


if __name__ == "__main__":
    main()
