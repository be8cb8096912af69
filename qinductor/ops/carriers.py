"""The ``qinductor::`` ops. Each definition is the op's meaning, its CPU path and its kernels' oracle.

``site`` numbers a call within its graph. It changes no result: the report finds the call's kernel by it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch
from qinductor.ops import recipe as recipes
from qinductor.ops import steps

# An all-zero row gets this scale, whose reciprocal is still finite.
SMALLEST_SCALE = 1e-30

# Stands for ``t0`` in a recipe of ``scaled_mm``, which is not among the op's arguments.
PRODUCT = object()

DEFINITIONS: dict[Any, Callable[..., Any]] = {}


def _op(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    def register(definition: Callable[..., Any]) -> Any:
        name = definition.__name__
        torch.library.custom_op(f"qinductor::{name}", definition, mutates_args=()).register_fake(fake)
        op = getattr(torch.ops.qinductor, name).default
        DEFINITIONS[op] = definition
        return op

    return register


def largest_code(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else float(torch.iinfo(dtype).max)


def quantize_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes and a float32 scale for each row of a float32 ``x``. A NaN or infinity ends up in the scale."""
    limit = largest_code(dtype)
    scales = (x.abs().amax(-1, keepdim=True) / limit).clamp(min=SMALLEST_SCALE)
    scaled = (x * scales.reciprocal()).clamp(-limit, limit)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scales


def _quantize_fake(operands: list[Tensor], recipe: str, dtype: torch.dtype, site: int) -> Any:
    shape = recipes.shape(recipes.decode(operands, recipe))
    like = operands[0]
    return like.new_empty(shape, dtype=dtype), like.new_empty([*shape[:-1], 1], dtype=torch.float32)


@_op(_quantize_fake)
def quantize(operands: list[Tensor], recipe: str, dtype: torch.dtype, site: int) -> tuple[Tensor, Tensor]:
    """Run a recipe and quantize its rows: contiguous codes ``[..., K]`` and float32 scales ``[..., 1]``.

    Nothing is rounded but the codes, to nearest with ties to even.
    """
    return quantize_rows(recipes.evaluate(recipes.decode(operands, recipe)).contiguous(), dtype)


def _scaled_mm_fake(x: Tensor, w: Tensor, operands: Any, recipe: str, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty([*x.shape[:-1], w.shape[0]], dtype=dtype)


@_op(_scaled_mm_fake)
def scaled_mm(
    x: Tensor, w: Tensor, operands: list[Tensor], recipe: str, dtype: torch.dtype, fast_accum: bool, site: int
) -> Tensor:
    """Multiply codes ``x[..., K]`` by ``w[N, K]`` and run a recipe on the product: contiguous ``[..., N]``.

    The product is the recipe's ``t0``, ``operands`` follow it, and the first step is ``rescale``. The result
    is rounded to ``dtype`` at the end; an FP8 library GEMM rounds after ``rescale`` as well. With
    ``fast_accum``, Hopper sums FP8 products in fewer bits than float32.
    """
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    if x.dtype == torch.int8 and x.device.type == "cpu":
        product = _torch.int_mm(rows, w.t())
    else:
        product = rows.float() @ w.float().t()
    product = product.reshape(*x.shape[:-1], w.shape[0])
    return recipes.evaluate(recipes.decode([product, *operands], recipe)).to(dtype).contiguous()


def _map_rows_fake(operands: list[Tensor], recipe: str, dtype: torch.dtype, order: Any, site: int) -> Tensor:
    shape = recipes.shape(recipes.decode(operands, recipe))
    return torch.empty_permuted(shape, order, dtype=dtype, device=operands[0].device)


@_op(_map_rows_fake)
def map_rows(operands: list[Tensor], recipe: str, dtype: torch.dtype, order: list[int], site: int) -> Tensor:
    """Run a recipe and round once, to ``dtype``. Dimensions lie in memory in ``order``, outermost first."""
    result = recipes.evaluate(recipes.decode(operands, recipe)).to(dtype)
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _dequantize_fake(codes: Tensor, scales: Tensor, rotation: int, dtype: torch.dtype, site: int) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


@_op(_dequantize_fake)
def dequantize(codes: Tensor, scales: Tensor, rotation: int, dtype: torch.dtype, site: int) -> Tensor:
    """The ``[N, K]`` weight that codes and ``[N]`` scales stand for, rounded once, to ``dtype``."""
    return steps.rotate(codes.float() * scales[:, None], group=rotation).to(dtype).contiguous()
