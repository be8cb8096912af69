"""Lower ``scaled_mm``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from qinductor import _torch, hardware
from qinductor.lowerings import choices, library
from qinductor.lowerings.prepare import current_pins
from qinductor.lowerings.select import contiguous_layout, dense, hint, in_memory, select
from qinductor.ops import carriers, steps
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe
from qinductor.templates import gemm


@_torch.register_lowering(carriers.scaled_mm, type_promotion_kind=None)
def scaled_mm(
    x: Any, w: Any, operands: list[Any], recipe: str, dtype: torch.dtype, fast_accum: bool, site: int
) -> Any:
    x, w = dense(x), dense(w)
    rescaling = len(_without_rescale(recipes.decode([carriers.PRODUCT, *operands], recipe))[0])
    operands = [*map(dense, operands[:rescaling]), *map(in_memory, operands[rescaling:])]
    inputs = [x, w, *operands]
    n, k = map(int, w.get_size())
    m = math.prod(x.get_size()[:-1])
    layout = contiguous_layout(x.get_device(), dtype, [*x.get_size()[:-1], w.get_size()[0]])
    target = hardware.target_of(layout.device)
    is_int8 = w.get_dtype() == torch.int8
    pin = current_pins().int8 if is_int8 else current_pins().fp8
    common = {"layout": layout, "call_sizes": [m, n], "PTX": bool(target.sm)}

    candidates: dict[str, Callable[[], Any]] = {}
    declined = target.why_no_triton_gemm(w.get_dtype())
    if library.accepts(target, w.get_dtype(), n, k, dtype) and (declined or not pin):
        tree = recipes.decode([carriers.PRODUCT, *operands], recipe)
        candidates.update(_library(x, w, tree, fast_accum, inputs, common))
    promoted = not (fast_accum or is_int8)
    residual_bytes = max((operand.get_dtype().itemsize for operand in operands[rescaling:]), default=0)
    problem = gemm.Problem(hint(m), n, k, dtype, promoted, residual_bytes)
    for candidate in [] if declined else gemm.candidates(target, problem, pin):
        candidates[str(candidate)] = partial(
            candidate.template.generate,
            input_nodes=inputs,
            RECIPE=repr(recipe),
            K=k,
            ACC_TYPE="tl.int32" if is_int8 else "tl.float32",
            FAST_ACCUM=not promoted,
            **common,
            **candidate.constants(),
        )

    output, winner = select("scaled_mm", f"{recipe} {fast_accum=}", candidates, inputs, layout)
    fallback = declined and f"scaled_mm runs on a library GEMM: {declined}"
    choices.record(
        site, "scaled_mm", recipe, layout.size, f"{winner}: {declined}" if declined else winner, fallback
    )
    return output


def _library(
    x: Any, w: Any, recipe: Call, fast_accum: bool, inputs: list[Any], common: dict[str, Any]
) -> dict[str, Callable[[], Any]]:
    layout = common["layout"]
    if w.get_dtype() == torch.int8:
        name, rest = "torch._int_mm", recipe
        call = partial(
            library.INT8_MM.bind, [x, w], contiguous_layout(layout.device, torch.int32, layout.size)
        )
    else:
        scales_and_bias, rest = _without_rescale(recipe)
        if any(bias.get_dtype() != layout.dtype for bias in scales_and_bias[2:]):
            return {}
        name = "torch._scaled_mm"
        call = partial(library.FP8_MM.bind, [x, w, *scales_and_bias], layout, fast_accum=fast_accum)
    (_, *operands), text = recipes.encode(rest)

    def make_pass(product: Any) -> Any:
        constants = {"RECIPE": repr(text), **common, **gemm.EPILOGUE_TILE}
        return gemm.EPILOGUE.generate(input_nodes=[product, *operands], **constants)

    if rest is carriers.PRODUCT:
        return {name: lambda: library.LibraryChoice(call(), None, inputs, layout)}
    return {f"{name} + triton epilogue": lambda: library.LibraryChoice(call(), make_pass, inputs, layout)}


def _without_rescale(recipe: Call) -> tuple[list[Any], Recipe]:
    """The operands of ``rescale``, which an FP8 library applies by itself, and what is left of the recipe."""
    if recipe.step is steps.rescale:
        return [operand for operand in recipe.args[1:] if operand is not None], carriers.PRODUCT
    operands, inner = _without_rescale(recipe.args[0])
    return operands, Call(recipe.step, (inner, *recipe.args[1:]), recipe.constants)
