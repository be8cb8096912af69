"""Time the GEMM's candidate tiles on some shapes, and print the variables that pin the fastest."""

import argparse
import os
import re

import torch

from qinductor.autotune import tuning
from qinductor.templates.tiles import TOOLKIT_DEFAULT, Pins, parse_tile

# The two large layers of a FLUX.1 single block at 1024 × 1024.
_FLUX = [(4608, 21504, 3072), (4608, 3072, 15360)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        metavar="MxNxK",
        help="rows, outputs and inputs of a layer; may be repeated (default: FLUX.1's two largest)",
    )
    parser.add_argument("--scheme", default="auto", choices=("auto", "fp8", "int8"))
    parser.add_argument(
        "--weight-scale", default="row", choices=("row", "scalar"), help="one for each row, or one for all"
    )
    parser.add_argument(
        "--tile",
        action="append",
        default=[],
        metavar="M,N,K,GROUP,WARPS,STAGES",
        help="a candidate of your own; may be repeated. A tile that variables pin is always one",
    )
    parser.add_argument("--warmup", type=int, default=10, metavar="N", help="untimed rounds (default: 10)")
    parser.add_argument("--iterations", type=int, default=50, metavar="N", help="timed rounds (default: 50)")


def run(arguments: argparse.Namespace) -> int:
    shapes = [*map(_parse_shape, arguments.shape)] if arguments.shape else _FLUX
    own = [*map(parse_tile, arguments.tile)]
    scalar = arguments.weight_scale == "scalar"
    tuner = tuning.Tuner(shapes, arguments.scheme, scalar, arguments.warmup, arguments.iterations)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tuning.require_gpu(device)
    layout = tuner.layout(device)
    if pin := Pins.read(os.environ).of(layout.codes.dtype):
        own.append(pin.apply(TOOLKIT_DEFAULT))
    where = torch.cuda.get_device_name(device)
    print(f"Timing {layout.name} GEMMs on {where}. Each tile is compiled for each shape.\n", flush=True)
    timings = tuner.rank(device, own)
    print(tuner.table(timings), end="\n\n")
    print(tuner.advice(timings, device))
    return 0


def _parse_shape(text: str) -> tuning.Shape:
    if not (found := re.fullmatch(r"\s*(\d+)\s*[x×,]\s*(\d+)\s*[x×,]\s*(\d+)\s*", text.lower())):
        raise ValueError(f"qinductor: --shape {text}: must be M, N and K, such as 4608x3072x3072")
    m, n, k = map(int, found.groups())
    return m, n, k
