"""Lower ``pool``, ``quantize_blocks`` and ``attend``."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch, hardware
from qinductor._torch import V, ir
from qinductor.lowerings import choices, hopper
from qinductor.lowerings.buffers import aligned, contiguous_layout, dense, hint, in_memory, scratch
from qinductor.lowerings.prepare import current
from qinductor.lowerings.select import Choices, select, triton_choice
from qinductor.ops import attention, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.attention import TOKENS
from qinductor.templates import attention as templates
from qinductor.templates import rows
from qinductor.templates.template import Template


@_torch.register_lowering(attention.pool, type_promotion_kind=None)
def pool(operands: list[Any], recipe: str, site: int) -> Any:
    layout = contiguous_layout(operands[0].get_device(), torch.float32, _torch.traced_sizes())
    return _pass_over_blocks("pool", templates.POOL, [], operands, recipe, layout, site)


@_torch.register_lowering(attention.quantize_blocks, type_promotion_kind=None)
def quantize_blocks(operands: list[Any], recipe: str, dtype: torch.dtype, transposed: bool, site: int) -> Any:
    device, spec = operands[0].get_device(), attention.block_spec(dtype)
    layout = contiguous_layout(device, dtype, _torch.traced_sizes(0))
    scales = scratch(contiguous_layout(device, torch.float32, _torch.traced_sizes(1)))
    constants = {"EXPONENT_SHIFT": spec.exponent_shift, "LEAST_EXPONENT": spec.least_exponent}
    constants["TRANSPOSED"] = transposed
    codes = _pass_over_blocks(
        "quantize_blocks", templates.QUANTIZE_BLOCKS, [scales], operands, recipe, layout, site, **constants
    )
    return codes, ir.TensorBox(scales)


def _pass_over_blocks(
    name: str,
    template: Template,
    written: list[Any],
    operands: list[Any],
    recipe: str,
    layout: Any,
    site: int,
    **constants: Any,
) -> Any:
    operands, target = [*map(in_memory, operands)], hardware.target_of(layout.device)
    decoded = recipes.decode(operands, recipe)
    batch, heads, tokens, width = sizes = recipes.shape(decoded, lambda x: x.get_size())
    inputs, grid = [*written, *operands], [batch * heads, tokens]
    choice = partial(triton_choice, template, inputs, layout, len(written), call_sizes=grid)
    constants = {"RECIPE": repr(recipe), "WALKS_RECIPE": True, "PTX": bool(target.sm), **constants}
    tiles = templates.block_tiles(target, int(width), recipes.has(decoded, prims.ROPES))
    if template is templates.POOL or rows.has_sums(decoded):
        tiles = tiles[:1]  # each has its own order of sums
    offered = {str(tile): choice(**constants, **tile.constants()) for tile in tiles}
    output, winner = select(name, recipe, offered, inputs, layout)
    choices.record(site, name, recipe, sizes, winner)
    return output


@_torch.register_lowering(attention.attend, type_promotion_kind=None)
def attend(
    q: Any,
    k: Any,
    v: Any,
    scale: float,
    dtype: torch.dtype,
    site: int,
    q_scales: Any = None,
    k_scales: Any = None,
    v_scales: Any = None,
    kept: Any = None,
    biased: Any = None,
    bias: Any = None,
) -> Any:
    codes, listed, masked = q_scales is not None, kept is not None, bias is not None
    inputs = [*map(dense if codes else aligned, (q, k, v))]
    inputs += [dense(x) for x in (q_scales, k_scales, v_scales, kept, biased, bias) if x is not None]
    batch, heads, queries, width = sizes = _torch.traced_sizes()
    strides = ir.FlexibleLayout.fill_ordered(sizes, attention.OUTPUT_ORDER[::-1])
    layout = ir.FixedLayout(q.get_device(), dtype, sizes, strides)
    target = hardware.target_of(layout.device)
    choice = partial(
        triton_choice,
        templates.ATTEND,
        inputs,
        layout,
        call_sizes=[batch * heads, queries],
        PTX=bool(target.sm),
        CODES=codes,
        LISTED=listed,
        MASK=masked,
        GROUP=hint(heads) // hint(k.get_size()[1]),  # the pass has guarded it
        RAGGED=not V.graph.sizevars.statically_known_multiple_of(k.get_size()[2], TOKENS),
        TOKENS=TOKENS,
        BLOCK_N=int(width),
        SCALE=scale,
        FACTOR=scale * attention.LOG2_E,
        DEPTH=attention.LEVEL_DEPTH,
    )
    # The CUDA kernels round the softmax's weights in their own ways, so none is timed against Triton's.
    cuda: Choices = {}
    if current().cuda_ops and codes:
        cuda = hopper.attention_choices(inputs, layout)
    elif current().cuda_ops and masked:
        cuda = hopper.masked_attention_choices(inputs, layout, scale)
    tiles = templates.attention_tiles(target, codes)
    offered = cuda or {str(tile): choice(tma=tile.tma, **tile.constants(listed)) for tile in tiles}
    lists = [slice(-1), slice(-1, None)] if masked else [slice(0, None, 2)] * listed
    examples = {at: partial(_example_list, chosen) for at, chosen in enumerate(lists, 6 if codes else 3)}
    output, winner = select("attend", "", offered, inputs, layout, examples)
    labels = "+".join(["fp8"] * codes + ["mask" if masked else "spike"] * listed)
    choices.record(site, f"attend[{labels}]", "", sizes, winner)
    return output


def _example_list(chosen: slice, node: Any) -> Tensor:
    """A valid list of blocks for the autotuner."""
    listed = _torch.example_tensor(node)
    numbers = range(blocks := listed.shape[-1] - 1)[chosen]
    return listed.copy_(torch.tensor([len(numbers), *numbers, *[blocks] * (blocks - len(numbers))]))
