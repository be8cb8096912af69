"""The ``qinductor::`` ops. Each definition is the op's meaning, its CPU path and its kernels' oracle.

``site`` numbers a call within its graph. It changes no result: the report finds the call's kernel by it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch
from qinductor.ops import codes, prims, scale_groups
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec
from qinductor.ops.packing import Packing, spread
from qinductor.ops.window import Window

# Stands for ``t0`` in the recipe of a product, which is not among the op's arguments.
PRODUCT = object()

# The side of a block of weights, and the length of a group of activations, that have a scale of their own.
BLOCK = 128

# Up to this many rows, a layer takes the time of reading its weights, so its input need not be quantized.
FEW_ROWS = 16

# The rows of two packed operands are a multiple of this long.
MICROSCALED_BLOCK_K = 128

# The CUDA GEMM loads the weights in boxes of so many rows, or a multiple.
STACK_STEP = 32

DEFINITIONS: dict[Any, Callable[..., Any]] = {}


def define(
    fake: Callable[..., Any], table: dict[Any, Any] = DEFINITIONS
) -> Callable[[Callable[..., Any]], Any]:
    """Make a definition an op, whose results are contiguous unless it says otherwise."""

    def register(definition: Callable[..., Any]) -> Any:
        name = definition.__name__
        torch.library.custom_op(f"qinductor::{name}", definition, mutates_args=()).register_fake(fake)
        op = getattr(torch.ops.qinductor, name).default
        table[op] = definition
        return op

    return register


def composite(definition: Callable[..., Any]) -> Any:
    """Make a function an op that AOTAutograd traces, so that Inductor writes and fuses its kernels."""
    name = definition.__name__.removeprefix("_")
    torch.library.define(f"qinductor::{name}", torch.library.infer_schema(definition, mutates_args=()))
    torch.library.impl(f"qinductor::{name}", "CompositeImplicitAutograd", definition)
    return getattr(torch.ops.qinductor, name).default


def _quantize_fake(operands: list[Tensor], recipe: str, dtype: torch.dtype, site: int, rule: str = "") -> Any:
    *leading, width = recipes.shape(recipes.decode(operands, recipe))
    parsed = QuantSpec.parse(rule, dtype)
    parts = zip(parsed.widths(width, dtype), (dtype, parsed.scale_dtype), strict=True)
    return tuple(operands[0].new_empty([*leading, length], dtype=kind) for length, kind in parts)


@define(_quantize_fake)
def quantize(
    operands: list[Tensor], recipe: str, dtype: torch.dtype, site: int, rule: str = ""
) -> tuple[Tensor, Tensor]:
    """Run a recipe and quantize it: contiguous codes ``[..., K]`` and scales ``[..., groups]``.

    ``rule`` is the text of a ``QuantSpec``; without one, the codes of each row fill their type's range.
    """
    values = recipes.evaluate(recipes.decode(operands, recipe)).contiguous()
    return codes.quantize(values, dtype, QuantSpec.parse(rule, dtype))


def _quantize_and_keep_fake(operands: list[Tensor], recipe: str, *arguments: Any) -> Any:
    *rest, kept = arguments
    shape = recipes.shape(recipes.decode(operands, recipe))
    return *_quantize_fake(operands, recipe, *rest), operands[0].new_empty(shape, dtype=kept)


@define(_quantize_and_keep_fake)
def quantize_and_keep(
    operands: list[Tensor], recipe: str, dtype: torch.dtype, site: int, rule: str, kept: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """``quantize``, and also the value at the recipe's one ``keep`` primitive, rounded to ``kept``."""
    (keep,) = (call for call in recipes.calls(recipes.decode(operands, recipe)) if call.prim is prims.keep)
    quantized = DEFINITIONS[quantize](operands, recipe, dtype, site, rule)
    return *quantized, recipes.evaluate(keep).to(kept).contiguous()


def _stack(parts: list[Tensor]) -> Tensor:
    """The codes, scales or biases of layers that share a GEMM, end to end.

    ``scaled_mm`` reads such codes where they lie. They are plain, and have a multiple of ``STACK_STEP`` rows.
    """
    return torch.cat(parts)


torch.library.custom_op("qinductor::stack", _stack, mutates_args=()).register_fake(_stack)
stack = torch.ops.qinductor.stack.default


def output_width(columns: Any, recipe: str) -> Any:
    """Of a GEMM whose product has so many columns."""
    return columns // 2 if prims.glu in recipes.prims_in(recipe) else columns


