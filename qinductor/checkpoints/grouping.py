"""Which tensors of a file make up a quantized weight, and which are a layer's own parameters and buffers.

Names alone do not tell: ``input_scale`` may be either. In this order, it is settled by the file's notes, by
the layer's description, and by the model. A name that is still in doubt counts as the weight's, so that
reading the layer fails instead of passing over a scale.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from qinductor.checkpoints.container import Entry
from qinductor.checkpoints.formats import comfy
from qinductor.checkpoints.formats.base import REGISTRY, Format, Tensors, is_like_a_part, is_nested


class Layer(NamedTuple):
    format: Format
    parts: Tensors


def split(name: str) -> tuple[str, str]:
    """The layer's name with its dot, and the rest."""
    leaf = ".".join(name.split(".")[-2:])
    leaf = leaf if is_nested(leaf) else leaf.rpartition(".")[2]
    return name.removesuffix(leaf), leaf


def by_layer(entries: Mapping[str, Entry]) -> dict[str, Tensors]:
    layers: dict[str, Tensors] = {}
    for name, entry in entries.items():
        stem, leaf = split(name)
        layers.setdefault(stem, {})[leaf] = entry
    for kind in REGISTRY:
        for tensors in layers.values():
            kind.rename(tensors)
    return layers


def mistakable(plain: Iterable[str], names: Container[str]) -> list[str]:
    """Those of a model's ``plain`` tensors that a reader could take for something else."""
    return [
        stem + leaf
        for stem, leaf in map(split, plain)
        if leaf in (comfy.LEGACY_FLAG, comfy.FORM)
        or (leaf != "weight" and f"{stem}weight" in names and is_like_a_part(leaf))
    ]


def quantized_layer(
    formats: Sequence[Format], stem: str, tensors: Tensors, own: Mapping[str, torch.dtype]
) -> Layer | None:
    """None if the weight is a plain tensor. ``own`` has the types of the model's tensors for this layer."""
    for format in formats:
        if (listed := format.listed_parts(stem, tensors, own)) is not None:
            return Layer(format, listed) if listed else None
    parts = {leaf: entry for leaf, entry in tensors.items() if is_like_a_part(leaf)}
    weight = parts.get("weight")
    if weight is None or (own.get("weight") == weight.dtype and parts.keys() <= own.keys()):
        return None  # codes that the model decodes itself, or floats
    # Without its scales, the weight would be read wrongly and nothing would show it.
    needed = {leaf for format in formats if not weight.is_float for leaf in format.essential(weight)}
    parts = {leaf: x for leaf, x in parts.items() if leaf in ("weight", *needed) or leaf not in own}
    return next((Layer(format, parts) for format in formats if format.recognizes(parts)), None)
