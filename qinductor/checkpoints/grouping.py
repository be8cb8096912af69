"""Which tensors of a file make up a quantized weight, and which are a layer's own parameters and buffers.

Names alone do not tell: ``input_scale`` may be either. In this order, it is settled by the file's notes, by
the layer's description, and by the model. A name that is still in doubt counts as the weight's, so that
reading the layer fails instead of passing over a scale.
"""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import torch

from qinductor.checkpoints import comfy, sdnq
from qinductor.checkpoints.container import Entry
from qinductor.layouts.serialized import FLOATS

Tensors = dict[str, Entry]

# Beside a weight of any type, one of these means that the weight alone is not the layer's.
_SIGNS = (
    *("weight_scale", "weight_scale_2", "weight_scale_inv", "weight_s_rel", "pre_quant_scale"),
    *("scale_weight", comfy.MARKER, f"{sdnq.OLD_PREFIX}scale"),
)
_INPUT_SCALES = ("input_scale", "scale_input")
_KNOWN = (*_SIGNS, *_INPUT_SCALES, *sdnq.TENSORS, *sdnq.QUANTIZED_SCALES)
_FORM, _CODES = "weight_form", "weight_codes"
# Tensors below a layer's `weight` or its `sdnq_dequantizer` count as the layer's.
_LEAF = re.compile(rf"(?:^|(?<=\.))(?:weight\.|{re.escape(sdnq.OLD_PREFIX)})?[^.]*\Z")


def split(name: str) -> tuple[str, str]:
    """The layer's name with its dot, and the rest."""
    start = found.start() if (found := _LEAF.search(name)) else 0
    return name[:start], name[start:]


def by_layer(entries: Mapping[str, Entry]) -> dict[str, Tensors]:
    """A quantized model's ``state_dict``, as in ``save_pretrained``, is our own format under other names."""
    layers: dict[str, Tensors] = {}
    for name, entry in entries.items():
        stem, leaf = split(name)
        layers.setdefault(stem, {})[leaf] = entry
    for tensors in layers.values():
        if _FORM in tensors and _CODES in tensors:
            tensors["weight"], tensors[comfy.MARKER] = tensors.pop(_CODES), tensors.pop(_FORM)
        elif _is_left_of_a_tie(tensors):
            del tensors[_FORM]
            tensors.pop("weight", None)
    return layers


def _is_left_of_a_tie(tensors: Tensors) -> bool:
    """A file that holds shared tensors once has a tied layer's parts under the other layer's name."""
    has_form = _FORM in tensors and tensors[_FORM].dtype == torch.uint8
    return has_form and ("weight" not in tensors or not tensors["weight"].nbytes)


def _is_like_a_part(leaf: str) -> bool:
    return leaf in _KNOWN or leaf.startswith(("weight", sdnq.OLD_PREFIX)) or "scale" in leaf


def _is_as_we_write(leaf: str, entry: Entry) -> bool:
    if leaf == "input_scale":
        return (entry.shape, entry.dtype) == ((), torch.float32)
    return leaf != "pre_quant_scale" or len(entry.shape) == 1


def mistakable(plain: Iterable[str], names: Container[str]) -> list[str]:
    """Those of a model's ``plain`` tensors that a reader could take for something else."""
    return [
        stem + leaf
        for stem, leaf in map(split, plain)
        if leaf in (comfy.LEGACY_FLAG, _FORM)
        or (leaf != "weight" and f"{stem}weight" in names and _is_like_a_part(leaf))
    ]


def parts_of(
    tensors: Tensors,
    description: Any,
    *,
    in_model: Mapping[str, torch.dtype],
    saved_by_us: bool,
    is_sdnq: Callable[[], bool],
) -> Tensors:
    """The tensors of a layer that make up its quantized weight; none, if the weight is a plain tensor.

    ``in_model`` has the types of the model's tensors for this layer. ``saved_by_us`` is about the whole file.
    """
    weight = tensors["weight"]
    parts = {leaf: entry for leaf, entry in tensors.items() if _is_like_a_part(leaf)}
    if description is not None:
        needed, optional = comfy.tensor_names(description)
        if not comfy.is_ours(description):
            return {
                leaf: x for leaf, x in parts.items() if leaf in (*needed, *optional) or leaf not in in_model
            }
        # We write nothing that the format has no use for.
        optional = tuple(leaf for leaf in optional if leaf in parts and _is_as_we_write(leaf, parts[leaf]))
        return {
            leaf: x
            for leaf, x in parts.items()
            if leaf in needed or (leaf in optional and leaf not in in_model)
        }

    is_float = weight.dtype in (*FLOATS, torch.float64)
    if is_float and saved_by_us:
        return {}
    own = in_model.keys() - {"weight"}
    if in_model.get("weight") == weight.dtype and parts.keys() <= in_model.keys():
        return {}  # codes that the model decodes itself, or floats
    if not is_float:  # without its scales, the weight would be read wrongly and nothing would show it
        own -= {*_SIGNS, *(_INPUT_SCALES if weight.dtype in comfy.FP8_FORMATS else sdnq.TENSORS)}
    parts = {leaf: entry for leaf, entry in parts.items() if leaf not in own}
    if any(sign in parts for sign in (*_SIGNS, *_INPUT_SCALES * (not is_float))):
        return parts
    if "scale" in parts and len(weight.shape + parts["scale"].shape) > 2:
        return parts if not is_float or is_sdnq() else {}
    return parts if weight.dtype in comfy.FP8_FORMATS and len(weight.shape) == 2 else {}
