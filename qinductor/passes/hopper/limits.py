"""Which products the CUDA GEMM can take, and when that pays."""

from torch.fx import Node

from qinductor import _torch, hardware
from qinductor.cuda.sm90 import gemm
from qinductor.ops import fused
from qinductor.ops import recipe as recipes
from qinductor.passes.analysis import nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion.columns import Product

# On fewer rows the templates' small tiles fill the card better, and a pass costs little.
FEWEST_ROWS = 512


def has_many_rows(node: Node) -> bool:
    """Dynamic rows count as they are in this call. The kernel takes any number, so there is no guard."""
    return (_torch.hint(nodes.count_rows(node)) or 0) >= FEWEST_ROWS


def runs_on_cuda(product: Product, context: Context) -> bool:
    x, w = nodes.value(product.x), nodes.value(product.w)
    if context.selector is None or gemm.why_unavailable(hardware.target_of(w.device)):
        return False
    # A product in float32 leaves no registers for the large tiles.
    if product.dtype.itemsize != 2 or fused.promotes_sums(w.dtype, product.fast_accum):
        return False
    (_, *operands), text = recipes.encode(product.recipe)
    return not gemm.why_declined(x, w, [*map(nodes.value, operands)], text)
