"""Turn convolutions into ``scaled_conv``, or ``scaled_mm`` if they are 1 × 1, between views of images.

The kernels write channels last. The result is given the strides that it was traced with, but Inductor writes
that copy only where it leaves the graph, and the next convolution looks through it.
"""

import operator
from functools import partial
from typing import Any

from torch.fx import Graph, Node

from qinductor.layouts import Layout
from qinductor.layouts.weight import filter_order
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call
from qinductor.ops.window import Window
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.analysis.convolutions import Convolution, find_convolutions
from qinductor.passes.context import Context
from qinductor.passes.fusion.absorb import Absorption, recipe_of
from qinductor.passes.quantize import eligibility, images, operands
from qinductor.passes.quantize.plans import OperandPlan

_SUM = matcher.Operand("x") + matcher.Operand("term")


def quantize_convolutions(graph: Graph, context: Context) -> None:
    wanted = [conv for conv in find_convolutions(graph) if conv.stored or context.options.conv]
    if not wanted:
        return
    # That only the linear layers are stored is no choice against the convolutions.
    facts = eligibility.GraphFacts(graph, has_stored_weights=any(conv.stored for conv in wanted))
    for conv in wanted:
        try:
            layout, plan, window = eligibility.choose_for_convolution(conv, context, facts)
        except eligibility.Declined as declined:
            scheme = conv.stored.layout.name if conv.stored else None
            reason = f"decoded for each call: {declined}" if scheme else declined.args[0]
            context.layers.append((conv.for_report(scheme, reason), None))
            continue
        reported = conv.for_report(layout.name, rotation=plan.input.rotation)
        context.layers.append((reported, _rewrite(conv, layout, plan, window, context)))
    for node in list(graph.nodes):
        if nodes.name_of(node) == "add" and nodes.is_inference(node):
            _absorb_sum(_past_division_by_one(node), context)


def _past_division_by_one(node: Node) -> Node:
    """diffusers divides a block's result by 1.0, which at the end of a graph Inductor would make a copy."""
    user, *others = node.users or [node]
    divides = nodes.name_of(user) == "div" and matcher.passes_through(user, may_round=False)
    return user if divides and not others else node


def _rewrite(conv: Convolution, layout: Layout, plan: OperandPlan, window: Window, context: Context) -> int:
    """Returns the site of the product."""
    at, traced, dims = conv.node, nodes.value(conv.node), len(window.taps)
    emit = partial(nodes.emit, at)
    batched = traced.dim() == dims + 2
    origin = (
        images.find_origin(conv.x, window, at) if batched else images.Origin(conv.x, window, Absorption(at))
    )
    x = images.prepare_image(origin, plan.input, context)

    width = int(conv.fans[0])
    parts: dict[str, Any]
    if conv.stored:
        parts, order = dict(conv.stored.parts), conv.stored.order
    else:
        parts, order = operands.new_parts([conv], layout, width, context), filter_order(dims)
    w = operands.prepare_weight(parts, at, layout, width, plan, context.sites)
    bias = conv.bias and emit("to", conv.bias, traced.dtype)
    (_, *scales), text = recipes.encode(Call(prims.rescale, (fused.PRODUCT, x.after, w.after, bias)))
    site = next(context.sites)
    rest = (scales, text, traced.dtype, context.options.fast_accum, site)
    if origin.window.is_pointwise:
        image = emit(fused.scaled_mm, x.values, w.values, *rest)
    else:
        shape = (int(conv.out_features), int(conv.row_length), *window.taps)
        filters = emit("reshape", w.values, [shape[dim] for dim in order])
        filters = emit("permute", filters, [order.index(dim) for dim in filter_order(dims)])
        image = emit(fused.scaled_conv, x.values, filters, *rest, origin.window.text)
    _substitute(at, image)
    nodes.erase_unused([at, *conv.path, *origin.absorption.taken])
    return site


def _substitute(old: Node, image: Node) -> None:
    """Unlike a linear layer's, these strides always matter: they carry over to all that is computed later."""
    traced = nodes.value(old)
    planes = nodes.emit(old, "movedim", image, -1, 1)
    if traced.dim() < nodes.value(planes).dim():
        planes = nodes.emit(old, operator.getitem, planes, 0)
    if not nodes.equal(nodes.value(planes).stride(), traced.stride()):
        planes = nodes.emit_like(old, planes, traced)
    planes.meta["example_value"] = traced
    old.replace_all_uses_with(planes)


def _product_behind(planes: Node) -> Node | None:
    """The op whose image a node shows with its channels second."""
    if nodes.name_of(planes) != "movedim" or planes.args[1:] != (-1, 1):
        return None
    image = planes.all_input_nodes[0]
    return image if image.target in (fused.scaled_conv, fused.scaled_mm) else None


def _absorb_sum(node: Node, context: Context) -> None:
    """Let a product add the time embedding or the residual that follows it."""
    for found in _SUM.match(node, matcher.Match(node)):
        planes, term = found.bound["x"], found.bound["term"]
        product = _product_behind(planes)
        if product is None or term is None or term is planes:
            continue
        absorption = Absorption(node).taking([product, planes, *found.computed, *found.passed])
        alone = absorption.frees(product) and effects.same_segment(product, node)
        if alone and nodes.same_shape(planes, node) and nodes.value(term).device == nodes.value(node).device:
            term = images.as_image(term, node, nodes.value(node).dim())
            (_, *terms), text = recipes.encode(Call(prims.add, (recipe_of(product), term)))
            image = nodes.emit_changed(
                node, product, operands=terms, recipe=text, dtype=nodes.value(node).dtype
            )
            _substitute(node, image)
            nodes.erase_unused([node, *absorption.taken])
            context.fusions["conv+residual"] += 1
            return
