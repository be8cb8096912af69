"""Quantize a checkpoint into another file, a slice of a tensor at a time."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count
from typing import Any

import torch
from torch import Tensor

from qinductor import reporting
from qinductor.checkpoints import folders, libraries, notes, save
from qinductor.checkpoints.container import Entry
from qinductor.checkpoints.formats import comfy
from qinductor.checkpoints.gguf import Blocks
from qinductor.checkpoints.matching import is_neighbour
from qinductor.checkpoints.reader import Checkpoint
from qinductor.checkpoints.save import Item
from qinductor.inplace.quantizer import Quantizer, layer_of
from qinductor.layouts import Layout, UnsupportedLayout
from qinductor.layouts.serialized import FLOATS
from qinductor.layouts.weight import QuantizedWeight
from qinductor.modules import precision
from qinductor.options import ROUTER, matches
from qinductor.reporting import CheckpointError

# A file does not tell a table of embeddings from a linear layer.
_EMBEDDINGS = ("embed", "embed_*", "*embedding*", "*_emb", "emb", "wte", "wpe", "shared", "*attention_bias")
_PADDED = ("nvfp4", "mxfp8")
_EXPERT, _ROUTER = re.compile(r"\.experts\.\d+\."), re.compile(r"\.(?:gate|router)$")
_DOWN = ("down_proj", "w2")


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
    source: folders.Spelled,
    target: folders.Spelled,
    quantizer: Quantizer,
    device: torch.device,
    progress: Callable[[float], None],
) -> tuple[int, Counter[str]]:
    """Returns how many layers were quantized, and how many stay as they were for each reason."""
    checkpoint = Checkpoint(source)
    checkpoint.refuse_unknown_blocks()
    folders.check_apart(folders.located(target), checkpoint.path, checkpoint.files)
    output, kept = folders.check_output(target), _kept_in_float32(checkpoint)
    if folders.is_shard(checkpoint.path):
        reporting.warn_now(
            f"{source} is one shard, so the output is part of a model. Give the folder for all."
        )
    quantizer = _with_prefix(quantizer, checkpoint)
    items, layers, layouts, reasons = {}, [], [], Counter[str]()
    for name, entry in checkpoint.entries.items():
        like = entry if entry.foreign else checkpoint.read(name, device="meta")
        has_scales = len(checkpoint.stored(name)) > 1
        items[name] = Item(like, partial(checkpoint.read, name)) if has_scales else Item(entry)
        if isinstance(entry, Blocks):  # if it stays as it is, ComfyUI needs it in float
            items[name] = Item(
                torch.empty(like.shape, dtype=torch.bfloat16, device="meta"),
                partial(_in_float, checkpoint, name),
            )
        if isinstance(like, Entry) or not _is_matrix(name, like):
            continue
        layers.append(layer_of(name))
        try:
            layout = _layout_for(checkpoint, name, like, quantizer, device, kept)
        except UnsupportedLayout as error:
            reasons[str(error)] += 1
            continue
        n, k = like.shape
        parts = layout.empty(n, k, torch.device("meta"))
        planned = QuantizedWeight(layout, (n, k), parts, activations=quantizer.options.activations)
        items[name] = Item(planned, partial(_quantize, checkpoint, name, layout, quantizer, device))
        layouts.append(layout)
    if not layouts:
        why = "; ".join(reasons) or "it has no matrix named `weight`"
        raise CheckpointError(
            f"qinductor: no layer of {source} would be quantized ({why}), so nothing was written"
        )
    quantizer.check_options(layers, layouts)

    done = dict(zip(items, accumulate(map(checkpoint.nbytes, items)), strict=True))
    total = max(done.values())
    dropped = (comfy.HEADER_KEY, notes.KEY)
    metadata = {key: value for own in checkpoint.metadata for key, value in own.items() if key not in dropped}
    own_notes = replace(checkpoint.notes, float32=sorted(kept))
    foreign_names = checkpoint.path.is_dir() and libraries.is_named_unlike_comfyui(checkpoint.path)
    save.write(output, items, own_notes, metadata, lambda name: progress(done[name] / total), foreign_names)
    return len(layouts), reasons


def _with_prefix(quantizer: Quantizer, checkpoint: Checkpoint) -> Quantizer:
    """A plan has the model's names, before which the file may have more."""
    plan, layers = quantizer.options.plan, [*map(layer_of, checkpoint)]
    if plan is None:
        return quantizer
    prefixes = Counter(
        p for layer in layers for p in precision.prefixes_of(layer) if layer[len(p) :] in plan.layers
    )
    prefix = max(prefixes, key=lambda p: (prefixes[p], -len(p)), default="")
    return replace(quantizer, options=replace(quantizer.options, plan=plan.below(prefix)))


