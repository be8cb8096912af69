"""Lower ``quantize`` and ``map_rows``."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from qinductor import _torch, hardware
from qinductor._torch import ir
from qinductor.lowerings import choices
from qinductor.lowerings.select import contiguous_layout, hint, in_memory, scratch, select
from qinductor.ops import carriers, steps
from qinductor.ops import recipe as recipes
from qinductor.templates import rows
from qinductor.templates.template import Template


@_torch.register_lowering(carriers.quantize, type_promotion_kind=None)
def quantize(operands: list[Any], recipe: str, dtype: torch.dtype, site: int) -> tuple[Any, Any]:
    operands = [in_memory(x) for x in operands]
    device, sizes = operands[0].get_device(), _sizes(operands, recipe)
    scales = scratch(contiguous_layout(device, torch.float32, [*sizes[:-1], 1]))
    constants = {"LARGEST_CODE": carriers.largest_code(dtype), "SMALLEST_SCALE": carriers.SMALLEST_SCALE}
    layout = contiguous_layout(device, dtype, sizes)
    codes = _lower("quantize", rows.QUANTIZE, [scales], operands, recipe, layout, site, constants)
    return codes, ir.TensorBox(scales)


@_torch.register_lowering(carriers.map_rows, type_promotion_kind=None)
def map_rows(operands: list[Any], recipe: str, dtype: torch.dtype, order: list[int], site: int) -> Any:
    operands = [in_memory(x) for x in operands]
    sizes = _sizes(operands, recipe)
    layout = ir.FixedLayout(
        operands[0].get_device(), dtype, sizes, ir.FlexibleLayout.fill_ordered(sizes, order[::-1])
    )
    return _lower("map_rows", rows.MAP_ROWS, [], operands, recipe, layout, site, {})


def _sizes(operands: Sequence[Any], recipe: str) -> list[Any]:
    *leading, width = recipes.shape(recipes.decode(operands, recipe), lambda x: x.get_size())
    return [*leading, _torch.V.graph.sizevars.guard_int(width)]


def _lower(
    name: str,
    template: Template,
    written: list[Any],
    operands: list[Any],
    recipe: str,
    layout: Any,
    site: int,
    constants: dict[str, Any],
) -> Any:
    target = hardware.target_of(layout.device)
    sizes = list(layout.size)
    dim = _row_dim(operands[0], sizes)
    along = sizes[dim] if dim else 1
    outer = math.prod(size for at, size in enumerate(sizes[:-1], -len(sizes)) if at != dim)
    rotates = any(call.step is steps.rotate for call in recipes.calls(recipes.decode(operands, recipe)))
    choice = partial(
        template.generate,
        input_nodes=[*written, *operands],
        layout=layout,
        call_sizes=[outer, along],
        mutated_inputs=written or None,
        RECIPE=repr(recipe),
        PTX=bool(target.sm),
        ROW_DIM=dim,
        **constants,
    )
    tiles = rows.candidates(target, hint(along), int(sizes[-1]), rotates=rotates)
    candidates = {f"triton {tile}": partial(choice, **tile.constants()) for tile in tiles}
    output, winner = select(name, recipe, candidates, [*written, *operands], layout)
    choices.record(site, name, recipe, sizes, winner)
    return output


def _row_dim(x: Any, sizes: Sequence[Any]) -> int:
    """The leading dimension along which rows lie closest, counted from the right; 0 if there is one row."""
    dims = [dim for dim in range(-2, -len(sizes) - 1, -1) if sizes[dim] != 1]
    return min(dims, key=lambda dim: hint(x.get_stride()[dim]) or math.inf, default=0)
