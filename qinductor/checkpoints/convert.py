"""Quantize a checkpoint into another file, a slice of a tensor at a time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qinductor.checkpoints import comfy, save
from qinductor.checkpoints.matching import NEIGHBOURS
from qinductor.checkpoints.reader import Checkpoint
from qinductor.checkpoints.save import Item
from qinductor.inplace import Quantizer, layer_of
from qinductor.layouts import Layout, Unfit
from qinductor.layouts.filed import FLOATS
from qinductor.layouts.weight import QuantizedWeight
from qinductor.options import matches
from qinductor.reporting import CheckpointError

# A file does not tell a table of embeddings from a linear layer.
_EMBEDDINGS = ("embed", "embed_*", "*embedding*", "*_emb", "emb", "wte", "wpe", "shared", "*attention_bias")
_PADDED = ("nvfp4", "mxfp8")


@dataclass(frozen=True)
class _Decoded:
    weight: QuantizedWeight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def __getitem__(self, rows: slice) -> Tensor:
        start = rows.start - rows.start % self.weight.layout.rows_together
        return self.weight.rows(slice(start, rows.stop)).effective(torch.float32)[rows.start - start :]


def convert(
    source: Path, target: Path, quantizer: Quantizer, device: torch.device, progress: Callable[[float], None]
) -> tuple[int, Counter[str]]:
    """Returns how many layers were quantized, and how many stay as they were for each reason."""
    checkpoint = Checkpoint(source)
    inputs = [*checkpoint.files, checkpoint.path, *checkpoint.files[0].parent.glob("*.json")]
    if target.exists() and any(file.exists() and target.samefile(file) for file in inputs):
        raise CheckpointError(f"qinductor: {target} is the input or part of it, and is never overwritten")
    quantizer.check_skips(checkpoint)
    items, quantized, reasons = {}, 0, Counter[str]()
    for name, entry in checkpoint.entries.items():
        like = checkpoint.read(name, device="meta")
        has_scales = len(checkpoint.layers.get(name, ())) > 1
        items[name] = Item(like, partial(checkpoint.read, name)) if has_scales else Item.of(entry)
        is_weight = isinstance(like, QuantizedWeight) or like.dtype in FLOATS
        if not is_weight or len(like.shape) < 2 or name.rpartition(".")[2] != "weight":
            continue
        try:
            layout = _layout_for(checkpoint, name, like, quantizer, device)
        except Unfit as unfit:
            reasons[str(unfit)] += 1
            continue
        n, k = like.shape
        planned = QuantizedWeight(
            layout,
            (n, k),
            layout.empty(n, k, torch.device("meta")),
            activations=quantizer.options.activations,
        )
        items[name] = Item(planned, partial(_quantize, checkpoint, name, layout, quantizer, device))
        quantized += 1
    if not quantized:
        why = "; ".join(reasons) or "it has no matrix named `weight`"
        raise CheckpointError(
            f"qinductor: no layer of {source} would be quantized ({why}), so nothing was written"
        )

    total, done = sum(map(checkpoint.nbytes, checkpoint)), 0

    def count(name: str) -> None:
        nonlocal done
        done += checkpoint.nbytes(name)
        progress(done / total)

    metadata = {
        key: value for own in checkpoint.metadata for key, value in own.items() if key != comfy.HEADER_KEY
    }
    save.write(target, items, metadata, count)
    return quantized, reasons


def _layout_for(
    checkpoint: Checkpoint,
    name: str,
    like: Tensor | QuantizedWeight,
    quantizer: Quantizer,
    device: torch.device,
) -> Layout:
    if len(like.shape) > 2:
        raise Unfit("not a matrix: for convolutions, use load_ or quantize_ with conv=True")
    layer, (n, k) = layer_of(name), like.shape
    if any(matches(glob, layer.rpartition(".")[2]) for glob in _EMBEDDINGS):
        raise Unfit("named like an embedding")
    if any(matches(glob, layer) for glob in NEIGHBOURS):
        raise Unfit("part of a VAE or a text encoder")
    layout = quantizer.layout_for(layer, n, k, device)
    if isinstance(like, QuantizedWeight):
        if like.order != (0, 1):
            raise Unfit("quantized along its other dimension")
        if replace(like.layout, name=layout.name) == layout:
            raise Unfit(f"already in {layout.name}")
        if like.layout.name in _PADDED and _ends_in_zeros(checkpoint.read(name)):
            raise Unfit("it may be padded, and only the model knows its size")
    return layout


def _ends_in_zeros(weight: Any) -> bool:
    n = weight.shape[0]
    first, last = (_Decoded(weight)[rows] for rows in (slice(0, min(n, 64)), slice(n - 1, n)))
    return not (first[:, -1].any() and last.any())


def _quantize(
    checkpoint: Checkpoint, name: str, layout: Layout, quantizer: Quantizer, device: torch.device
) -> QuantizedWeight:
    stored = checkpoint.read(name, device=device) if name in checkpoint.layers else None
    matrix = _Decoded(stored) if isinstance(stored, QuantizedWeight) else checkpoint.entries[name]
    return quantizer.quantize(name, matrix, layout, device)
