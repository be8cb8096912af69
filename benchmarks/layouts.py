"""One linear layer in each stored layout, against comfy-kitchen on many rows and against bfloat16 on one.

python benchmarks/layouts.py [--json profiles.json]
"""

import argparse
import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from comfy_kitchen.tensor import QuantizedTensor
from harness import kernel_times, machine, microseconds, print_table, sqnr, sustained

import qinductor

# Rows, outputs, inputs, and the distinct layers that run in turn, so that one row finds no weight in L2.
SHAPES = ((4608, 21504, 3072, 1), (4608, 3072, 15360, 1), (1, 14336, 4096, 4))
# comfy-kitchen's layout for each scheme, and its arguments. It has no MXFP4, so that gets its NVFP4.
KITCHEN = {
    "int8_tensorwise": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "mxfp4": ("TensorCoreNVFP4Layout", {}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {}),
    "asym_w4a8_int8": ("AsymW4A8Int8Layout", {}),
}
LEAST_SQNR = 12

Layer = Callable[[torch.Tensor], torch.Tensor]


def ours(layer: torch.nn.Linear, scheme: str) -> Layer:
    model = qinductor.quantize_(torch.nn.Sequential(copy.deepcopy(layer)), scheme=scheme)
    return torch.compile(model, backend="qinductor", options={"strict": True})


def kitchen(layer: torch.nn.Linear, scheme: str, quantizes_input: bool) -> Layer:
    layout, arguments = KITCHEN[scheme]
    weight = QuantizedTensor.from_float(layer.weight.detach(), layout, **arguments)
    return lambda x: F.linear(
        QuantizedTensor.from_float(x, layout) if quantizes_input else x, weight, layer.bias
    )


def contenders(scheme: str) -> dict[str, Callable[[torch.nn.Linear], Layer]]:
    """comfy-kitchen's integer layouts quantize their input themselves. The others run both ways."""
    ways = (False, True) if "fp" in scheme else (False,)
    return {
        "bf16": lambda layer: layer,
        **{f"kitchen {way}": partial(kitchen, scheme=scheme, quantizes_input=way) for way in ways},
        "qinductor": partial(ours, scheme=scheme),
    }


def measure(make: Callable[[torch.nn.Linear], Layer], layers: list[torch.nn.Linear], x: torch.Tensor) -> Any:
    runs = list(map(make, layers))
    decibels = min(
        sqnr(run(x), layer(x)) if run is not layer else torch.inf
        for run, layer in zip(runs, layers, strict=True)
    )
    if not decibels > LEAST_SQNR:
        raise SystemExit(f"{make} is wrong at {list(x.shape)}: {decibels:.1f} dB")

    def step() -> None:
        for run in runs:
            run(x)

    step()
    # One row takes less time than its launches, so it runs in a CUDA graph.
    time = microseconds(step, 4) if len(x) == 1 else sustained(step, 100, 100)["median"] * 1000
    return {"us": time / len(runs), "sqnr_db": decibels, "kernels": kernel_times(step)}


def row(scheme: str, shape: str, results: dict[str, Any]) -> list[str]:
    theirs = min((result for name, result in results.items() if "kitchen" in name), key=lambda r: r["us"])
    cells = (f"{result['us']:.1f} ({result['sqnr_db']:.1f})" for result in (theirs, results["qinductor"]))
    return [
        f"`{scheme}`",
        shape,
        f"{results['bf16']['us']:.1f}",
        *cells,
        f"{theirs['us'] / results['qinductor']['us']:.2f}",
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, help="write every figure and kernel profile here")
    parser.add_argument("--only", nargs="+", choices=KITCHEN, default=list(KITCHEN), metavar="SCHEME")
    args = parser.parse_args()
    torch.manual_seed(0)
    everything, rows = {}, []
    for m, n, k, count in SHAPES:
        layers = [torch.nn.Linear(k, n, device="cuda", dtype=torch.bfloat16) for _ in range(count)]
        for layer in layers:
            layer.weight.normal_(std=k**-0.5)
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        for scheme in args.only:
            torch.compiler.reset()
            results = {name: measure(make, layers, x) for name, make in contenders(scheme).items()}
            everything[f"{scheme} {m} {n} {k}"] = results | {"report": str(qinductor.report())}
            rows.append(row(scheme, f"{m} × {n} × {k}", results))
            if args.json:
                args.json.write_text(json.dumps(everything, indent=1))
    print(f"µs a layer (dB to the float layer); {machine('comfy-kitchen')}")
    print_table(["Layout", "M × N × K", "bf16", "comfy-kitchen", "qinductor", "Speed-up"], rows)


if __name__ == "__main__":
    main()
