"""Which blocks of keys ``attend`` reads: those that a mask leaves, and those that sparse attention keeps.

A *list* is a count, then so many numbers of blocks in rising order, filled up with the number of blocks.
Lists are ``[B or 1, H or 1, blocks of queries or 1, 1 + blocks]``. Only ``keep_blocks`` has its own kernel.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.ops.attention import LOWEST_BIAS, TOKENS, count_blocks, in_blocks
from qinductor.ops.fused import composite, define

# A key whose bias lies further than this under the best of its row is *dead*. Its weight is zero in float32
# unless its logit makes up nearly all of that. The usual -10000 is -9984 in bfloat16.
DEAD_GAP = 8192


class Selection(NamedTuple):
    """What ``select_blocks`` reads from a tensor, so that no graph depends on it."""

    coverage: float
    tau: float
    cap_pct: float
    leading_text: int
    trailing_text: int


def pooled_run(keys: Any) -> int:
    """How many tokens a pooled key stands for: few, while all fit the one block that they cost anyway."""
    return next((run for run in (16, 32, 64) if keys <= run * TOKENS), TOKENS)


def _mask_blocks(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``kept``, ``biased`` and ``bias`` for a boolean or additive mask of keys, ``[B or 1, H or 1, 1, S]``.

    A block is ``kept`` if it is whole and its bias is zero, and is in neither list if all its keys are dead.
    The bias is ``[..., blocks, TOKENS]`` in float32, and ``-inf`` for dead keys and past the last key.
    """
    bias = _as_bias(mask)
    key, keys = _numbered(mask.shape[-1], mask.device), mask.shape[-1]
    bias = bias[..., key.clamp(max=keys - 1)].masked_fill(key >= keys, -math.inf)
    plain, biased = _kinds(bias)
    return _list(plain), _list(biased), bias


def _as_bias(mask: Tensor) -> Tensor:
    """In float32, and ``-inf`` where a key is dead."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=torch.float32).where(mask, -math.inf)
    bias = mask.float()
    dead = (bias.amax(-1, keepdim=True) - bias > DEAD_GAP) | (bias == -math.inf)
    return bias.clamp(min=LOWEST_BIAS).masked_fill(dead, -math.inf)


def _numbered(tokens: Any, device: torch.device) -> Tensor:
    return torch.arange(count_blocks(tokens) * TOKENS, device=device).view(-1, TOKENS)


def _kinds(bias: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each block needs no bias, and whether it has live keys that do."""
    plain = (bias == 0).all(-1)
    return plain, (bias != -math.inf).any(-1) & ~plain


def _list(chosen: Tensor) -> Tensor:
    """The count comes of the same sum as the numbers, so that both lists of a mask share two kernels."""
    place = torch.arange(chosen.shape[-1] + 1, device=chosen.device)[:, None]
    number, chosen = place[:-1], chosen[..., None, :]
    so_far = (chosen & (number >= number.T)).sum(-1)
    return torch.where(place == 0, chosen, so_far[..., None, :] < place).sum(-1, dtype=torch.int32)


def _live_keys(mask: Tensor) -> Tensor:
    """``[B or 1, 1, S, 1]``: 0 for a key that is dead in every head and for every query, and otherwise 1."""
    return (_as_bias(mask) != -math.inf).any(2).any(1).float()[:, None, :, None]


def _mean_keys(sums: Tensor, keys: int, live: Tensor | None) -> Tensor:
    """``[B, H, 1, D]``, given the result of ``pool`` on the live keys."""
    return sums.sum(2, keepdim=True) / (keys if live is None else live.sum(2, keepdim=True).clamp(min=1))


