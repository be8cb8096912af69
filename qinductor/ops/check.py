"""The correctness check: random arguments to run a candidate on, and what is wrong with its results."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch
from qinductor.ops import fused
from qinductor.ops import recipe as recipes
from qinductor.ops.registry import Arguments

# Two right results differ at most by two independent roundings to FP8, which leave 28 dB.
_LEAST_DECIBELS = 20
_CODE_DEVIATION = 32
_FACTORS = ("x_scales", "w_scales", "up_scales", "w_blocks", "x_groups", "tables")


def examples(calls: Sequence[Arguments]) -> list[dict[str, Any]]:
    """The calls with noise in their tensors. Products, biases and residuals come out alike in size."""
    generator = torch.Generator(_torch.tensors_in(calls)[0].device).manual_seed(0)
    scales = {id(x): _scale(call) for call in calls for x in _factors(call)}
    return _torch.tree_map_only(Tensor, lambda x: noise(x, generator, scales.get(id(x))), [*map(dict, calls)])


def _factors(call: Arguments) -> list[Tensor]:
    """The float32 tensors that a product is multiplied by."""
    found = [call.get(name) for name in _FACTORS]
    if "x" in call and "recipe" in call:  # the recipe of a product
        recipe = recipes.decode([fused.PRODUCT, *call["operands"]], call["recipe"])
        found += recipes.rescale_operands(recipe)[:2]
    return [x for x in _torch.tensors_in(found) if x.dtype == torch.float32]


def _scale(call: Arguments) -> float:
    """A power of two whose square brings a sum of products of codes to a little under 1."""
    depth = _torch.hint(call["w"].numel()) / _torch.hint(call["w"].shape[0])
    return 2.0 ** -round(math.log2(2 * _CODE_DEVIATION * depth**0.25))


def noise(like: Tensor, generator: torch.Generator, scale: float | None) -> Tensor:
    """With a ``scale``, positive factors of about that size."""
    sizes, strides = [*map(_torch.hint, like.shape)], [*map(_torch.hint, like.stride())]
    length = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    values = torch.randn(length, generator=generator, device=like.device, dtype=torch.bfloat16)
    if scale:  # as bytes, these are modest numbers in e8m0 and finite ones in e4m3
        values = 125 + (values > 0) if like.dtype == torch.uint8 else (1 + (values > 0)) * scale
    elif like.dtype.itemsize == 1:
        values = values.mul_(_CODE_DEVIATION).clamp_(-127, 127)
        if like.dtype in (torch.uint8, torch.bool):  # as FP8, these are finite
            values = values.to(torch.int8).view(torch.uint8) & 0xBF
    elif not like.dtype.is_floating_point:
        values = values > 0  # an index into a table, which has two rows or more
    return values.to(like.dtype).as_strided(sizes, strides)


def fault(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    decibels: int = _LEAST_DECIBELS,
    by_row: bool = False,
) -> str | None:
    """None if the noise in each result, or in each of its rows, lies so many decibels below the signal."""
    given, wanted = ([(tuple(x.shape), x.dtype, x.device) for x in results] for results in (actual, expected))
    if given != wanted:
        return f"it returns {given}, not {wanted}"
    for result, right in zip(actual, expected, strict=True):
        known = right.float().isfinite()
        if not result.float().where(known, 0).isfinite().all():
            return "its result is not finite where qinductor's is"
        values = right.float(), result.float() - right.float()
        signal, noise = (x.where(known, 0).norm(dim=-1 if by_row else None) for x in values)
        if (wrong := ~(noise <= signal * 10 ** (-decibels / 20))).any():
            return f"its result differs from qinductor's by {(noise / signal)[wrong].max().item():.0%}"
    return None
