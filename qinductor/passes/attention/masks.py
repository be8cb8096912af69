"""Read the mask of a call of attention, and hand it to ``attend``."""

import operator

from torch.fx import Node

from qinductor import _torch
from qinductor.ops import key_blocks
from qinductor.passes.analysis import nodes
from qinductor.passes.attention.sdpa import Attention


def why_unread(call: Attention) -> str | None:
    mask = call.given("attn_mask")
    if mask is None:
        return None
    if (
        _torch.is_subclass(nodes.value(mask))
        or mask.meta.get("reshaped_in_place")
        or nodes.value(mask).dim() < 2
    ):
        return "its mask is not a plain matrix"
    return "it has a mask and is causal" if call.is_causal else None


def _is_alike_along(call: Attention, dim: int) -> bool:
    mask = nodes.value(call.given("attn_mask"))
    return mask.dim() < -dim or nodes.equal([mask.shape[dim]], [1]) or nodes.equal([mask.stride(dim)], [0])


def is_alike_in_heads(call: Attention) -> bool:
    return _is_alike_along(call, -3)


def is_of_keys(call: Attention) -> bool:
    """Whether it has an entry for each key, which all the queries share."""
    columns, keys = nodes.value(call.given("attn_mask")).shape[-1], nodes.value(call.heads[1]).shape[2]
    return _is_alike_along(call, -2) and nodes.tie([columns], [keys])


def emit_operands(call: Attention) -> dict[str, Node]:
    """By their names. What ``expand`` has repeated is taken once."""
    at, mask = call.node, call.given("attn_mask")
    if mask is None:
        return {}
    mask = nodes.emit_with_rank(at, mask, 4)
    for dim in (-4, -3, -2):
        if _is_alike_along(call, dim) and not nodes.equal([nodes.value(mask).shape[dim]], [1]):
            mask = nodes.emit(at, "narrow", mask, dim, 0, 1)
    if not is_of_keys(call):
        return {"mask": mask}
    blocks = nodes.emit(at, key_blocks.MASK_BLOCKS, mask)
    return {
        name: nodes.emit(at, operator.getitem, blocks, index)
        for index, name in enumerate(("kept", "biased", "bias"))
    }
