"""The fused ops of attention.

Heads are ``[B, H, S, D]``. Their tokens go in *blocks* of ``TOKENS``, of which the last may be short. A block
shares a scale, and is what sparse attention and a mask of keys keep or drop. Keys and values may have fewer
heads than the queries. Each then serves a group of neighbouring heads.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.ops import codes, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec
from qinductor.ops.fused import define

TOKENS = 128
WIDTH_STEP, WIDEST = 8, 256  # of a head
LOG2_E = math.log2(math.e)
# A kernel rounds a block's weights against the largest of them, its *level*, so that light blocks keep their
# precision. A level lies at most so many doublings under the row's highest, which keeps the sums finite.
LEVEL_DEPTH = 16
# It swallows a logit as the lowest float does, and stays finite when a kernel scales it.
LOWEST_BIAS = -(2.0**64)
# Heads lie in memory as the layer after attention reads them.
OUTPUT_ORDER = (0, 2, 1, 3)
# So many queries stand for their block when the blocks of keys are chosen. Its mean query would miss
# what each query sees near itself.
SAMPLES, SAMPLE_SHIFT = 4, 13


def count_blocks(tokens: Any, size: int = TOKENS) -> Any:
    return (tokens + size - 1) // size


def padded(width: int) -> int:
    """The power of two, of at least one 8-bit matrix instruction's depth, that holds a head."""
    return max(32, 1 << (int(width) - 1).bit_length())


def block_spec(dtype: torch.dtype) -> QuantSpec:
    """Floats get a power of two, which scales a score exactly however large it is.

    Float16 gets e4m3's range, so that a block's sum fits it. The floor keeps the ratios of scales finite.
    """
    if dtype == torch.int8:
        return QuantSpec.filling(dtype, floor=2.0**-48)
    ranged_like = torch.float8_e4m3fn if dtype == torch.float16 else dtype
    return QuantSpec.shifting(ranged_like, widened=True, floor=2.0**-48)


def is_transposed(role: str, dtype: torch.dtype) -> bool:
    return role == "values" and dtype.itemsize == 1


def tokens_a_scale(role: str, dtype: torch.dtype) -> int:
    """A query's own scale costs the kernel nothing. A key's would cost a product for each score."""
    return 1 if role == "queries" and dtype == torch.int8 else TOKENS


def in_blocks(x: Tensor, size: int = TOKENS) -> Tensor:
    """``[B, H, blocks, size, D]``, filled up with zeros."""
    count = count_blocks(x.shape[2], size)
    return F.pad(x, (0, 0, 0, count * size - x.shape[2])).unflatten(2, (count, size))


