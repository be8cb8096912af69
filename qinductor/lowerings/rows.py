"""Lower ``quantize``, ``quantize_and_keep`` and ``map_rows``."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from qinductor import _torch, hardware
from qinductor._torch import ir
from qinductor.lowerings import choices
from qinductor.lowerings.buffers import contiguous_layout, hint, in_memory, scratch
from qinductor.lowerings.select import select, triton_choice
from qinductor.ops import fused
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec
from qinductor.templates import rows


@_torch.register_lowering([fused.quantize, fused.quantize_and_keep], type_promotion_kind=None)
def quantize(
    operands: list[Any],
    recipe: str,
    dtype: torch.dtype,
    site: int,
    rule: str = "",
    kept: torch.dtype | None = None,
) -> tuple[Any, ...]:
    operands, parsed = [in_memory(x) for x in operands], QuantSpec.parse(rule, dtype)
    device, (*leading, width) = operands[0].get_device(), _sizes(operands, recipe)
    target = hardware.target_of(device)
    code_width, scale_width = parsed.widths(width, dtype)
    written = [scratch(contiguous_layout(device, parsed.scale_dtype, [*leading, scale_width]))]
    written += [scratch(contiguous_layout(device, kept, [*leading, width]))] if kept else []
    layout = contiguous_layout(device, rows.storage_for(target, dtype), [*leading, code_width])
    constants = {"KEEPS": bool(kept), **rows.spec_constants(target, dtype, parsed, width)}
    codes = _lower(written, operands, recipe, parsed, layout, site, constants)
    return codes if layout.dtype == dtype else _torch.bitcast(codes, dtype), *map(ir.TensorBox, written)


@_torch.register_lowering(fused.map_rows, type_promotion_kind=None)
def map_rows(operands: list[Any], recipe: str, dtype: torch.dtype, order: list[int], site: int) -> Any:
    operands = [in_memory(x) for x in operands]
    sizes = _sizes(operands, recipe)
    strides = ir.FlexibleLayout.fill_ordered(sizes, order[::-1])
    layout = ir.FixedLayout(operands[0].get_device(), dtype, sizes, strides)
    return _lower([], operands, recipe, None, layout, site, {"INTEGERS": dtype == torch.int8})


def _sizes(operands: Sequence[Any], recipe: str) -> list[Any]:
    *leading, width = recipes.shape(recipes.decode(operands, recipe), lambda x: x.get_size())
    return [*leading, _torch.V.graph.sizevars.guard_int(width)]


def _lower(
    written: list[Any],
    operands: list[Any],
    recipe: str,
    spec: QuantSpec | None,
    layout: Any,
    site: int,
    constants: dict[str, Any],
) -> Any:
    name, template = ("quantize", rows.QUANTIZE) if spec else ("map_rows", rows.MAP_ROWS)
    target = hardware.target_of(layout.device)
    sizes = _sizes(operands, recipe)
    dim = _row_dim(operands[0], sizes)
    along = sizes[dim] if dim else 1
    outer = math.prod(size for at, size in enumerate(sizes[:-1], -len(sizes)) if at != dim)
    inputs = [*written, *operands]
    choice = partial(triton_choice, template, inputs, layout, len(written), call_sizes=[outer, along])
    constants = {"RECIPE": repr(recipe), "PTX": bool(target.sm), "ROW_DIM": dim, **constants}
    tiles = rows.candidates(target, recipes.decode(operands, recipe), spec, hint(along), sizes[-1])
    offered = {str(tile): choice(**constants, **tile.constants()) for tile in tiles}
    output, winner = select(name, f"{recipe} {spec}", offered, inputs, layout)
    choices.record(site, name, recipe, sizes, winner)
    return output


def _row_dim(x: Any, sizes: Sequence[Any]) -> int:
    """The leading dimension along which rows lie closest, counted from the right; 0 if there is one row."""
    dims = [dim for dim in range(-2, -len(sizes) - 1, -1) if sizes[dim] != 1]
    return min(dims, key=lambda dim: hint(x.get_stride()[dim]) or math.inf, default=0)
