"""A FLUX.1 step from GGUF's blocks: diffusers' own layers under Inductor, against qinductor.

    python benchmarks/gguf_step.py [--types Q8_0 Q4_K]

Without a GPU, a tiny model is checked and nothing is timed.
"""

import argparse
from typing import Any

import denoisers
import gguf
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from harness import machine, print_table, sqnr, sustained

from qinductor.layouts.gguf import TYPES

LEAST_SQNR = 20
GPU = torch.cuda.is_available()
CONTENDERS = ("diffusers under Inductor", "diffusers under qinductor")


def random_blocks(kind: str, n: int, k: int, device: torch.device) -> torch.Tensor:
    """Of weights around zero, about as large as a new layer's. The gguf package cannot quantize to Q4_K."""
    shape = n, k // TYPES[kind].block.columns, TYPES[kind].block.size
    blocks, reach = torch.randint(256, shape, dtype=torch.uint8, device=device), k**-0.5
    steps = [reach / 128] if kind == "Q8_0" else [reach / 8 / 32, reach / 8 / 32 * 7.5]
    blocks[..., : 2 * len(steps)] = torch.tensor(steps, device=device).half().view(torch.uint8)
    if kind == "Q4_K":
        blocks[..., 4:12], blocks[..., 12:16] = 0xA0, 0  # every group has 32 of each step
    return blocks.flatten(1)


def build(kind: str) -> tuple[Any, dict[str, Any]]:
    model, inputs = denoisers.build("FLUX.1", "cuda" if GPU else "cpu", tiny=not GPU)
    for name, layer in model.named_modules():
        if (
            type(layer) is torch.nn.Linear
            and "blocks" in name
            and layer.in_features % TYPES[kind].block.columns == 0
        ):
            rows = random_blocks(kind, *layer.weight.shape, layer.weight.device)
            layer.__class__, layer.compute_dtype = GGUFLinear, torch.bfloat16
            layer.weight = GGUFParameter(rows, quant_type=gguf.GGMLQuantizationType[kind])
    return model, inputs


def measure(kind: str, contender: str) -> str:
    torch.compiler.reset()
    model, inputs = build(kind)
    expected = model(**inputs)[0]
    model.compile_repeated_blocks(backend="inductor" if contender.endswith("Inductor") else "qinductor")
    decibels = sqnr(model(**inputs)[0], expected)
    if not decibels > LEAST_SQNR:
        raise SystemExit(f"{contender} is wrong in {kind}: {decibels:.1f} dB")
    milliseconds = f"{sustained(lambda: model(**inputs), 7, 21)['median']:.1f} " if GPU else ""
    return f"{milliseconds}({decibels:.1f})"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--types", nargs="+", choices=["Q8_0", "Q4_K"], default=["Q8_0", "Q4_K"])
    kinds = parser.parse_args().types
    rows = [[contender, *(measure(kind, contender) for kind in kinds)] for contender in CONTENDERS]
    print(f"ms a step (dB against the same blocks in eager mode); {machine('diffusers')}")
    print_table(["", *kinds], rows)


if __name__ == "__main__":
    main()
