"""The fused ops of attention, and the choice of its blocks.

Heads are ``[B, H, S, D]``. Their tokens go in *blocks* of ``TOKENS``, of which the last may be short. A block
shares a scale, and is what sparse attention and a mask of keys keep or drop.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.ops import codes
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec
from qinductor.ops.fused import composite, define

TOKENS = 128
HEADS = (32, 64, 128)
LOG2_E = math.log2(math.e)
# A kernel rounds a block's weights against the largest of them, its *level*, so that light blocks keep their
# precision. A level lies at most so many doublings under the row's highest, which keeps the sums finite.
LEVEL_DEPTH = 16
# A key whose bias lies further than this under the best of its row is *dead*. Its weight is zero in float32
# unless its logit makes up nearly all of that. The usual -10000 is -9984 in bfloat16.
DEAD_GAP = 8192
# Heads lie in memory as the layer after attention reads them.
OUTPUT_ORDER = (0, 2, 1, 3)


def count_blocks(tokens: Any) -> Any:
    return (tokens + TOKENS - 1) // TOKENS


def block_spec(dtype: torch.dtype) -> QuantSpec:
    """Powers of two scale a score exactly, however large it is. The floor keeps their ratios finite."""
    return QuantSpec.shifting(dtype, widened=True, floor=2.0**-48)


def _blocks(x: Tensor) -> Tensor:
    """``[B, H, blocks, TOKENS, D]``, filled up with zeros."""
    count = count_blocks(x.shape[2])
    return F.pad(x, (0, 0, 0, count * TOKENS - x.shape[2])).unflatten(2, (count, TOKENS))


def _for_each_token(by_block: Tensor, tokens: Any, dim: int = 2) -> Tensor:
    return by_block.index_select(dim, torch.arange(tokens, device=by_block.device) // TOKENS)


def _is_listed(listed: Tensor, keys: Any) -> Tensor:
    """Whether each key is in one of the listed blocks."""
    numbers = torch.arange(count_blocks(keys), device=listed.device)
    return _for_each_token((listed[..., 1:, None] == numbers).any(-2), keys, 3)


def _swap(x: Tensor, first: int, second: int) -> Tensor:
    """Take each 16 columns as ``first`` × ``second`` pairs, and transpose those."""
    return x.unflatten(-1, (-1, first, second, 2)).transpose(-2, -3).flatten(-4)


def decode(
    q: Tensor, k: Tensor, v: Tensor, q_scales: Tensor, k_scales: Tensor, v_scales: Tensor
) -> list[Tensor]:
    """The heads that the codes of ``attend`` stand for, in float32."""
    v = _swap(v.float(), 4, 2).mT.flatten(2, 3).index_select(2, torch.arange(k.shape[2], device=v.device))
    pairs = ((q, q_scales), (k, k_scales), (v, v_scales))
    return [x.float() * _for_each_token(scales, x.shape[2])[..., None] for x, scales in pairs]


def _pool_fake(operands: list[Tensor], recipe: str, site: int) -> Tensor:
    batch, heads, tokens, width = recipes.shape(recipes.decode(operands, recipe))
    return operands[0].new_empty([batch, heads, count_blocks(tokens), width], dtype=torch.float32)


@define(_pool_fake)
def pool(operands: list[Tensor], recipe: str, site: int) -> Tensor:
    """Run a recipe, and sum each block of its heads: ``[B, H, blocks, D]`` in float32."""
    return _blocks(recipes.evaluate(recipes.decode(operands, recipe))).sum(3).contiguous()


def _quantize_blocks_fake(
    operands: list[Tensor], recipe: str, dtype: torch.dtype, transposed: bool, site: int
) -> Any:
    *leading, tokens, width = shape = recipes.shape(recipes.decode(operands, recipe))
    blocks, new = [*leading, count_blocks(tokens)], operands[0].new_empty
    return new([*blocks, width, TOKENS] if transposed else shape, dtype=dtype), new(
        blocks, dtype=torch.float32
    )


@define(_quantize_blocks_fake)
def quantize_blocks(
    operands: list[Tensor], recipe: str, dtype: torch.dtype, transposed: bool, site: int
) -> tuple[Tensor, Tensor]:
    """Run a recipe and quantize its heads by ``block_spec``: codes, and scales ``[B, H, blocks]``.

    ``transposed`` codes are ``[B, H, blocks, D, TOKENS]``, as FP8 matrix instructions need the values. Their
    tokens are in the order in which a thread holds its scores, so that no score need change threads.
    """
    x = recipes.evaluate(recipes.decode(operands, recipe))
    spec, blocks = block_spec(dtype), _blocks(x)
    scales, reciprocals = codes.scales_for(blocks.abs().amax((-2, -1)), spec)
    if transposed:
        scaled = _swap(blocks.mT, 2, 4) * reciprocals[..., None, None]
    else:
        scaled = x * _for_each_token(reciprocals, x.shape[2])[..., None]
    return codes.round_to_codes(scaled, dtype, spec).contiguous(), scales.contiguous()


def _attend_fake(q: Tensor, k: Tensor, v: Tensor, scale: float, dtype: torch.dtype, *_: Any) -> Tensor:
    return torch.empty_permuted(q.shape, OUTPUT_ORDER, dtype=dtype, device=q.device)


@define(_attend_fake)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    dtype: torch.dtype,
    site: int,
    q_scales: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    kept: Tensor | None = None,
    biased: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """``softmax(scale * q @ k.mT) @ v``, rounded to ``dtype`` and laid out in ``OUTPUT_ORDER``.

    With scales, all three come from ``quantize_blocks``, ``v`` transposed, and ``scale`` is ``1 / LOG2_E``.
    A kernel also rounds the softmax's weights to the type of ``v``.

    Float keys and values may have fewer heads than ``q``. Each then serves a group of neighbouring heads.

    ``kept`` lists the blocks of keys that are seen as they are. Alone it comes from ``select_blocks``, with a
    list for each block of queries. Or it comes from ``mask_blocks`` with ``biased``, which lists more blocks,
    and with the ``bias`` that is added to their logits. A query that sees no key gives zeros.
    """
    (queries, keys), mask = (q.shape[2], k.shape[2]), None
    if q_scales is not None and k_scales is not None and v_scales is not None:
        q, k, v = decode(q, k, v, q_scales, k_scales, v_scales)
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if kept is not None and biased is not None and bias is not None:
        added = bias.flatten(-2).index_select(3, torch.arange(keys, device=q.device))
        mask = torch.where(_is_listed(kept, keys), 0, added.where(_is_listed(biased, keys), -math.inf))
    elif kept is not None:
        mask = _for_each_token(_is_listed(kept, keys), queries)
    result = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, scale=scale).to(dtype)
    return result.permute(OUTPUT_ORDER).contiguous().permute(OUTPUT_ORDER)


FUSED_OPS = (pool, quantize_blocks, attend)


class Selection(NamedTuple):
    """What ``select_blocks`` reads from a tensor, so that no graph depends on it."""

    tau: float
    cap_pct: float
    leading_text: int
    trailing_text: int


def _select_blocks(q_sums: Tensor, k_sums: Tensor, tokens: int, scale: float, selection: Tensor) -> Tensor:
    """Which blocks of keys each block of queries keeps in self-attention, given the results of ``pool``.

    The result is ``[B, H, blocks, 1 + blocks]``. A row has their count, then their numbers in rising order,
    and is filled up with ``blocks``.
    """
    tau, cap_pct, leading_text, trailing_text = selection.unbind()
    number = torch.arange(blocks := q_sums.shape[2], device=q_sums.device)
    start = number * TOKENS
    size = (tokens - start).clamp(max=TOKENS)
    # With no matrix product and no sort, this is a few small kernels for any number of blocks.
    scores = (q_sums[..., None, :] * k_sums[..., None, :, :]).sum(-1) * scale / (size[:, None] * size)
    mass = scores + size.log()  # of all a block's keys, as a logarithm
    share = (mass - mass.amax(-1, keepdim=True)).exp()
    own, other = mass[..., :, None], mass[..., None, :]
    rank = ((other > own) | ((other == own) & (number < number[:, None]))).sum(-1)
    # In float32, 0.45 * 20 is a little under 9.
    chosen = ~(share < tau) & (rank + 1 <= cap_pct * blocks + 1e-4)

    is_text = (start < leading_text) | (start + size > tokens - trailing_text)
    kept = chosen | is_text | is_text[:, None] | (number == number[:, None])
    so_far = (kept[..., None, :] & (number <= number[:, None])).sum(-1)
    numbers = (so_far[..., None, :] <= number[:, None]).sum(-1)
    return torch.cat([so_far[..., -1:], numbers], -1).int()


def _mask_blocks(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``kept``, ``biased`` and ``bias`` for a boolean or additive mask of keys, ``[B or 1, H or 1, 1, S]``.

    The first two are like a row of ``select_blocks``. A block is ``kept`` if it is whole and its bias is
    zero, and is in neither if all its keys are dead. The bias is ``[..., blocks, TOKENS]`` in float32, and
    ``-inf`` for dead keys and past the last key.
    """
    if mask.dtype == torch.bool:
        bias = torch.zeros_like(mask, dtype=torch.float32).where(mask, -math.inf)
    else:
        bias = mask.float()
        dead = (bias.amax(-1, keepdim=True) - bias > DEAD_GAP) | (bias == -math.inf)
        # The floor swallows a logit as the lowest float does, and stays finite when a kernel scales it.
        bias = bias.clamp(min=-(2.0**64)).masked_fill(dead, -math.inf)
    keys = mask.shape[-1]
    key = torch.arange(count_blocks(keys) * TOKENS, device=mask.device).view(-1, TOKENS)
    bias = bias[..., key.clamp(max=keys - 1)].masked_fill(key >= keys, -math.inf)
    plain = (bias == 0).all(-1)
    return _list(plain), _list((bias != -math.inf).any(-1) & ~plain), bias


def _list(chosen: Tensor) -> Tensor:
    """The count comes of the same sum as the numbers, so that both lists of a mask share two kernels."""
    place = torch.arange(chosen.shape[-1] + 1, device=chosen.device)[:, None]
    number, chosen = place[:-1], chosen[..., None, :]
    so_far = (chosen & (number >= number.T)).sum(-1)
    return torch.where(place == 0, chosen, so_far[..., None, :] < place).sum(-1, dtype=torch.int32)


SELECT_BLOCKS = composite(_select_blocks)
MASK_BLOCKS = composite(_mask_blocks)
