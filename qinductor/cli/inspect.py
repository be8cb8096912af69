"""List the layers of a checkpoint, with their layouts and sizes."""

import argparse
import json
from collections import Counter
from typing import Any

from qinductor.checkpoints.reader import Checkpoint
from qinductor.layouts.weight import QuantizedWeight
from qinductor.reporting import CheckpointError, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a safetensors file, or a folder of them")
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
    counts, sizes = Counter(layer["layout"] for layer in layers), Counter[str]()
    for layer in layers:
        sizes[layer["layout"]] += layer["bytes"]
    if arguments.json:
        by_layout = {name: {"layers": count, "bytes": sizes[name]} for name, count in counts.items()}
        print(json.dumps({"bytes": total, "layouts": by_layout, "layers": layers}, indent=1))
    else:
        rows = [
            (x["name"], x["layout"], " x ".join(map(str, x["shape"])), size(x["bytes"]), _notes(x))
            for x in layers
        ]
        print(table(("layer", "layout", "shape", "size", ""), rows), end="\n\n")
        print(
            table(
                ("layout", "layers", "size"),
                [(name, counts[name], size(n)) for name, n in sizes.most_common()],
            )
        )
        print(f"\n{len(checkpoint.layers)} of {len(layers)} layers are quantized; {size(total)} in all")
    return int(any(layer["error"] for layer in layers))


def _layer(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    entry = checkpoint.entries[name]
    layer = {
        "name": name.removesuffix(".weight"),
        "layout": str(entry.dtype).removeprefix("torch."),
        "shape": list(entry.shape),
        "bytes": checkpoint.nbytes(name),
        "rotation": 1,
        "error": None,
    }
    if entry.foreign:
        return layer | {"layout": entry.foreign[0], "shape": list(entry.foreign[1])}
    try:
        weight = checkpoint.read(name, device="meta")
    except CheckpointError as error:
        return layer | {"layout": "unreadable", "error": str(error).partition(f"{name}: ")[2]}
    if isinstance(weight, QuantizedWeight):
        layer |= {
            "layout": weight.layout.name,
            "shape": list(weight.shape),
            "rotation": weight.layout.rotation,
        }
    return layer


def _notes(layer: dict[str, Any]) -> str:
    return layer["error"] or (f"rotated by {layer['rotation']}" if layer["rotation"] > 1 else "")


def size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
