"""The act-mul functions against a copy, and against the same arithmetic under stock Inductor.

python benchmarks/act_mul.py
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import machine, microseconds, print_table
from torch.utils._pytree import tree_leaves

from qinductor import ops

LARGE = (8192, 14336)


def silu_mul(x: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, -1)
    return F.silu(a) * b


def fp8_groups(x: torch.Tensor) -> Any:
    groups = silu_mul(x.float()).unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (groups * scales.reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scales[..., 0]


def mxfp4(x: torch.Tensor) -> Any:
    groups = silu_mul(x.float()).unflatten(-1, (-1, 32))
    largest = groups.abs().amax(-1, keepdim=True)
    scales = (((largest.view(torch.int32) + 0x200000) >> 23) - 2).clamp(min=0)
    size = groups.abs() * ((254 - scales) << 23).view(torch.float32)
    index = torch.where(
        size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    )
    codes = (
        index.clamp(max=7).to(torch.uint8) | (groups.view(torch.int32) < 0).to(torch.uint8) << 3
    ).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales[..., 0].to(torch.uint8)


# The function, and the same in plain torch.
FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "silu-mul": (ops.fused_silu_mul, silu_mul),
    "FP8, groups of 128": (
        partial(ops.act_mul_and_fp8_group_quant, activation="silu", group_size=128),
        fp8_groups,
    ),
    "MXFP4": (partial(ops.act_mul_and_mxfp4_quant, activation="silu"), mxfp4),
}


def check(actual: Any, expected: Any) -> None:
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if got.dtype.itemsize > 1:
            torch.testing.assert_close(got, want)
        elif (got.view(torch.uint8) != want.view(torch.uint8)).float().mean() > 0.005:
            raise SystemExit("The codes are wrong.")


def compare(name: str, x: torch.Tensor, calls_a_graph: int, *backends: str) -> list[float]:
    """Microseconds of the function, called eagerly, and of the plain arithmetic under each backend."""
    ours, plain = FUNCTIONS[name]
    torch.compiler.reset()
    runs = [ours, *(torch.compile(plain, backend=backend, dynamic=False) for backend in backends)]
    expected = plain(x)
    for run in runs:
        check(run(x), expected)
    return [microseconds(partial(run, x), calls_a_graph) for run in runs]


def large() -> None:
    x = torch.randn(LARGE[0], 2 * LARGE[1], device="cuda", dtype=torch.bfloat16)
    copy = 2 * x.nbytes / microseconds(partial(torch.empty_like(x).copy_, x), 5)
    table = []
    for name, (function, _) in FUNCTIONS.items():
        ours, stock, *recognised = compare(name, x, 5, "inductor", *["qinductor"] * (name != "silu-mul"))
        rate = (x.nbytes + sum(y.nbytes for y in tree_leaves(function(x)))) / ours
        times = [f"{ours:.1f}", f"{rate / copy:.1%}", f"{stock:.1f}", f"{stock / ours:.2f}"]
        table.append([name, *times, "".join(f"{time:.1f}" for time in recognised)])
    print(f"{tuple(x.shape)} bfloat16; a copy moves {copy / 1e6:.2f} TB/s; {machine()}")
    print_table(
        ["", "µs", "Of copy bandwidth", "Inductor, µs", "Speed-up", "Plain torch, recognised, µs"], table
    )


def small(rows: list[int], widths: list[int]) -> None:
    table = []
    for count, half in itertools.product(rows, widths):
        x = torch.randn(count, 2 * half, device="cuda", dtype=torch.bfloat16)
        table.append(
            [
                count,
                half,
                *("{:.1f} / {:.1f}".format(*compare(name, x, 50, "inductor")) for name in FUNCTIONS),
            ]
        )
    print("µs of qinductor / of stock Inductor")
    print_table(["Rows", "Half-width", *FUNCTIONS], table)
    ops.fused_silu_mul(x)
    start = time.perf_counter()
    for _ in range(1000):
        ops.fused_silu_mul(x)
    print(
        f"Outside a CUDA graph, an eager call takes {(time.perf_counter() - start) * 1000:.0f} µs of the CPU."
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 128], help="of the small shapes")
    parser.add_argument("--half-widths", type=int, nargs="+", default=[384, 512], help="their half-widths")
    args = parser.parse_args()
    large()
    if args.rows:
        small(args.rows, args.half_widths)


if __name__ == "__main__":
    main()
