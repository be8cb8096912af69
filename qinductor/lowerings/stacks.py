"""Let a GEMM read a stack of stored weights where they lie, and not from their concatenation."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from qinductor.ops import fused


def _stacked_mm(
    x: Tensor,
    ws: list[Tensor],
    operands: list[Tensor],
    recipe: str,
    dtype: torch.dtype,
    fast_accum: bool,
    site: int,
) -> Tensor:
    return fused.scaled_mm(x, fused.stack(ws), operands, recipe, dtype, fast_accum, site)


torch.library.custom_op("qinductor::stacked_mm", _stacked_mm, mutates_args=()).register_fake(_stacked_mm)
stacked_mm = torch.ops.qinductor.stacked_mm.default


def starts_of(ws: Sequence[Any]) -> tuple[int, ...]:
    """The rows at which a stack's further weights begin."""
    return tuple(accumulate(int(w.get_size()[0]) for w in ws[:-1]))


def unstack_weights(graph: Graph) -> None:
    """Any other reader gets a copy."""
    for stack in graph.find_nodes(op="call_function", target=fused.stack):
        for gemm in [
            user for user in stack.users if user.target is fused.scaled_mm and user.args[1] is stack
        ]:
            gemm.target = stacked_mm
            gemm.update_arg(1, stack.args[0])
        stack.target = torch.ops.aten.cat.default
        if not stack.users:
            graph.erase_node(stack)
