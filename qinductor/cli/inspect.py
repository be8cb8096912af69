"""List the layers of a checkpoint, with their layouts and sizes."""

import argparse
import json
from collections import Counter, defaultdict
from typing import Any

from qinductor.checkpoints.reader import Checkpoint
from qinductor.layouts.weight import QuantizedWeight
from qinductor.reporting import CheckpointError, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a safetensors or GGUF file, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if a layer cannot be read."""
    checkpoint = Checkpoint(arguments.file)
    names = [
        name
        for name, entry in checkpoint.entries.items()
        if name in checkpoint.layers or len(entry.foreign[1] if entry.foreign else entry.shape) > 1
    ]
    layers = [_layer(checkpoint, name) for name in sorted(names)]
    total = sum(map(checkpoint.nbytes, checkpoint))
    by_layout: dict[str, Counter[str]] = defaultdict(Counter)
    for layer in layers:
        by_layout[layer["layout"]].update(layers=1, bytes=layer["bytes"])
    if arguments.json:
        print(json.dumps({"bytes": total, "layouts": by_layout, "layers": layers}, indent=1))
    else:
        largest_first = sorted(by_layout.items(), key=lambda item: -item[1]["bytes"])
        sums = [(name, x["layers"], size(x["bytes"])) for name, x in largest_first]
        print(table(("layer", "layout", "shape", "size", ""), [*map(_row, layers)]), end="\n\n")
        print(table(("layout", "layers", "size"), sums), end="\n\n")
        print(f"{len(checkpoint.layers)} of {len(layers)} layers are quantized; {size(total)} in all")
    return int(any(layer["error"] for layer in layers))


def _layer(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    entry = checkpoint.entries[name]
    layout, shape = entry.foreign or (str(entry.dtype).removeprefix("torch."), entry.shape)
    rotation, error = 1, None
    try:
        if not entry.foreign and isinstance(weight := checkpoint.read(name, device="meta"), QuantizedWeight):
            layout, shape, rotation = weight.layout.name, weight.shape, weight.layout.rotation
    except CheckpointError as cause:
        layout, error = "unreadable", str(cause).partition(f"{name}: ")[2]
    return {
        "name": name.removesuffix(".weight"),
        "layout": layout,
        "shape": list(shape),
        "bytes": checkpoint.nbytes(name),
        "rotation": rotation,
        "error": error,
    }


def _row(layer: dict[str, Any]) -> tuple[str, ...]:
    note = layer["error"] or (f"rotated by {layer['rotation']}" if layer["rotation"] > 1 else "")
    return layer["name"], layer["layout"], " x ".join(map(str, layer["shape"])), size(layer["bytes"]), note


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
