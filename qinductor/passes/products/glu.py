"""Multiply the two halves of a gated MLP's first layer in their GEMM, which then writes half as much."""

import torch
from torch.fx import Graph, Node

from qinductor.cuda.sm90 import gemm
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe, is_call
from qinductor.passes.analysis import effects
from qinductor.passes.context import Context
from qinductor.passes.fusion.absorb import recipe_of, set_recipe
from qinductor.passes.fusion.columns import Product
from qinductor.passes.products.limits import takes_more_steps


def absorb_gated_activations(graph: Graph, context: Context) -> None:
    for node in [node for node in graph.nodes if node.target in (fused.quantize, fused.quantize_and_keep)]:
        replaced: list[Product] = []
        recipe = _without_gates(recipe_of(node), node, replaced, context)
        if replaced:
            set_recipe(node, recipe)
        for product in replaced:
            product.erase()


def _without_gates(recipe: Recipe, at: Node, replaced: list[Product], context: Context) -> Recipe:
    """A prologue that reads a new GEMM in the place of its first ``activation(a) * b``."""
    if replaced or not isinstance(recipe, Call) or recipe.prim is prims.join:
        return recipe
    first, *others = recipe.args
    if is_call(recipe, prims.multiply) and isinstance(first, Call) and first.prim.name in gemm.ACTIVATIONS:
        halves = first.args[0], others[0]
        if product := _product_of(halves, at, context):
            gate, value = (product.views[half] for half in halves)
            constants = {"activation": first.prim.name, "gate": int(gate.start > value.start)}
            replaced.append(product)
            context.fusions["gemm+glu"] += 1
            start, stop = min(gate.start, value.start), max(gate.stop, value.stop)
            return product.hand_over(start, stop, lambda x: Call(prims.glu, (x,), constants), context)
    args = tuple(_without_gates(arg, at, replaced, context) for arg in recipe.args)
    return Call(recipe.prim, args, recipe.constants)


def _product_of(halves: tuple[Recipe, Recipe], at: Node, context: Context) -> Product | None:
    """The product in which two operands lie side by side, if nothing else reads their columns."""
    product = Product.behind(halves[0]) if all(isinstance(half, Node) for half in halves) else None
    if not product or halves[1] not in product.views or not effects.same_segment(product.node, at):
        return None
    left, right = sorted((product.views[half] for half in halves), key=lambda own: own.start)
    adjacent = left.stop == right.start and left.width == right.width and not (left.head or right.head)
    operands = recipes.encode(recipe_of(at))[0]
    alone = all(product.readers_of(product.views[x]) == [at] and operands.count(x) == 1 for x in halves)
    fits = product.splits_at(left.start, right.stop) and left.width % prims.GLU_STEP == 0
    pays = takes_more_steps(product, context)
    has_range = product.dtype != torch.float16  # the pass multiplies in float32, and never stores the result
    return product if has_range and adjacent and alone and fits and pays else None