def _mean_runs(sums: Tensor, keys: int, run: int, live: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The pooled keys or values, given ``pool`` of the live ones. They repeat to fill their last block."""
    each = sums.new_ones(1, 1, keys, 1) if live is None else live
    sizes = in_blocks(each, run).sum(3)
    # Zeros would lie far from the mean key, and so take up the range of the codes.
    means = (sums / sizes).where(sizes > 0, _mean_keys(sums, keys, live))
    return means.index_select(2, _numbered(means.shape[2], sums.device).flatten() % means.shape[2]).to(dtype)


def _keep_blocks_fake(
    masses: Tensor, selection: Tensor, always: Tensor, kinds: Tensor, sizes: Tensor, *_: Any
) -> Any:
    *rows, blocks = masses.shape[:-1]
    lists = (masses.new_empty([*rows, 1 + blocks], dtype=torch.int32) for _ in range(2))
    return *lists, masses.new_empty([*rows, sizes.shape[3]])


@define(_keep_blocks_fake)
def keep_blocks(
    masses: Tensor, selection: Tensor, always: Tensor, kinds: Tensor, sizes: Tensor, run: int, site: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Keep the heaviest blocks of keys, and those that ``always`` marks for each block of queries.

    ``kinds`` is 1 for a plain block, 2 for a biased one and 0 for a dead one. ``sizes`` is the bias of each
    pooled key while its block is skipped. Both are ``[B or 1, H or 1, 1, ...]``.
    """
    coverage, tau, cap_pct, *_ = selection.unbind()
    share, blocks = masses.softmax(3).mean(4), masses.shape[3]
    ranked, order = share.sort(dim=-1, descending=True, stable=True)
    # A NaN fails every comparison, which keeps its block. In float32, 0.45 * 20 is a little under 9.
    is_spare = ((ranked.cumsum(-1) - ranked >= coverage) & (coverage < 1)) | (ranked < tau * ranked[..., :1])
    is_spare |= torch.arange(1, blocks + 1, device=masses.device) > cap_pct * blocks + 1e-4
    chosen = torch.zeros_like(is_spare).scatter(-1, order, ~is_spare) | always
    owner = (torch.arange(sizes.shape[3], device=masses.device) * run // TOKENS).clamp(max=blocks - 1)
    pooled = sizes.where(~chosen.index_select(3, owner), -math.inf)
    return _list(chosen & (kinds == 1)), _list(chosen & (kinds == 2)), pooled.contiguous()


def _select_blocks(
    masses: Tensor, queries: int, keys: int, run: int, selection: Tensor, bias: Tensor | None, site: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """``kept``, ``biased`` and ``pooled_bias`` in self-attention, given the result of ``weigh_blocks``.

    The queries are the last of the keys. ``bias`` is from ``mask_blocks``; without it, no block is biased.
    """
    *_, leading_text, trailing_text = selection.unbind()

    def holds_text(start: Tensor) -> Tensor:
        return (start < leading_text) | ((start + TOKENS).clamp(max=keys) > keys - trailing_text)

    key = _numbered(keys, masses.device)
    start = key[:, 0]
    own = keys - queries + torch.arange(masses.shape[2], device=masses.device)[:, None] * TOKENS
    always = holds_text(start) | holds_text(own) | ((start - own).abs() < TOKENS)

    if bias is None:
        bias = torch.zeros_like(key, dtype=torch.float32).where(key < keys, -math.inf)[None, None, None]
        kinds = torch.ones_like(bias[..., 0], dtype=torch.int32)
    else:
        plain, biased = _kinds(bias)
        kinds = plain.int() + 2 * biased.int()
    sizes = bias.unflatten(-1, (-1, run)).logsumexp(-1).flatten(-2)
    sizes = F.pad(sizes, (0, count_blocks(sizes.shape[3]) * TOKENS - sizes.shape[3]), value=-math.inf)
    return keep_blocks(masses, selection, always, kinds, sizes, run, site)


MASK_BLOCKS = composite(_mask_blocks)
LIVE_KEYS = composite(_live_keys)
MEAN_KEYS = composite(_mean_keys)
MEAN_RUNS = composite(_mean_runs)
SELECT_BLOCKS = composite(_select_blocks)
