"""What sparse attention does to a whole pretrained model: DINOv2-S on a large photograph.

    python benchmarks/spike_error.py [--side 1400 --coverage 0.99 --cap_pct] [--plot docs/spike-error.svg]

Only attention is changed. The error is that of the last hidden state, against the model in float32. A GPU
runs the model in bfloat16, and times it.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import captured
import recipes
import torch
import torch.nn.functional as F
from harness import machine, microseconds, photograph, print_table, sqnr
from transformers import AutoModel

import qinductor
from qinductor.ops.key_blocks import Selection

# Each setting alone, with the other at 1.
SERIES = {"coverage": (0.8, 0.9, 0.95, 0.98, 0.99, 1.0), "cap_pct": (0.25, 0.45, 0.6, 0.8)}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = (1, 0)  # the class token


class Point(NamedTuple):
    setting: str
    value: float
    kept: float  # the share of the blocks, on the exact model's queries and keys
    error: float
    ms: float | None


def in_tiles(side: int, height: int) -> torch.Tensor:
    """An order of the class token and the patches, which snakes through bands of so many rows."""
    row, column = torch.cartesian_prod(*[torch.arange(side, device=DEVICE)] * 2).T
    band = row // height
    along = column.where(band % 2 == 0, side - 1 - column)
    return F.pad(1 + (band * side + along).argsort(stable=True), (1, 0))


def measure(args: argparse.Namespace) -> list[Point]:
    model = AutoModel.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
    pixels = F.interpolate(photograph().to(DEVICE), args.side, mode="bicubic")
    tokens = model.embeddings(pixels)
    if args.tile_height:  # the positions are in the tokens already, so exact attention ignores their order
        tokens = tokens[:, in_tiles(args.side // model.config.patch_size, args.tile_height)]
    with captured.Recorder() as recorder:
        expected = model.layernorm(torch.nn.Sequential(*model.encoder.layer)(tokens))
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    tokens, options = tokens.to(dtype), {"scheme": "none", "attention": args.attention}
    blocks = [torch.compile(x, backend="qinductor", options=options) for x in model.to(dtype).encoder.layer]

    def point(setting: str, value: float) -> Point:
        settings: dict[str, Any] = {"coverage": 1, setting: value}
        schedule = qinductor.SpikeSchedule(switch_pct=0, cache=False, **settings)

        def call() -> torch.Tensor:
            x = tokens
            schedule.start(1)
            with schedule.step(0, text_tokens=TEXT):
                for block in blocks:
                    x = block(x)
            return model.layernorm(x)

        selection = Selection(schedule.coverage, 0, schedule.cap_pct, *TEXT)
        kept = statistics.mean(recipes.share_kept(q, k, selection) for q, k, *_ in recorder.calls)
        error = 10 ** (-sqnr(call(), expected) / 20)
        ms = microseconds(call, calls_a_graph=1, repeats=20) / 1000 if DEVICE == "cuda" else None
        return Point(setting, value, kept, error, ms)

    return [point(setting, value) for setting in SERIES for value in getattr(args, setting)]


def plot(points: list[Point], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for setting in SERIES:
        places = {p.value: (100 * p.kept, 100 * p.error) for p in points if p.setting == setting}
        axes.plot(*zip(*places.values(), strict=True), "o-", label=setting)
        for value, place in places.items():
            axes.annotate(f"{value:g}", place, (4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="Blocks kept, %", ylabel="Error of the last hidden state, %", ylim=0)
    axes.set_title("DINOv2-S with spike attention")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="facebook/dinov2-small", help="its name, or a folder with it")
    parser.add_argument("--side", type=int, default=644, help="of the image; a token is 14 × 14 pixels")
    parser.add_argument("--tile-height", type=int, help="order the tokens in tiles of so many rows")
    parser.add_argument("--attention", default="exact", help="the option of that name")
    for setting, values in SERIES.items():
        parser.add_argument(f"--{setting}", nargs="*", type=float, default=values, help="the values to try")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    points = measure(args)
    print(machine("transformers"))
    rows = [
        [f"{p.setting}={p.value:g}", f"{p.kept:.0%}", f"{p.error:.1%}", f"{p.ms:.2f}" if p.ms else ""]
        for p in points
    ]
    print_table(["", "Blocks kept", "Error", "ms"], rows)
    if args.plot:
        plot(points, args.plot)


if __name__ == "__main__":
    main()
