"""FLUX.1-dev at three resolutions in turn: what each new one costs, and what dynamic shapes cost a step.

python benchmarks/resolutions.py [--scheme int8] [--layers 4 8]
"""

import argparse
import time
from functools import partial
from typing import Any
from unittest import mock

import torch
from flux import LEAST_SQNR, build
from harness import machine, print_table, sqnr, sustained
from torch._inductor.select_algorithm import AlgorithmSelectorCache

import qinductor

RESOLUTIONS = [(1024, 1024), (832, 1216), (1152, 1280)]


def at_resolution(inputs: dict[str, Any], height: int, width: int) -> dict[str, Any]:
    grid = torch.cartesian_prod(torch.arange(1), torch.arange(height // 16), torch.arange(width // 16))
    like = inputs["hidden_states"]
    return inputs | {"hidden_states": like.new_empty(1, len(grid), 64).normal_(), "img_ids": grid.to(like)}


def first_call(model: Any, inputs: dict[str, Any], expected: torch.Tensor) -> list[object]:
    """Its seconds, and the graphs and tunings that it adds."""
    graphs, tune = qinductor.report().graphs, AlgorithmSelectorCache.__call__
    with mock.patch.object(AlgorithmSelectorCache, "__call__", autospec=True, side_effect=tune) as tunings:
        start = time.perf_counter()
        decibels = sqnr(model(**inputs).sample, expected)
    if not decibels > LEAST_SQNR:
        raise SystemExit(f"The step is wrong: {decibels:.1f} dB")
    return [f"{time.perf_counter() - start:.1f}", qinductor.report().graphs - graphs, tunings.call_count]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--scheme", default="fp8", choices=("fp8", "int8"))
    parser.add_argument("--layers", nargs=2, type=int, default=[19, 38], metavar=("DOUBLE", "SINGLE"))
    args = parser.parse_args()
    model, inputs = build(args.layers)
    calls = [at_resolution(inputs, *resolution) for resolution in RESOLUTIONS]
    expected = [model(**call).sample for call in calls]
    model.compile_repeated_blocks(backend="qinductor", options={"scheme": args.scheme, "strict": True})

    def step(call: dict[str, Any]) -> float:
        return sustained(partial(model, **call), warmup=10, repeats=30)["median"]

    firsts = [first_call(model, *case) for case in zip(calls, expected, strict=True)]
    dynamic = [step(call) for call in calls]
    rows = []
    for resolution, call, output, first, slower in zip(
        RESOLUTIONS, calls, expected, firsts, dynamic, strict=True
    ):
        torch.compiler.reset()
        first_call(model, call, output)
        static = step(call)
        size = "{} × {}".format(*resolution)
        rows.append([size, *first, f"{slower:.1f}", f"{static:.1f}", f"{slower / static - 1:+.1%}"])
    print(machine("diffusers"))
    print_table(["", "First call, s", "Graphs", "Tunings", "Dynamic, ms", "Static, ms", "Cost"], rows)


if __name__ == "__main__":
    main()
