"""Let a GEMM apply the GELU that a LoRA reads, so that the quantizing pass need not write it out."""

import operator
from itertools import accumulate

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
from qinductor.passes.products.limits import takes_more_steps


def absorb_kept_activations(graph: Graph, context: Context) -> None:
    """The LoRAs then read the pass's operands, each with its own columns of their down factor."""
    for node in graph.find_nodes(op="call_function", target=fused.quantize_and_keep):
        (kept,) = (call.args[0] for call in recipes.calls(recipe_of(node)) if call.prim is prims.keep)
        parts = kept.args if is_call(kept, prims.concat) else (kept,)
        products = {part: _product_under(part, node, context) for part in parts if isinstance(part, Call)}
        if len(products) > 1 or not all(products.values()) or not (downs := _down_products(node)):
            continue
        floats = [part.args[0] if isinstance(part, Call) else part for part in parts]
        if not all(_is_part_of_kept(x, node) for x in floats):
            continue
        for activation, product in products.items():
            assert product
            floats[parts.index(activation)] = _hand_over(activation, product, context)
            context.fusions["gemm+gelu"] += 1
        for down in downs:
            _multiply_parts(down, floats)
        _stop_keeping(node, Call(prims.concat, tuple(floats)) if len(floats) > 1 else floats[0])
        for product in filter(None, products.values()):
            product.erase()


def _product_under(activation: Call, at: Node, context: Context) -> Product | None:
    """The product of whose columns this is an activation, if nothing else reads them."""
    view = activation.args[0]
    is_step = activation.prim in (prims.gelu, prims.gelu_tanh) and isinstance(view, Node)
    product = Product.behind(view) if is_step else None
    if not product or not effects.same_segment(product.node, at):
        return None
    own = product.views[view]
    alone = product.readers_of(own) == [at] and recipes.encode(recipe_of(at))[0].count(view) == 1
    fits = not own.head and product.splits_at(own.start, own.stop)
    return product if alone and fits and takes_more_steps(product, context) else None


def _kept(node: Node) -> list[Node]:
    return [user for user in node.users if user.args[1] == 2]


def _down_products(node: Node) -> list[Node]:
    """The products that ``arrange_adapters`` made of the kept value. Empty if anything else uses it."""
    inputs = [user for kept in _kept(node) for user in kept.users]
    downs = [down for x in inputs for down in x.users]
    is_fed = all("feeds_adapters" in x.meta and nodes.is_reshape(x) for x in inputs)
    return (
        downs if is_fed and all(x.target is F.linear and effects.same_segment(x, node) for x in downs) else []
    )


def _is_part_of_kept(x: Node, node: Node) -> bool:
    part, whole = nodes.value(x), nodes.value(node)[2]
    return part.dtype == whole.dtype and nodes.equal(part.shape[:-1], whole.shape[:-1])


def _hand_over(activation: Call, product: Product, context: Context) -> Node:
    own = product.views[activation.args[0]]
    return product.hand_over(own.start, own.stop, lambda x: Call(activation.prim, (x,)), context)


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


def _stop_keeping(node: Node, value: Recipe) -> None:
    def reading_value(recipe: Recipe) -> Recipe:
        if not isinstance(recipe, Call) or recipe.prim is prims.keep:
            return value if isinstance(recipe, Call) else recipe
        return Call(recipe.prim, tuple(map(reading_value, recipe.args)), recipe.constants)

    nodes.erase_unused(_kept(node))
    set_recipe(node, reading_value(recipe_of(node)))
    *arguments, _ = _torch.bound_arguments(node).values()
    node.replace_all_uses_with(nodes.emit(node, fused.quantize, *arguments))
    node.graph.erase_node(node)