def _scaled_mm_fake(x: Tensor, w: Tensor, operands: Any, recipe: str, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty([*x.shape[:-1], output_width(w.shape[0], recipe)], dtype=dtype)


@define(_scaled_mm_fake)
def scaled_mm(
    x: Tensor,
    w: Tensor,
    operands: list[Tensor],
    recipe: str,
    dtype: torch.dtype,
    fast_accum: bool,
    site: int,
    w_blocks: Tensor | None = None,
    x_groups: Tensor | None = None,
    packing: str = "",
    w_offsets: Tensor | None = None,
    w_table: Tensor | None = None,
) -> Tensor:
    """Multiply ``x[..., K]`` by codes ``w[N, K]`` and run a recipe on the product: contiguous ``[..., N]``.

    ``x`` holds codes of the same kind, or floats: then the GEMM is weight-only. ``w_blocks`` has a scale for
    each ``BLOCK`` × ``BLOCK`` weights, and ``x_groups`` one for each ``BLOCK`` codes of a row.

    With the text of a ``Packing``, ``w`` is packed so and ``w_blocks`` has its group scales. If there are
    ``x_groups``, the same holds for ``x``.

    The product is the recipe's ``t0``, ``operands`` follow it, and ``rescale`` runs first. ``glu``
    halves N. The result is rounded to ``dtype`` at the end; the kernels round after ``rescale`` as well. A
    weight-only kernel need not round the decoded weights. With ``fast_accum``, Hopper sums FP8 in fewer bits
    than float32.
    """
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    if packing:
        values = Packing.parse(packing).values
        rows = rows.float() if x_groups is None else values(rows, x_groups.reshape(-1, x_groups.shape[-1]))
        product = rows @ values(w, w_blocks, w_offsets, w_table).t()
    elif x.dtype not in codes.EIGHT_BIT:
        whole = recipes.decode([PRODUCT, *operands], recipe)
        _, columns, bias = recipes.rescale_operands(whole)
        product = rows @ decode(w, columns if w_blocks is None else w_blocks, x.dtype).t()
        (_, *operands), recipe = recipes.encode(recipes.without_scales(whole, bias))
    elif x_groups is not None:
        scales = spread(x_groups.reshape(rows.shape[0], x_groups.shape[-1]), BLOCK, w.shape[1])
        product = (rows.float() * scales) @ decode(w, w_blocks, torch.float32).t()
    elif x.dtype == torch.int8 and x.device.type == "cpu":
        product = _torch.int_mm(rows, w.t())
    else:
        product = rows.float() @ w.float().t()
    product = product.reshape(*x.shape[:-1], w.shape[0])
    return recipes.evaluate(recipes.decode([product, *operands], recipe)).to(dtype).contiguous()


def _scaled_mm_quantize_fake(x: Tensor, w: Tensor, operands: Any, recipe: str, before: Any, site: int) -> Any:
    width = w.shape[0] + (0 if before is None else before.shape[-1])
    parts = ((width, scale_groups.CODES), (1, torch.float32))
    return tuple(x.new_empty([*x.shape[:-1], length], dtype=dtype) for length, dtype in parts)


@define(_scaled_mm_quantize_fake)
def scaled_mm_quantize(
    x: Tensor, w: Tensor, operands: list[Tensor], recipe: str, before: Tensor | None, site: int
) -> tuple[Tensor, Tensor]:
    """The FP8 codes and row scales of ``cat([before, scaled_mm(...)], -1)``, as in ``scale_groups``."""
    return scale_groups.quantize(
        DEFINITIONS[scaled_mm](x, w, operands, recipe, torch.float32, True, site), before
    )


def _scaled_conv_fake(
    x: Tensor, w: Tensor, operands: Any, recipe: str, dtype: torch.dtype, *rest: Any
) -> Tensor:
    *_, window = rest
    pixels = Window.parse(window).output_pixels(x.shape[1:-1])
    return x.new_empty([x.shape[0], *pixels, w.shape[0]], dtype=dtype)


@define(_scaled_conv_fake)
def scaled_conv(
    x: Tensor,
    w: Tensor,
    operands: list[Tensor],
    recipe: str,
    dtype: torch.dtype,
    fast_accum: bool,
    site: int,
    window: str,
) -> Tensor:
    """Convolve codes ``x[B, *pixels, C]`` with codes ``w[N, *taps, C / groups]`` and run a recipe on the
    sums: contiguous ``[B, *pixels, N]``.

    ``window`` is the text of a ``Window``. The other arguments are those of ``scaled_mm``.
    """
    product = Window.parse(window).convolve(x.float(), w.float())
    return recipes.evaluate(recipes.decode([product, *operands], recipe)).to(dtype).contiguous()


def promotes_sums(dtype: torch.dtype, fast_accum: bool) -> bool:
    """Whether products of such codes are summed in two sets of registers. INT8's sums are exact in one."""
    return not (fast_accum or dtype == torch.int8)


def decode(w: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The weight that codes stand for, given a scale for each row, for each block, or none. Rounds once."""
    if scales is None:
        return w.to(dtype)
    n, k = w.shape
    scales = scales[:, None] if scales.dim() == 1 else spread(spread(scales, BLOCK, n, 0), BLOCK, k)
    # Every code is exact in a 16-bit float, and an in-place product is computed in float32.
    return w.to(dtype).mul_(scales)


def _map_rows_fake(operands: list[Tensor], recipe: str, dtype: torch.dtype, order: Any, site: int) -> Tensor:
    shape = recipes.shape(recipes.decode(operands, recipe))
    return torch.empty_permuted(shape, order, dtype=dtype, device=operands[0].device)


@define(_map_rows_fake)
def map_rows(operands: list[Tensor], recipe: str, dtype: torch.dtype, order: list[int], site: int) -> Tensor:
    """Run a recipe and round once, to ``dtype``. Dimensions lie in memory in ``order``, outermost first."""
    result = recipes.evaluate(recipes.decode(operands, recipe))
    result = (result if dtype.is_floating_point else result.round()).to(dtype)
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
