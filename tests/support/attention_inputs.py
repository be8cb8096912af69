"""Heads for attention, and the blocks that sparse attention keeps of them."""

import torch

from qinductor.ops import attention
from qinductor.ops.attention import Selection


def heads(tokens, width=32, batch=1, count=2, dtype=torch.float32, device="cpu"):
    """Lying in memory as a layer writes them. Each block has a size of its own."""
    sizes = 2 ** torch.randint(-1, 2, (batch, tokens // 128 + 1, count, 1)).float().repeat_interleave(128, 1)
    return (
        (torch.randn(batch, tokens, count, width) * sizes[:, :tokens] / 2).to(device, dtype).transpose(1, 2)
    )


def select(q, k, tau=0.05, cap_pct=0.45, text=(0, 0)):
    sums = (attention.pool([x], "t0", 0) for x in (q, k))
    selection = torch.tensor(Selection(tau, cap_pct, *text), dtype=torch.float32, device=q.device)
    return attention.SELECT_BLOCKS(*sums, q.shape[2], q.shape[3] ** -0.5, selection)
