"""Lower ``scaled_conv``."""

import math
from typing import Any

import torch

from qinductor import _torch, hardware
from qinductor.lowerings import choices, verify
from qinductor.lowerings.buffers import contiguous_layout, dense, hint
from qinductor.lowerings.operands import lay_out_operands
from qinductor.lowerings.select import lowering, select, triton_choice
from qinductor.ops import fused
from qinductor.ops import recipe as recipes
from qinductor.ops.window import Window
from qinductor.templates import conv, gemm


@lowering(fused.scaled_conv)
def scaled_conv(
    x: Any,
    w: Any,
    operands: list[Any],
    recipe: str,
    dtype: torch.dtype,
    fast_accum: bool,
    site: int,
    window: str,
) -> Any:
    x, w, parsed = dense(x), dense(w), Window.parse(window)
    operands, residual_bytes = lay_out_operands(operands, recipe)
    *pixels, outputs = _torch.traced_sizes()
    layout = contiguous_layout(x.get_device(), dtype, [*pixels, outputs])
    target, is_int8 = hardware.target_of(layout.device), x.get_dtype() == torch.int8

    hints, n, k = tuple(map(hint, pixels)), int(outputs), int(math.prod(w.get_size()[1:]))
    promoted = fused.promotes_sums(w.get_dtype(), fast_accum)
    product = gemm.Problem(math.prod(hints), n // parsed.groups, k, dtype, promoted, residual_bytes)
    problem = conv.Problem(product, parsed, hints)
    inputs = [x, w, *operands]
    offered = {
        str(config): triton_choice(
            config.template,
            inputs,
            layout,
            tma=bool(config.programs),
            call_sizes=conv.call_sizes(config, pixels, n, parsed.groups),
            PART_BOX=conv.part_box(config),
            BOX=config.box,
            RECIPE=repr(recipe),
            PTX=bool(target.sm),
            ACC_TYPE="tl.int32" if is_int8 else "tl.float32",
            FAST_ACCUM=not promoted,
            WEIGHT_ONLY=False,
            K=k,
            CHANNELS=problem.channels,
            TAPS=parsed.taps,
            STRIDE=parsed.stride,
            DILATION=parsed.dilation,
            BEFORE=parsed.before,
            GROUPS=parsed.groups,
            **config.constants(),
        )
        for config in conv.candidates(target, problem)
    }

    def compare(value: verify.Values, out: torch.Tensor) -> tuple[list[Any], list[Any]]:
        sample = verify.Sample(-out.dim(), 1)
        (_, *own), text = sample.of_call([fused.PRODUCT, *map(value, operands)], recipe)
        settings = text, dtype, fast_accum, site, window
        return [sample(out)], [fused.scaled_conv(sample(value(x)), value(w), own, *settings)]

    scales = recipes.rescale_operands(recipes.decode([fused.PRODUCT, *operands], recipe))[:2]
    oracle = verify.Oracle(compare, scales)
    output, winner = select("scaled_conv", f"{recipe} {promoted} {window}", offered, inputs, layout, oracle)
    choices.record(site, "scaled_conv", recipe, layout.size, winner)
    return output
