"""Which products run on a GEMM of our own, and when more work in it pays."""

import torch
from torch.fx import Node

from qinductor import _torch, hardware
from qinductor.cuda.sm90 import gemm
from qinductor.ops import fused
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
    x, w = nodes.value(product.x), nodes.value(product.w)
    if context.selector is None or gemm.why_unavailable(hardware.target_of(w.device)):
        return False
    if _torch.hint(nodes.count_rows(product.node)) is None:
        return False  # its sizes depend on data
    # A product in float32 leaves no registers for the large tiles.
    if product.dtype.itemsize != 2 or fused.promotes_sums(w.dtype, product.fast_accum):
        return False
    (_, *operands), text = recipes.encode(product.recipe)
    return not gemm.why_declined(x, w, [*map(nodes.value, operands)], text)


def runs_on_templates(product: Product, context: Context) -> bool:
    """Whether the templates are the likely winners anyway. In FP8, cuBLAS often is.

    On AMD cards they would spill.
    """
    w = nodes.value(product.w)
    target = hardware.target_of(w.device)
    is_amd = target.is_gpu and not target.sm
    usable = context.has_kernels(target) and not (is_amd or target.why_no_triton_gemm(w.dtype))
    return usable and w.dtype == torch.int8 and product.dtype.itemsize == 2 and context.options.pins == Pins()
