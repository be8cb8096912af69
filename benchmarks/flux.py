"""One FLUX.1-dev step at 1024 × 1024 with random weights: qinductor against its peers, on one GPU.

    python benchmarks/flux.py [--json results.json] [--chart docs/flux.svg]

Each contender runs in a process of its own with empty caches, compiled block by block.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import denoisers
import peers
import torch
from harness import fresh_process, kernel_times, machine, print_table, sqnr, sustained

IMAGE_SIDE, TEXT_TOKENS = 64, 512
BLOCKS = {"double": "transformer_blocks", "single": "single_transformer_blocks"}
# A contender whose output is further than this from eager's is wrong, and is not timed.
LEAST_SQNR, LEAST_SQNR_IN_4_BITS = 20, 10


def qinductor(model: Any, scheme: str) -> None:
    model.compile_repeated_blocks(backend="qinductor", options={"scheme": scheme, "strict": True})


def in_place(model: Any, scheme: str) -> None:
    from qinductor import quantize_

    qinductor(quantize_(model, scheme=scheme), "auto")


def from_file(model: Any, scheme: str) -> None:
    """Through a file with ComfyUI's names, in which q, k and v are one weight."""
    from qinductor import load_, quantize_, save

    with tempfile.TemporaryDirectory() as folder:
        save(quantize_(model, scheme=scheme), path := Path(folder, "flux.safetensors"))
        qinductor(load_(model.to("meta"), path, device="cuda"), "auto")


CONTENDERS: dict[str, Callable[[Any], None]] = {
    "eager bf16": lambda model: None,
    "Inductor bf16": peers.inductor_bf16,
    "torchao FP8": peers.torchao_fp8,
    "qinductor FP8": partial(qinductor, scheme="fp8"),
    "SDNQ INT8": peers.sdnq_int8,
    "qinductor INT8": partial(qinductor, scheme="int8"),
    "quantize_ FP8": partial(in_place, scheme="fp8"),
    "load_ INT8": partial(from_file, scheme="int8"),
    "quantize_ NVFP4": partial(in_place, scheme="nvfp4"),
}
RIVALS = {"qinductor FP8": "torchao FP8", "qinductor INT8": "SDNQ INT8"}


def build(layers: list[int], side: int = IMAGE_SIDE) -> tuple[Any, dict[str, Any]]:
    return denoisers.build("FLUX.1", "cuda", side=side, layers=layers)


def block_update(block: Any, arguments: dict[str, Any]) -> torch.Tensor:
    """A block's output minus its input: the residual stream hides errors from the whole model's SQNR."""
    before = torch.cat([arguments["encoder_hidden_states"], arguments["hidden_states"]], 1)
    return torch.cat(block(**arguments), 1).float() - before.float()


