"""FLUX.1's names in Black Forest Labs' files, which ComfyUI uses too, and in diffusers.

A tensor of the file is one or more of diffusers', one below the other. No layout's groups cross rows, so
going from the file to the model needs no new codes.
"""

import re
from collections.abc import Iterable

_EMBEDDERS = {
    "time_in": "timestep_embedder",
    "vector_in": "text_embedder",
    "guidance_in": "guidance_embedder",
}
_QKV = "attn.to_q attn.to_k attn.to_v"
_OUTSIDE_BLOCKS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    **{f"{own}.in_layer": f"time_text_embed.{name}.linear_1" for own, name in _EMBEDDERS.items()},
    **{f"{own}.out_layer": f"time_text_embed.{name}.linear_2" for own, name in _EMBEDDERS.items()},
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
_DOUBLE_BLOCK = {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_attn.qkv": _QKV,
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE_BLOCK = {
    "modulation.lin": "norm.linear",
    "linear1": f"{_QKV} proj_mlp",
    "linear2": "proj_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_BLOCKS = {
    "transformer_blocks": ("double_blocks", _DOUBLE_BLOCK),
    "single_transformer_blocks": ("single_blocks", _SINGLE_BLOCK),
}


def file_names(model_names: Iterable[str]) -> dict[str, list[str]] | None:
    """For each tensor of a BFL file, the model's tensors in it. None for any model but FLUX.1."""
    names = set(model_names)
    layers = {own: [name] for own, name in _OUTSIDE_BLOCKS.items()}
    blocks = {
        found.groups() for name in names if (found := re.match(rf"({'|'.join(_BLOCKS)})\.(\d+)\.", name))
    }
    for kind, index in sorted(blocks):
        own_kind, table = _BLOCKS[kind]
        for own, parts in table.items():
            layers[f"{own_kind}.{index}.{own}"] = [f"{kind}.{index}.{part}" for part in parts.split()]
    found_names = {}
    for own, held in layers.items():
        for ending in ("weight", "bias"):
            if names.issuperset(tensors := [f"{part}.{ending}" for part in held]):
                found_names[f"{own}.{'scale' if own.endswith('_norm') else ending}"] = tensors
    return found_names if blocks and sum(map(len, found_names.values())) == len(names) else None


def is_diffusers_name(name: str) -> bool:
    return "single_transformer_blocks." in name


def spellings(file_name: str) -> tuple[str, ...]:
    """ComfyUI also writes a norm's ``scale`` as ``weight``."""
    return (file_name, file_name.replace("_norm.scale", "_norm.weight"))


def has_swapped_halves(file_name: str) -> bool:
    """The file has the shift before the scale, and diffusers the reverse."""
    return "final_layer.adaLN_modulation.1." in file_name
