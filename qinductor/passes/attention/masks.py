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


def covers_keys(call: Attention) -> bool:
    """Whether it has an entry for each key."""
    return nodes.tie(nodes.value(call.given("attn_mask")).shape[-1:], [nodes.value(call.heads[1]).shape[2]])


def is_of_keys(call: Attention) -> bool:
    """Whether all the queries share an entry for each key."""
    return _is_alike_along(call, -2) and covers_keys(call)


def emit_mask(call: Attention) -> Node:
    """With four dimensions. What ``expand`` has repeated is taken once."""
    mask = nodes.emit_with_rank(call.node, call.given("attn_mask"), 4)
    for dim in (-4, -3, -2):
        if _is_alike_along(call, dim) and not nodes.equal([nodes.value(mask).shape[dim]], [1]):
            mask = nodes.emit(call.node, "narrow", mask, dim, 0, 1)
    return mask


def emit_operands(call: Attention) -> dict[str, Node]:
    """Those of ``attend``, by their names."""
    if call.given("attn_mask") is None:
        return {}
    if not is_of_keys(call):
        return {"mask": emit_mask(call)}
    blocks = nodes.emit(call.node, key_blocks.MASK_BLOCKS, emit_mask(call))
    names = enumerate(("kept", "biased", "bias"))
    return {name: nodes.emit(call.node, operator.getitem, blocks, index) for index, name in names}
