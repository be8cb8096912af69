"""Which products run on a GEMM of our own, and when more work in it pays."""

import torch
from torch.fx import Node

from qinductor import _torch, hardware
from qinductor.cuda.sm90 import gemm
from qinductor.ops import fused, registry
from qinductor.ops import recipe as recipes
from qinductor.passes.analysis import nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion.columns import Product
from qinductor.templates.tiles import Pins

# On fewer rows a GEMM takes the time of reading its weights, and a pass that of its launch.
FEWEST_ROWS = 512


def has_many_rows(node: Node) -> bool:
    """Dynamic rows count as they are in this call. The kernel takes any number, so there is no guard."""
    return (_torch.hint(nodes.count_rows(node)) or 0) >= FEWEST_ROWS


def runs_on_cuda(product: Product, context: Context) -> bool:
    (_, *operands), text = recipes.encode(product.recipe)
    x, w, *operands = map(nodes.value, (product.x, product.w, *operands))
    is_usable = _has_cuda_gemm(product.x, product.dtype, product.fast_accum, context)
    return is_usable and not gemm.why_declined(x, w, operands, text)


def takes_stacks(x: Node, dtype: torch.dtype, context: Context) -> bool:
    """Whether the likely winner for these codes reads several weights where they lie.

    Hopper's templates do not, and a user's op would be given a copy.
    """
    codes = nodes.value(x)
    target = hardware.target_of(codes.device)
    if target.why_no_triton_gemm(codes.dtype) or (context.selector and registry.of_users()):
        return False
    if _has_cuda_gemm(x, dtype, context.options.fast_accum, context):
        return not gemm.why_input_is_declined(codes)
    return runs_on_templates(x, dtype, context) and not target.has_tma


def _has_cuda_gemm(x: Node, dtype: torch.dtype, fast_accum: bool, context: Context) -> bool:
    codes = nodes.value(x)
    if context.selector is None or gemm.why_unavailable(hardware.target_of(codes.device)):
        return False
    if _torch.hint(nodes.count_rows(x)) is None:
        return False  # its sizes depend on data
    # A product in float32 leaves no registers for the large tiles.
    return dtype.itemsize == 2 and not fused.promotes_sums(codes.dtype, fast_accum)


def runs_on_templates(x: Node, dtype: torch.dtype, context: Context) -> bool:
    """Whether the templates are the likely winners anyway. In FP8, cuBLAS often is.

    On AMD cards they would spill.
    """
    codes = nodes.value(x)
    target = hardware.target_of(codes.device)
    is_amd = target.is_gpu and not target.sm
    usable = context.has_kernels(target) and not (is_amd or target.why_no_triton_gemm(codes.dtype))
    return usable and codes.dtype == torch.int8 and dtype.itemsize == 2 and context.options.pins == Pins()


def takes_more_steps(product: Product, context: Context) -> bool:
    """Whether an epilogue that no library has leaves a product on its fastest kernel."""
    return has_many_rows(product.node) and (
        runs_on_cuda(product, context) or runs_on_templates(product.x, product.dtype, context)
    )
