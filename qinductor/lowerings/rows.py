"""Lower ``quantize``, ``quantize_and_keep`` and ``map_rows``."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from qinductor import _torch, hardware
from qinductor._torch import ir
from qinductor.lowerings import choices, verify
from qinductor.lowerings.buffers import contiguous_layout, hint, in_memory, scratch
from qinductor.lowerings.select import lowering, select, triton_choice
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec
from qinductor.ops.packing import ELEMENTS, Packing
from qinductor.templates import rows


@lowering(fused.quantize, fused.quantize_and_keep)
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

    def compare(value: verify.Values, out: torch.Tensor) -> Any:
        sample = verify.Sample.of_rows(out)
        own = sample.of_call([*map(value, operands)], recipe)
        op, more = (fused.quantize_and_keep, [kept]) if kept else (fused.quantize, [])
        results = [*map(sample, (out.view(dtype), *map(value, written)))], op(*own, dtype, site, rule, *more)
        levels = Packing(width, *ELEMENTS["e2m1"][:3]).levels  # of a pair in a byte, or else the code itself
        return tuple([levels(codes), *rest] for codes, *rest in results)

    codes = _lower(written, operands, recipe, parsed, layout, site, constants, compare)
    return codes if layout.dtype == dtype else _torch.bitcast(codes, dtype), *map(ir.TensorBox, written)


@lowering(fused.map_rows)
def map_rows(operands: list[Any], recipe: str, dtype: torch.dtype, order: list[int], site: int) -> Any:
    operands = [in_memory(x) for x in operands]
    sizes = _sizes(operands, recipe)
    strides = ir.FlexibleLayout.fill_ordered(sizes, order[::-1])
    layout = ir.FixedLayout(operands[0].get_device(), dtype, sizes, strides)

    def compare(value: verify.Values, out: torch.Tensor) -> tuple[list[Any], list[Any]]:
        sample = verify.Sample.of_rows(out)
        own = sample.of_call([*map(value, operands)], recipe)
        return [sample(out)], [fused.map_rows(*own, dtype, order, site)]

    return _lower([], operands, recipe, None, layout, site, {"INTEGERS": dtype == torch.int8}, compare)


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
    compare: Any,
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
    decoded = recipes.decode(operands, recipe)
    tiles = rows.candidates(target, decoded, spec, hint(along), sizes[-1])
    offered = {str(tile): choice(**constants, **tile.constants()) for tile in tiles}
    scales = [call.args[1] for call in recipes.calls(decoded) if call.prim is prims.unpack]
    output, winner = select(name, f"{recipe} {spec}", offered, inputs, layout, verify.Oracle(compare, scales))
    choices.record(site, name, recipe, sizes, winner)
    return output


def _row_dim(x: Any, sizes: Sequence[Any]) -> int:
    """The leading dimension along which rows lie closest, counted from the right; 0 if there is one row."""
    dims = [dim for dim in range(-2, -len(sizes) - 1, -1) if sizes[dim] != 1]
    return min(dims, key=lambda dim: hint(x.get_stride()[dim]) or math.inf, default=0)