def block_arguments(model: Any, inputs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What the first block of each kind is called with."""
    blocks = {kind: getattr(model, name)[0] for kind, name in BLOCKS.items()}
    arguments: dict[str, dict[str, Any]] = {kind: {} for kind in blocks}
    hooks = [
        block.register_forward_pre_hook(
            lambda _, a, kw, kind=kind: arguments[kind].update(kw), with_kwargs=True
        )
        for kind, block in blocks.items()
    ]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    for given in arguments.values():
        # Random weights make the model's own time embedding so small that a block adds next to nothing.
        given["temb"] = torch.randn_like(given["temb"])
    return arguments


def record_reference(model: Any, inputs: dict[str, Any], path: Path) -> None:
    arguments, outputs = block_arguments(model, inputs), {"model": model(**inputs).sample}
    outputs |= {kind: block_update(getattr(model, name)[0], arguments[kind]) for kind, name in BLOCKS.items()}
    torch.save((arguments, outputs), path)


@torch.no_grad()
def measure(name: str, layers: list[int], steps: int, reference: Path) -> dict[str, Any]:
    model, inputs = build(layers)
    if not reference.exists():
        record_reference(model, inputs, reference)
    floats = torch.cuda.memory_allocated()
    CONTENDERS[name](model)
    torch.cuda.synchronize()
    start = time.perf_counter()
    outputs = {"model": model(**inputs).sample}
    torch.cuda.synchronize()
    result: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
    result["memory"] = torch.cuda.memory_allocated() / floats

    arguments, expected = torch.load(reference)
    outputs |= {
        kind: block_update(getattr(model, blocks)[0], arguments[kind]) for kind, blocks in BLOCKS.items()
    }
    result["sqnr_db"] = {part: sqnr(outputs[part], expected[part]) for part in outputs}
    if not min(result["sqnr_db"].values()) > (LEAST_SQNR_IN_4_BITS if "FP4" in name else LEAST_SQNR):
        raise RuntimeError(f"{name} is wrong: {result['sqnr_db']}")
    if name in RIVALS or name.startswith(("quantize_", "load_")):
        from qinductor import report

        result["report"] = str(report())
        result["compile_times"] = torch._dynamo.utils.compile_times(aggregate=True)
    if steps:
        torch.cuda.reset_peak_memory_stats()
        result["step_ms"] = sustained(lambda: model(**inputs), warmup=10, repeats=steps)
        result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        result["kernels"] = kernel_times(lambda: model(**inputs))
    return result


def summarise(results: dict[str, dict[str, Any]]) -> None:
    rows = []
    for name, result in results.items():
        step, decibels = result["step_ms"], result["sqnr_db"]
        warm = f" / {result['second_process']['first_call_s']:.1f}" if "second_process" in result else ""
        rows.append([
            name,
            f"{step['median']:.1f} ({step['min']:.1f} to {step['max']:.1f})",
            *(f"{decibels[part]:.1f}" for part in ("model", *BLOCKS)),
            f"{result['first_call_s']:.1f}{warm}",
            f"{result['memory']:.3f}",
            f"{result['peak_gib']:.1f}",
        ])  # fmt: skip
    print_table(
        ["", "Step, ms", "Model, dB", "Double, dB", "Single, dB", "First call, s", "Memory", "Peak, GiB"],
        rows,
    )
    for ours, theirs in RIVALS.items():
        if ours in results and theirs in results:
            ratio = results[theirs]["step_ms"]["median"] / results[ours]["step_ms"]["median"]
            print(f"{ours} is {ratio:.3f} times as fast as {theirs}.")


def draw(milliseconds: dict[str, float], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 0.9 + 0.3 * len(milliseconds)), layout="constrained")
    colours = [
        "C0" if name.startswith(("qinductor", "quantize_", "load_")) else "0.7" for name in milliseconds
    ]
    axes.bar_label(
        axes.barh(list(milliseconds), list(milliseconds.values()), color=colours), fmt="%.1f", padding=3
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("One FLUX.1-dev step at 1024 × 1024, ms")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="write every figure, kernel profile and report here")
    parser.add_argument("--chart", type=Path, help="draw the steps' times here")
    parser.add_argument(
        "--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), metavar="CONTENDER"
    )
    parser.add_argument("--layers", nargs=2, type=int, default=[19, 38], metavar=("DOUBLE", "SINGLE"))
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device with FP8 and about 40 GiB of memory.")

    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # Eager goes first: it records the reference, which would otherwise warm a contender's process up.
        first = {name: fresh_process(folder / name) for name in dict.fromkeys(["eager bf16", *args.only])}
        second = {name: fresh_process(folder / name) for name in RIVALS if name in first}

        def take_turn(process: Any, name: str, steps: int) -> dict[str, Any]:
            with process:
                return process.submit(measure, name, args.layers, steps, folder / "reference.pt").result()

        for name, process in first.items():
            result = results[name] = take_turn(process, name, args.steps)
            if name in second:
                result["second_process"] = take_turn(second[name], name, 0)
            print(f"{name}: {result['step_ms']['median']:.1f} ms", file=sys.stderr, flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    print(machine("diffusers", "torchao", "sdnq"))
    summarise(results)
    if args.chart:
        draw({name: result["step_ms"]["median"] for name, result in results.items()}, args.chart)


if __name__ == "__main__":
    main()
