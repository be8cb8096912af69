"""Lay out the operands of a product's recipe."""

from typing import Any

from qinductor.lowerings.buffers import dense, in_memory
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes


def lay_out_operands(operands: list[Any], recipe: str) -> tuple[list[Any], int]:
    """The operands of a product's recipe, and the size of the largest element after those of ``rescale``."""
    rescaling = sum(
        x is not None for x in recipes.rescale_operands(recipes.decode([fused.PRODUCT, *operands], recipe))
    )
    scales, later = [*map(dense, operands[:rescaling])], [*map(in_memory, operands[rescaling:])]
    if prims.low_rank in recipes.prims_in(recipe):
        later[:2] = map(dense, later[:2])  # its factors go to the tensor cores
    return scales + later, max((operand.get_dtype().itemsize for operand in later), default=0)
