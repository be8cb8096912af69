"""Heads for attention, and the operands of ``attend`` that are made of them."""

import torch

from qinductor.ops import attention, key_blocks
from qinductor.ops.attention import LOG2_E

FP8 = torch.float8_e4m3fn


def heads(tokens, width=32, batch=1, count=2, dtype=torch.float32, device="cpu"):
    """Lying in memory as a layer writes them. Each block has a size of its own."""
    sizes = 2 ** torch.randint(-1, 2, (batch, tokens // 128 + 1, count, 1)).float().repeat_interleave(128, 1)
    return (
        (torch.randn(batch, tokens, count, width) * sizes[:, :tokens] / 2).to(device, dtype).transpose(1, 2)
    )


def select(q, k, coverage=1.0, tau=0.0, cap_pct=0.45, text=(0, 0), bias=None):
    """``kept``, ``biased`` and ``pooled_bias``."""
    masses = attention.weigh_blocks(q, k, q.shape[3] ** -0.5, 0, bias)
    selection = torch.tensor(key_blocks.Selection(coverage, tau, cap_pct, *text), device=q.device)
    sizes = q.shape[2], k.shape[2], key_blocks.pooled_run(k.shape[2])
    return key_blocks.SELECT_BLOCKS(masses, *sizes, selection, bias)


def operands(q, k, v, codes=None, values=FP8, mask=None, **selection):
    """The tensors of ``attend`` by name, and its scale. Given a ``selection``, they are sparse."""
    given, scale, keys, live = {"q": q, "k": k, "v": v}, q.shape[3] ** -0.5, k.shape[2], None
    if mask is not None:
        given |= zip(("kept", "biased", "bias"), key_blocks.MASK_BLOCKS(mask), strict=True)
        live = key_blocks.LIVE_KEYS(mask)
    if selection:
        chosen, run = select(q, k, bias=given.get("bias"), **selection), key_blocks.pooled_run(keys)
        given |= zip(("kept", "biased", "pooled_bias"), chosen, strict=True)
        for name in "kv":
            sums = attention.pool([given[name] * (1 if live is None else live)], "t0", 0, run)
            given[f"pooled_{name}"] = key_blocks.MEAN_RUNS(sums, keys, run, live, q.dtype)
        if mask is None:
            del given["biased"]
    if codes:
        given["q"], scale = q.float() * scale * LOG2_E, 1 / LOG2_E
        for name in [name for name in given if name.removeprefix("pooled_") in ("q", "k", "v")]:
            role = {"q": "queries", "k": "keys", "v": "values"}[name[-1]]
            dtype = values if role == "values" else codes
            given[name], given[f"{name}_scales"] = attention.quantize_blocks(
                [given[name]], "t0", dtype, role, 0
            )
    return given, scale


def attend(q, k, v, *args, **kwargs):
    """By the definition."""
    given, scale = operands(q, k, v, *args, **kwargs)
    return attention.attend(**given, scale=scale, dtype=q.dtype, site=0)
