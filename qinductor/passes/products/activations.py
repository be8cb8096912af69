"""Spare a quantizing prologue from writing its floats out for the LoRAs that read them too.

A GELU moves into the GEMM before it. The LoRAs then read the prologue's operands where they lie, each
operand with its own columns of the down factor.
"""

import operator
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe, is_call
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion.absorb import recipe_of, set_recipe
from qinductor.passes.fusion.columns import Product
from qinductor.passes.products.limits import has_many_rows, takes_more_steps

_KEPT = 2  # among the results of `quantize_and_keep`


def absorb_kept_activations(graph: Graph, context: Context) -> None:
    for node in graph.find_nodes(op="call_function", target=fused.quantize_and_keep):
        (kept,) = (call.args[0] for call in recipes.calls(recipe_of(node)) if call.prim is prims.keep)
        parts = list(kept.args if is_call(kept, prims.concat) else [kept])
        downs = _down_products(node)
        if not downs or not has_many_rows(downs[0]) or not _can_be_read(parts, node):
            continue
        match [part for part in parts if isinstance(part, Call)]:
            case []:
                _stop_keeping(node, parts, downs)
            case [gelu] if product := _product_under(gelu, node, context):
                parts[parts.index(gelu)] = _hand_over(gelu, product, node, context)
                _stop_keeping(node, parts, downs)
                product.erase()
                context.fusions["gemm+gelu"] += 1


def _down_products(node: Node) -> list[Node]:
    """The products that ``arrange_adapters`` made of the kept value. Empty if anything else uses it."""
    inputs = [user for kept in nodes.results(node, _KEPT) for user in kept.users]
    downs = [down for x in inputs for down in x.users]
    is_fed = all("feeds_adapters" in x.meta and nodes.is_reshape(x) for x in inputs)
    is_in_reach = all(down.target is F.linear and effects.same_segment(down, node) for down in downs)
    return downs if is_fed and is_in_reach else []


def _can_be_read(parts: list[Recipe], node: Node) -> bool:
    """Whether they have the type and the rows of the kept value. In float16 a part's sum could overflow."""
    whole = nodes.value(node)[_KEPT]
    operands = [nodes.value(x) for part in parts for x in recipes.encode(part)[0]]
    alike = all(x.dtype == whole.dtype and nodes.equal(x.shape[:-1], whole.shape[:-1]) for x in operands)
    return alike and (len(parts) == 1 or whole.dtype != torch.float16)


def _product_under(gelu: Call, at: Node, context: Context) -> Product | None:
    """The product of whose columns this is the GELU, if only it reads them, and ``at`` reads no others."""
    view = gelu.args[0]
    is_gelu = gelu.prim in (prims.gelu, prims.gelu_tanh) and isinstance(view, Node)
    product = Product.behind(view) if is_gelu else None
    if not product or not effects.same_segment(product.node, at):
        return None
    own, operands = product.views[view], recipes.encode(recipe_of(at))[0]
    alone = product.readers_of(own) == [at] and [x for x in operands if x in product.views] == [view]
    fits = not own.head and product.splits_at(own.start, own.stop)
    return product if alone and fits and takes_more_steps(product, context) else None


def _hand_over(gelu: Call, product: Product, at: Node, context: Context) -> Node:
    """Returns the GEMM that applies the GELU, which ``at`` then reads."""
    (view,) = gelu.args
    own = product.views[view]
    gemm = product.hand_over(own.start, own.stop, lambda x: Call(gelu.prim, (x,)), context)
    recipe = recipes.bypassing(recipe_of(at), [gelu.prim])
    set_recipe(at, recipes.map_operands(recipe, lambda x: gemm if x is view else x))
    return gemm


def _multiply_parts(down: Node, parts: list[Node]) -> None:
    (x, weight), widths = down.all_input_nodes, [int(nodes.value(part).shape[-1]) for part in parts]
    total = None
    for part, width, stop in zip(parts, widths, accumulate(widths), strict=True):
        term = nodes.emit(down, F.linear, part, nodes.emit(down, "narrow", weight, 1, stop - width, width))
        term.meta["reported"] = True
        total = nodes.emit(down, operator.add, total, term) if total else term
    assert total
    effects.substitute(down, total)
    nodes.erase_unused([down, x])


def _stop_keeping(node: Node, parts: list[Node], downs: list[Node]) -> None:
    """Have the down products read ``parts``, which side by side are the kept value."""
    for down in downs:
        _multiply_parts(down, parts)
    nodes.erase_unused(nodes.results(node, _KEPT))
    set_recipe(node, recipes.bypassing(recipe_of(node), [prims.keep]))
    arguments = (x for name, x in _torch.bound_arguments(node).items() if name != "kept")
    node.replace_all_uses_with(nodes.emit(node, fused.quantize, *arguments))
    node.graph.erase_node(node)
