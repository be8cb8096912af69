"""FLUX.1-dev through the one line, with no more memory than compiled bf16 needs.

    python benchmarks/memory.py [--whole]

Compiled bf16 runs first, and its peak sets the cap. qinductor then compiles and runs under that cap, and
runs again without it. The two outputs must have the same bits.
"""

import argparse
import gc
import hashlib
from typing import Any

import torch
from flux import LEAST_SQNR, build
from harness import machine, print_table, sqnr, sustained

import qinductor


def measure(model: Any, inputs: dict[str, Any], steps: int) -> tuple[torch.Tensor, float, list[str]]:
    output = model(**inputs).sample.cpu()
    torch.cuda.reset_peak_memory_stats()
    before = qinductor.report().quantizations
    times = sustained(lambda: model(**inputs), warmup=steps // 3, repeats=steps)
    quantized = (qinductor.report().quantizations - before) / (steps + steps // 3)
    cells = [f"{times['median']:.1f} ({times['min']:.1f} to {times['max']:.1f})", f"{quantized:.0f}"]
    return output, times["median"], [*cells, f"{torch.cuda.max_memory_reserved() / 2**30:.2f}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cap", type=float, default=1.05, help="as a multiple of bf16's peak")
    parser.add_argument("--whole", action="store_true", help="compile one graph, and not block by block")
    parser.add_argument("--layers", nargs=2, type=int, default=[19, 38], metavar=("DOUBLE", "SINGLE"))
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device with about 40 GiB of memory.")
    model, inputs = build(args.layers)
    compile_model = model.compile if args.whole else model.compile_repeated_blocks

    compile_model()
    expected, baseline, cells = measure(model, inputs, args.steps)
    rows, cap = [["Inductor bf16", *cells, "1.00"]], args.cap * torch.cuda.max_memory_allocated()

    torch.compiler.reset()
    gc.collect()
    compile_model(backend="qinductor", options={"strict": True})
    digests = set()
    total = torch.cuda.get_device_properties(0).total_memory
    for name, limit in ((f"qinductor, capped at {cap / 2**30:.2f} GiB", cap), ("qinductor, uncapped", total)):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit / total)
        output, milliseconds, cells = measure(model, inputs, args.steps)
        if not sqnr(output, expected) > LEAST_SQNR:
            raise SystemExit(f"{name} is wrong: {sqnr(output, expected):.1f} dB")
        digests.add(hashlib.sha256(output.view(torch.uint8).numpy()).hexdigest()[:16])
        rows.append([name, *cells, f"{baseline / milliseconds:.2f}"])
    print(machine("diffusers"))
    print_table(["", "Step, ms", "Weights quantized a step", "Reserved, GiB", "Speed"], rows)
    print(f"SQNR {sqnr(output, expected):.1f} dB. Digests of the outputs: {', '.join(digests)}")
    if len(digests) > 1:
        raise SystemExit("The capped output differs from the uncapped one.")


if __name__ == "__main__":
    main()