def _in_float(checkpoint: Any, name: str) -> Tensor:
    return checkpoint.read(name).dequantize(torch.bfloat16)


def _is_matrix(name: str, like: Tensor | QuantizedWeight) -> bool:
    if isinstance(like, Tensor) and not like.is_floating_point():
        return False
    return sum(size > 1 or layer_of(name) != name for size in like.shape) > 1


def _kept_in_float32(checkpoint: Checkpoint) -> set[str]:
    """Without the model, the file's notes tell, or the class that ``config.json`` names, or the types."""
    matrices = {name: entry for name, entry in checkpoint.entries.items() if len(entry.shape) > 1}
    kept = {name for name in checkpoint.notes.float32 if name in matrices}
    if model := libraries.model_for(checkpoint.path):
        kept |= precision.names_kept_in_float32(model, matrices)
    sizes = Counter[torch.dtype]()
    for name, entry in matrices.items():
        if not is_neighbour(name):
            sizes[entry.dtype] += math.prod(entry.shape)
    if sizes[torch.bfloat16] + sizes[torch.float16] > sizes[torch.float32]:
        kept |= {name for name, entry in matrices.items() if entry.dtype == torch.float32}
    return kept


def _layout_for(
    checkpoint: Checkpoint,
    name: str,
    like: Tensor | QuantizedWeight,
    quantizer: Quantizer,
    device: torch.device,
    kept: set[str],
) -> Layout:
    if layer_of(name) == name:
        raise UnsupportedLayout("not named `weight`, as a bank of experts or a table")
    if isinstance(like, Tensor) and like.dtype not in FLOATS:
        raise UnsupportedLayout(f"of the type {like.dtype}")
    if len(like.shape) > 2:
        raise UnsupportedLayout("not a matrix: for convolutions, use load_ or quantize_ with conv=True")
    layer, (n, k) = layer_of(name), like.shape
    is_planned = quantizer.options.plan and layer in quantizer.options.plan.layers
    if not is_planned and any(matches(glob, layer.rpartition(".")[2]) for glob in _EMBEDDINGS):
        raise UnsupportedLayout("named like an embedding")
    if is_neighbour(layer):
        raise UnsupportedLayout("part of a VAE or a text encoder")
    if name in kept:
        raise UnsupportedLayout("kept in float32 by the model, or float32 among 16-bit weights")
    siblings = _experts_beside(checkpoint, layer)
    if siblings == n and not _EXPERT.search(layer) and _ROUTER.search(layer):
        raise UnsupportedLayout(ROUTER)
    layout = quantizer.layout_for(layer, n, k, device, experts=siblings if _EXPERT.search(layer) else 1)
    if isinstance(like, QuantizedWeight):
        if like.order != (0, 1):
            raise UnsupportedLayout("quantized along its other dimension")
        if replace(like.layout, name=layout.name) == layout:
            raise UnsupportedLayout(f"already in {layout.name}")
        if like.layout.name in _PADDED and _ends_in_zeros(checkpoint.read(name)):
            raise UnsupportedLayout("it may be padded, and only the model knows its size")
    return layout


def _experts_beside(checkpoint: Checkpoint, layer: str) -> int:
    """How many are in the mixture of which the layer is an expert, or the router."""
    mixture = (_EXPERT if _EXPERT.search(layer) else _ROUTER).split(layer)[0]
    return next(
        n for n in count() if not any(f"{mixture}.experts.{n}.{leaf}.weight" in checkpoint for leaf in _DOWN)
    )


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
