"""Runs of FLUX.1-dev in FP8 with random weights: exact attention against FP8, spike and the step cache.

python benchmarks/spike.py [--pixels 1024 2048] [--passes] [--json results.json]

Every run has the same input at each step, so the decibels show the kernels' error and nothing of the cache's.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from flux import BLOCKS, LEAST_SQNR, TEXT_TOKENS, build
from harness import back_to_back, kernel_times, machine, print_table, sqnr

import qinductor
from qinductor.lowerings import heads

# The value of `attention`, and whether a schedule with the defaults runs.
CONTENDERS = {
    "exact": ("exact", False),
    "fp8": ("fp8", False),
    "spike and cache": ("exact", True),
    "fp8, spike and cache": ("fp8", True),
}
BY_PASSES = ", by passes"  # a variant whose GEMMs write only floats
Step = Callable[[int], torch.Tensor]


def settings_of(name: str) -> tuple[str, bool]:
    return CONTENDERS[name.removesuffix(BY_PASSES)]


def contender(model: Any, inputs: dict[str, Any], name: str, steps: int) -> Step:
    (attention, scheduled), fused = settings_of(name), name in CONTENDERS
    blocks = [block for group in BLOCKS.values() for block in getattr(model, group)]
    # Inductor's cache cannot tell that variant from its contender.
    options = {"scheme": "fp8", "attention": attention, "strict": True, "fx_graph_cache": fused}
    forwards = [
        torch.compile(type(block).forward.__get__(block), backend="qinductor", dynamic=False, options=options)
        for block in blocks
    ]
    schedule = qinductor.SpikeSchedule()

    def step(index: int) -> torch.Tensor:
        for block, forward in zip(blocks, forwards, strict=True):
            block.forward = forward
        if index == 0:
            schedule.start(steps)
        with schedule.step(index, text_tokens=(TEXT_TOKENS, 0)) if scheduled else nullcontext():
            return model(**inputs).sample

    return step


def prepare(pixels: int, args: argparse.Namespace) -> Iterator[tuple[str, Step, dict[str, Any]]]:
    """Compiles each contender, and checks a step of each kind."""
    model, inputs = build(args.layers, pixels // 16)
    if args.in_place:
        qinductor.quantize_(model, scheme="fp8")
    expected, late = model(**inputs).sample, -(-args.steps // 2)
    for name in args.only:
        step, start = contender(model, inputs, name, args.steps), time.perf_counter()
        with nullcontext() if name in CONTENDERS else mock.patch.object(heads, "fuse_into_gemms"):
            outputs = [step(0)]
        torch.cuda.synchronize()
        result: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
        outputs += [step(late), step(late + 1)]
        result["sqnr_db"] = [sqnr(output, expected) for output in outputs]
        if not min(result["sqnr_db"]) > LEAST_SQNR:
            raise SystemExit(f"{name} is wrong: {result['sqnr_db']}")
        yield name, step, result


def measure(prepared: list[tuple[str, Step, dict[str, Any]]], steps: int, rounds: int) -> dict[str, Any]:
    """The contenders take turns, after a warm-up that brings the card to its power limit."""
    back_to_back(prepared[0][1], 4)
    for _ in range(rounds):
        for _, step, result in prepared:
            torch.cuda.reset_peak_memory_stats()
            result.setdefault("runs_ms", []).append(back_to_back(step, steps))
            result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
    for name, step, result in prepared:
        indices = (-(-steps // 2), -(-steps // 2) + 1) if settings_of(name)[1] else (0,)
        result["kernels"] = [kernel_times(lambda step=step, index=index: step(index)) for index in indices]
    return {name: result for name, _, result in prepared}


def summarise(results: dict[int, dict[str, Any]]) -> None:
    rows = []
    for pixels, contenders in results.items():
        means = {name: statistics.mean(map(statistics.mean, r["runs_ms"])) for name, r in contenders.items()}
        for name, result in contenders.items():
            run = result["runs_ms"][-1]
            late = -(-len(run) // 2)
            kinds = (run[:late], run[late::2], run[late + 1 :: 2]) if settings_of(name)[1] else (run,)
            rows.append([
                f"{pixels} × {pixels}",
                name,
                f"{means[name]:.1f}",
                f"{means['exact'] / means[name]:.3f}",
                " / ".join(f"{statistics.median(kind):.1f}" for kind in kinds),
                f"{min(result['sqnr_db']):.1f}",
                f"{result['peak_gib']:.1f}",
            ])  # fmt: skip
    print(machine("diffusers"))
    print_table(
        ["", "", "Mean step, ms", "Speed", "Dense / sparse / reusing, ms", "Model, dB", "Peak, GiB"], rows
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pixels", nargs="+", type=int, default=[1024, 2048])
    parser.add_argument(
        "--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="CONTENDER"
    )
    parser.add_argument("--passes", action="store_true", help="also run each without the GEMM's epilogue")
    parser.add_argument("--in-place", action="store_true", help="call quantize_ first, for the reference too")
    parser.add_argument("--layers", nargs=2, type=int, default=[19, 38], metavar=("DOUBLE", "SINGLE"))
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", type=Path, help="write every step's time and the kernel profiles here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device with FP8 and about 45 GiB of memory.")
    endings = ["", BY_PASSES] if args.passes else [""]
    others = (name + ending for name in args.only if name != "exact" for ending in endings)
    args.only = dict.fromkeys(["exact", *others])
    torch._dynamo.config.recompile_limit = 64
    results = {}
    for pixels in args.pixels:
        torch.compiler.reset()
        gc.collect()  # the last size's model
        results[pixels] = measure([*prepare(pixels, args)], args.steps, args.rounds)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    summarise(results)


if __name__ == "__main__":
    main()
