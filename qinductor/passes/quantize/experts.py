"""Turn the products of a mixture of experts into ``quantize`` and ``grouped_mm``."""

from dataclasses import replace

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qinductor import hardware
from qinductor.layouts import Layout
from qinductor.ops import fused
from qinductor.ops.codes import QuantSpec
from qinductor.ops.experts import grouped_mm
from qinductor.passes.analysis import effects, linears, matcher, nodes
from qinductor.passes.analysis.experts import Experts, find_experts, picked_rows
from qinductor.passes.context import Context
from qinductor.passes.quantize import eligibility, operands, plans
from qinductor.passes.quantize.eligibility import Declined
from qinductor.passes.quantize.plans import OperandPlan, Weights

# A model in 16 bits and its copies in 8.
_WITH_COPIES = 1.5


def quantize_experts(graph: Graph, context: Context) -> None:
    found = [*find_experts(graph)]
    if not found:
        return
    facts = eligibility.GraphFacts(graph, has_stored_weights=any(map(linears.stored_weight, graph.nodes)))
    for experts in found:
        try:
            layout = eligibility.choose_layout(experts, context, facts)
            plan = _plan(experts, layout, context)
        except Declined as declined:
            scheme = experts.stored and experts.stored.layout.name
            context.layers.append((experts.for_report(scheme or None, declined.args[0]), None))
            experts.node.meta.update(reported=True, experts=experts.count)
            continue
        row, site = experts.for_report(layout.name, rotation=plan.input.rotation), next(context.sites)
        _rewrite(experts, layout, plan, site, context)
        context.layers.append((row, site))
        context.has_stored_banks |= bool(experts.stored)
        context.heeded |= {"activations", "rotate"} | (
            {"fast_accum"} if plan.input.dtype != torch.int8 else set()
        )


def _plan(experts: Experts, layout: Layout, context: Context) -> OperandPlan:
    result, stored = nodes.value(experts.node), experts.stored
    target = hardware.target_of(result.device)
    if stored and stored.parts.keys() & {"up", "smoothing"}:
        raise Declined(f"the grouped GEMM cannot read this weight in {layout.name}")
    if layout.blocks and (experts.out_features % fused.BLOCK or not target.multiplies(layout.codes.dtype)):
        raise Declined(f"the grouped GEMM cannot read these blocks of {layout.name} on {target.name}")
    if target.is_gpu and (why := target.why_no_triton_gemm(layout.codes.dtype)):
        raise Declined(why)
    if (
        not stored
        and statically_known_true(result.shape[0] < experts.count)
        and not _has_room(result.device, context)
    ):
        raise Declined("there is no room for its copy, and few tokens use too little of it. Use quantize_")
    # Converting the whole bank for a GEMM of codes pays only if the experts have many rows each.
    few_rows = statically_known_true(result.shape[0] <= fused.FEW_ROWS * experts.count)
    plan = plans.by_rows(layout, target, experts.in_features, rotate=context.options.rotate)
    in_float = "float" in (context.options.activations, stored and stored.activations)
    if plan is None or in_float or (few_rows and plan.weights is not Weights.PLAIN):
        return plans.weight_only(layout, target, result.dtype, few_rows=True)
    return replace(plan, input=replace(plan.input, spec=QuantSpec.filling(plan.input.dtype)))


def _has_room(device: torch.device, context: Context) -> bool:
    """Without a lasting copy, every expert would be quantized for the few that a token needs."""
    model = context.call.callers[-1] if context.call.callers else context.call.model
    if device.type != "cuda" or model is None:
        return True
    size = sum(x.nbytes for x in model.parameters() if x.device == device)
    return _WITH_COPIES * size < torch.cuda.get_device_properties(device).total_memory


def _rewrite(experts: Experts, layout: Layout, plan: OperandPlan, site: int, context: Context) -> None:
    at, width, traced = experts.node, experts.in_features, nodes.value(experts.node)
    x, passed = matcher.unwrap(_as_matrix(experts.x, at), at, may_round=False)
    tokens, rows = picked_rows(x)  # which are quantized once, and not for each of their experts
    if rows is None or not effects.same_segment(x, at):
        tokens, rows = x, None
    parts = (
        dict(experts.stored.parts)
        if experts.stored
        else operands.new_parts([experts], layout, width, context)
    )
    own = operands.prepare_input(tokens, at, plan.input, [{}], next(context.sites))
    w = operands.prepare_weight(parts, at, layout, width, plan, context.sites)  # type: ignore[arg-type]
    packing, offsets, table = w.packing or ("", None, None)
    settings = experts.count, traced.dtype, context.options.fast_accum, site, packing
    others = rows, experts.ends, experts.picked, own.after, w.after, w.within, offsets, table
    product = nodes.emit(at, grouped_mm, own.values, w.values, *settings, *others)
    product.meta.update(reported=True, experts=experts.count)
    if traced.dim() == 3:
        product = nodes.emit(at, "unsqueeze", product, 2 if nodes.equal([traced.shape[2]], [1]) else 1)
    at.replace_all_uses_with(product)
    nodes.erase_unused([at, *experts.path, experts.x, x, *passed])


def _as_matrix(x: Node, at: Node) -> Node:
    """A batched product has each row as a matrix of its own."""
    if nodes.value(x).dim() == 2:
        return x
    is_matrix = nodes.name_of(x) == "unsqueeze" and effects.same_segment(x, at)
    return x.all_input_nodes[0] if is_matrix else nodes.emit(at, "flatten", x, 1)