def _for_each_token(by_run: Tensor, tokens: Any, dim: int = 2, run: int = TOKENS) -> Tensor:
    return by_run.index_select(dim, torch.arange(tokens, device=by_run.device) // run)


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _swap(x: Tensor, first: int, second: int) -> Tensor:
    """Take each 16 columns as ``first`` × ``second`` pairs, and transpose those."""
    return x.unflatten(-1, (-1, first, second, 2)).transpose(-2, -3).flatten(-4)


def decode(x: Tensor, scales: Tensor | None, role: str, tokens: Any) -> Tensor:
    """What the results of ``quantize_blocks`` stand for, in float32. Heads without scales are floats."""
    if scales is None:
        return x.float()
    run, values = tokens_a_scale(role, x.dtype), x.float()
    if is_transposed(role, x.dtype):
        values = _for_each_token(_swap(values, 4, 2).mT.flatten(2, 3), tokens, run=1)
    return values * _for_each_token(scales, tokens, run=run)[..., None]


def _pool_fake(operands: list[Tensor], recipe: str, site: int, run: int = TOKENS) -> Tensor:
    batch, heads, tokens, width = recipes.shape(recipes.decode(operands, recipe))
    return operands[0].new_empty([batch, heads, count_blocks(tokens, run), width], dtype=torch.float32)


@define(_pool_fake)
def pool(operands: list[Tensor], recipe: str, site: int, run: int = TOKENS) -> Tensor:
    """Run a recipe, and sum each ``run`` of its heads' tokens: ``[B, H, runs, D]`` in float32."""
    return in_blocks(recipes.evaluate(recipes.decode(operands, recipe)), run).sum(3).contiguous()


def _quantize_blocks_fake(
    operands: list[Tensor], recipe: str, dtype: torch.dtype, role: str, site: int
) -> Any:
    *leading, tokens, width = recipes.shape(recipes.decode(operands, recipe))
    blocks, new = count_blocks(tokens), operands[0].new_empty
    shape = [tokens, width if role == "values" else padded(width)]
    return (
        new([*leading, *([blocks, width, TOKENS] if is_transposed(role, dtype) else shape)], dtype=dtype),
        new([*leading, tokens if tokens_a_scale(role, dtype) == 1 else blocks], dtype=torch.float32),
    )


@define(_quantize_blocks_fake)
def quantize_blocks(
    operands: list[Tensor], recipe: str, dtype: torch.dtype, role: str, site: int
) -> tuple[Tensor, Tensor]:
    """Run a recipe and quantize its heads by ``block_spec``: codes, and scales ``[B, H, blocks or S]``.

    The ``role`` is "queries", "keys" or "values". The first two are ``padded`` with zeros. In INT8 they are
    then rotated, which keeps their products and spreads an outlier channel over the whole head.

    Eight-bit values are ``[B, H, blocks, D, TOKENS]``, as the matrix instructions need them. Their tokens
    are in the order in which a thread holds its scores, so that no score need change threads.
    """
    x = recipes.evaluate(recipes.decode(operands, recipe))
    if role != "values":
        x = F.pad(x, (0, padded(x.shape[3]) - x.shape[3]))
    if dtype == torch.int8:
        x = prims.rotate(x, group=int(x.shape[3]))
    spec, run = block_spec(dtype), tokens_a_scale(role, dtype)
    amax = x.abs().amax(-1) if run == 1 else in_blocks(x).abs().amax((-2, -1))
    scales, reciprocals = codes.scales_for(amax, spec)
    scaled = x * _for_each_token(reciprocals, x.shape[2], run=run)[..., None]
    if is_transposed(role, dtype):
        scaled = _swap(in_blocks(scaled).mT, 2, 4)
    return codes.round_to_codes(scaled, dtype, spec).contiguous(), scales.contiguous()


def sample_queries(q: Tensor) -> Tensor:
    """``SAMPLES`` of each block. Even steps would keep to a few columns of an image, so they vary."""
    number, gap = torch.arange(count_blocks(q.shape[2]) * SAMPLES, device=q.device), TOKENS // SAMPLES
    start, place = number // SAMPLES * TOKENS, number % SAMPLES * gap + number * SAMPLE_SHIFT % gap
    return q.index_select(2, start + place * (q.shape[2] - start).clamp(max=TOKENS) // TOKENS)


def _weigh_blocks_fake(q: Tensor, k: Tensor, *_: Any) -> Tensor:
    shape = [*q.shape[:2], count_blocks(q.shape[2]), count_blocks(k.shape[2]), SAMPLES]
    return k.new_empty(shape, dtype=torch.float32)


@define(_weigh_blocks_fake)
def weigh_blocks(q: Tensor, k: Tensor, scale: float, site: int, bias: Tensor | None = None) -> Tensor:
    """The ``logsumexp`` of each sampled query's logits over each block of keys. ``bias`` is ``attend``'s.

    The result is ``[B, H, blocks of queries, blocks of keys, SAMPLES]``. A kernel multiplies in 16 bits.
    """
    logits = scale * sample_queries(q).float() @ _for_each_head(k, q).float().mT
    blocks = count_blocks(k.shape[2])
    logits = F.pad(logits, (0, blocks * TOKENS - k.shape[2]), value=-math.inf).unflatten(3, (blocks, TOKENS))
    if bias is not None:
        logits = (logits + bias).where(bias != -math.inf, -math.inf)
    return logits.logsumexp(-1).unflatten(2, (-1, SAMPLES)).mT.contiguous()


def _attend_fake(q: Tensor, k: Tensor, v: Tensor, scale: float, dtype: torch.dtype, *_: Any) -> Tensor:
    return torch.empty_permuted([*q.shape[:3], v.shape[3]], OUTPUT_ORDER, dtype=dtype, device=q.device)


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
    pooled_k: Tensor | None = None,
    pooled_v: Tensor | None = None,
    pooled_k_scales: Tensor | None = None,
    pooled_v_scales: Tensor | None = None,
    pooled_bias: Tensor | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """``softmax(scale * q @ k.mT) @ v``, rounded to ``dtype`` and laid out in ``OUTPUT_ORDER``.

    With scales, all three come from ``quantize_blocks``, and ``scale`` is ``1 / LOG2_E``. A kernel also
    rounds the softmax's weights to the type of ``v``. A query that sees no key gives zeros.

    Queries see all keys, unless one of three things narrows them:

    - ``kept`` lists the blocks of keys that they see as they are, and ``biased`` those that they see with
      ``bias`` added to the logits. ``ops/key_blocks.py`` makes these. The *pooled* keys and values stand for
      the other blocks. They fill whole blocks, and have a bias for each block of queries.
    - ``mask`` is boolean or additive, and broadcasts to the scores.
    - A ``causal`` query sees the keys up to its own number.
    """
    (queries, keys), device = (q.shape[2], k.shape[2]), q.device
    q, k = decode(q, q_scales, "queries", queries), decode(k, k_scales, "keys", keys)
    v = decode(v, v_scales, "values", keys)
    if mask is not None and mask.is_floating_point():
        mask = mask.float().clamp(min=LOWEST_BIAS).where(mask != -math.inf, -math.inf)
    if kept is not None:
        by_block = torch.zeros((), device=device).where(_is_listed(kept, keys), -math.inf)
        if biased is not None and bias is not None:
            by_block = bias.flatten(-2)[..., :keys].where(_is_listed(biased, keys), by_block)
        if pooled_k is not None and pooled_v is not None and pooled_bias is not None:
            k = torch.cat([k, decode(pooled_k, pooled_k_scales, "keys", pooled_k.shape[2])], 2)
            v = torch.cat([v, decode(pooled_v, pooled_v_scales, "values", pooled_k.shape[2])], 2)
            by_block = torch.cat([by_block, pooled_bias], 3)
        mask = by_block if by_block.shape[2] == 1 else _for_each_token(by_block, queries)
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    result = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale).to(dtype)
    return result.permute(OUTPUT_ORDER).contiguous().permute(OUTPUT_ORDER)


def _is_listed(listed: Tensor, keys: Any) -> Tensor:
    """Whether each key is in one of the listed blocks."""
    numbers = torch.arange(count_blocks(keys), device=listed.device)
    return _for_each_token((listed[..., 1:, None] == numbers).any(-2), keys, 3)


FUSED_OPS = (pool, quantize_blocks, weigh_blocks, attend)
