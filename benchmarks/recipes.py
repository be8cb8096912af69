"""Ways to approximate attention, in plain PyTorch. Heads are ``[B, H, S, D]``."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.ops import attention, key_blocks
from qinductor.ops.attention import TOKENS, in_blocks
from qinductor.ops.key_blocks import Selection


def _to_int8(x: Tensor, groups: Tensor) -> Tensor:
    """Tokens with one number in ``groups`` share a scale."""
    own = x.abs().amax(-1)
    amax = torch.zeros_like(own).scatter_reduce(-1, groups.expand_as(own), own, "amax")[..., groups, None]
    return (x * 127 / amax).round() * amax / 127


def _to_e4m3(x: Tensor, amax: Tensor | float) -> Tensor:
    return (x * 448 / amax).to(torch.float8_e4m3fn).float() * amax / 448


def sage_attention_2(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The roundings of SageAttention 2 (arXiv 2411.10958) with INT8, and all else in float32.

    A thread's rows share a scale: 4 of each 32 queries, and 16 of each 64 keys. Values have one for each
    channel. Weights are rounded against the running maximum, 64 keys at a time.
    """
    q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    query, key = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
    q = _to_int8(q, query // 32 * 8 + query % 8)
    k = _to_int8(k - k.mean(2, keepdim=True), key // 64 * 4 + key % 8 // 2)
    logits = (q @ k.mT / q.shape[3] ** 0.5).masked_fill(causal & (key > query[:, None]), -math.inf)
    steps = F.pad(logits, (0, -len(key) % 64), value=-math.inf).unflatten(-1, (-1, 64))
    levels = steps.amax(-1, keepdim=True).cummax(-2)[0]
    weights, fading = (steps - levels).exp(), (levels - levels[..., -1:, :]).exp()
    rounded = (_to_e4m3(weights, 1.0) * fading).flatten(-2)[..., : len(key)]
    return rounded @ _to_e4m3(v, v.abs().amax(2, keepdim=True)) / (weights * fading).sum((-2, -1))[..., None]


def dropping_blocks(q: Tensor, k: Tensor, v: Tensor, cap_pct: float) -> Tensor:
    """Keeps each block itself and the best by the product of their means, and drops the rest."""
    sizes = in_blocks(torch.ones_like(q[..., :1], dtype=torch.float32)).sum(3)
    q_means, k_means = (in_blocks(x.float()).sum(3) / sizes for x in (q, k))
    masses = q_means @ k_means.mT / q.shape[3] ** 0.5 + sizes.mT.log()
    best = masses.topk(int(cap_pct * sizes.shape[2] + 1e-4))[1]
    kept = (
        torch.eye(sizes.shape[2], dtype=torch.bool, device=q.device).expand_as(masses).scatter(-1, best, True)
    )
    block = torch.arange(q.shape[2], device=q.device) // TOKENS
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), kept[:, :, block][..., block])


def select_blocks(q: Tensor, k: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    """qinductor's lists of kept blocks, and the bias of its pooled keys."""
    masses, run = attention.weigh_blocks(q, k, q.shape[3] ** -0.5, 0), key_blocks.pooled_run(k.shape[2])
    settings = torch.tensor(selection, device=q.device)
    return key_blocks.SELECT_BLOCKS(masses, q.shape[2], k.shape[2], run, settings, None)[::2]


def share_kept(q: Tensor, k: Tensor, selection: Selection) -> float:
    kept = select_blocks(q, k, selection)[0]
    return kept[..., 0].float().mean().item() / (kept.shape[3] - 1)


def spike(q: Tensor, k: Tensor, v: Tensor, selection: Selection) -> Tensor:
    """The definition of qinductor's sparse attention."""
    (kept, bias), run = select_blocks(q, k, selection), key_blocks.pooled_run(keys := k.shape[2])
    pooled = {
        name: key_blocks.MEAN_RUNS(attention.pool([x], "t0", 0, run), keys, run, None, x.dtype)
        for name, x in (("pooled_k", k), ("pooled_v", v))
    }
    return attention.attend(q, k, v, q.shape[3] ** -0.5, q.dtype, 0, kept=kept, pooled_bias=bias, **pooled)
