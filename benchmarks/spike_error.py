"""Error against time over ``cap_pct``, on pretrained weights: DINOv2-S on a large photograph.

python benchmarks/spike_error.py [--side 1400] [--plot docs/spike-error.svg]

Only attention is changed. The error is that of the last hidden state, against the model in float32.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import machine, microseconds, photograph, print_table, sqnr
from transformers import AutoModel

import qinductor

CAPS = (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
SERIES = {
    "bf16, tau=0": ("exact", 0.0),
    "bf16, tau=0.05": ("exact", 0.05),
    "FP8, tau=0": ("fp8", 0.0),
    "FP8, tau=0.05": ("fp8", 0.05),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def measure(args: argparse.Namespace) -> dict[str, list[dict[str, float]]]:
    model = AutoModel.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
    pixels = F.interpolate(photograph().to(DEVICE), args.side, mode="bicubic")
    expected = model(pixels)[0]
    tokens = model.embeddings(pixels).bfloat16()
    layers, norm = model.bfloat16().encoder.layer, model.layernorm

    def point(blocks: list[Any], schedule: qinductor.SpikeSchedule) -> dict[str, float]:
        def call() -> torch.Tensor:
            x = tokens
            schedule.start(1)
            with schedule.step(0, text_tokens=(1, 0)):  # the class token
                for block in blocks:
                    x = block(x)
            return norm(x)

        result = call()
        cosine = F.cosine_similarity(result.float(), expected, dim=-1).mean().item()
        time = microseconds(call, calls_a_graph=1, repeats=20) / 1000 if DEVICE == "cuda" else float("nan")
        return {"cap_pct": schedule.cap_pct, "ms": time, "db": sqnr(result, expected), "cosine": cosine}

    series = {}
    for name, (attention, tau) in SERIES.items():
        options = {"scheme": "none", "attention": attention}
        blocks = [torch.compile(layer, backend="qinductor", options=options) for layer in layers]
        if not tau:
            series[f"{name.split(',')[0]}, dense"] = [point(blocks, qinductor.SpikeSchedule(1, cap_pct=1))]
        series[name] = [point(blocks, qinductor.SpikeSchedule(0, tau, cap, cache=False)) for cap in CAPS]
    return series


def plot(series: dict[str, list[dict[str, float]]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for name, points in series.items():
        places = [(point["ms"], 100 * 10 ** (-point["db"] / 20)) for point in points]
        style = "*" if len(points) == 1 else "o-" if name.endswith("=0") else ".--"
        axes.plot(*zip(*places, strict=True), style, label=name, color="C1" if "FP8" in name else "C0")
        for point, place in zip(points, places, strict=True) if name.endswith("=0") else ():
            axes.annotate(f"{point['cap_pct']:g}", place, (4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="Time of the 12 blocks, ms", ylabel="Error of the last hidden state, %", ylim=0)
    axes.set_title("DINOv2-S with spike attention; the labels are cap_pct")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="facebook/dinov2-small", help="its name, or a folder with it")
    parser.add_argument("--side", type=int, default=1400, help="of the image; a token is 14 × 14 pixels")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    series = measure(args)
    print(machine("transformers"))
    formats = {"cap_pct": "g", "ms": ".2f", "db": ".1f", "cosine": ".4f"}
    rows = [
        [name, *(format(p[key], how) for key, how in formats.items())]
        for name in series
        for p in series[name]
    ]
    print_table(["", "cap_pct", "ms", "dB", "Mean cosine of a token"], rows)
    if args.json:
        args.json.write_text(json.dumps(series))
    if args.plot:
        plot(series, args.plot)


if __name__ == "__main__":
    main()
