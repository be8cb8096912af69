"""Turn linear layers into ``quantize`` and ``scaled_mm``. Layers that read one input share both.

A weight-only layer has ``map_rows`` in place of ``quantize``.
"""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Graph, Node

from qinductor.layouts import Layout
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.analysis.linears import Linear, find_linears, name_for, stored_weight
from qinductor.passes.analysis.matrices import find_other_matrices
from qinductor.passes.context import Context
from qinductor.passes.products.limits import takes_stacks
from qinductor.passes.quantize import eligibility, operands
from qinductor.passes.quantize.operands import Operand
from qinductor.passes.quantize.plans import OperandPlan, Weights
from qinductor.reporting import QinductorError


@dataclass(frozen=True)
class _Chosen:
    linear: Linear
    layout: Layout
    plan: OperandPlan
    row: int  # in the report

    @property
    def stored_parts(self) -> dict[str, Any]:
        return dict(self.linear.stored.parts) if self.linear.stored else {}


def quantize_linears(graph: Graph, context: Context) -> None:
    others = find_other_matrices(graph, context)
    linears = list(find_linears(graph))
    has_stored = context.has_stored_banks or any(map(stored_weight, graph.nodes))
    facts = eligibility.GraphFacts(graph, has_stored_weights=has_stored)
    context.was_quantized |= facts.has_stored_weights
    for node in filter(effects.is_surely_written, filter(stored_weight, graph.nodes)):
        raise QinductorError(
            f"qinductor: compiled code writes to the quantized weight of {name_for(node, node)}, and the "
            "write would be lost. Make it outside the compiled code."
        )
    by_input: dict[Hashable, list[_Chosen]] = {}
    for linear in linears:
        try:
            layout, plan = eligibility.choose(linear, context, facts)
        except eligibility.Declined as declined:
            context.layers.append((linear.for_report(reason=declined.args[0]), None))
            continue
        chosen = _Chosen(linear, layout, plan, len(context.layers))
        key = (
            _input(linear)[0],
            linear.node.meta["segment"],
            plan.input,
            chosen.stored_parts.get("smoothing"),
            "input_scale" in chosen.stored_parts,
        )
        by_input.setdefault(key, []).append(chosen)
        context.layers.append((linear.for_report(scheme=layout.name, rotation=plan.input.rotation), None))
    context.layers += [(layer, None) for layer in others]

    replaced: list[Node] = []
    for group in by_input.values():
        for chosen in group:
            replaced += [chosen.linear.node, *chosen.linear.path, *_input(chosen.linear)[1]]
        _rewrite(group, context)
    nodes.erase_unused(replaced)


def _input(linear: Linear) -> tuple[Node, list[Node]]:
    return matcher.unwrap(linear.x, linear.node, may_round=False)


def _rewrite(group: list[_Chosen], context: Context) -> None:
    first, stored = group[0].linear, [chosen.stored_parts for chosen in group]
    x = operands.prepare_input(_input(first)[0], first.node, group[0].plan.input, stored, next(context.sites))
    stacks: dict[Hashable, list[_Chosen]] = {}
    for chosen in group:
        stacks.setdefault(_stack_key(chosen, first.node, x, context), []).append(chosen)
    for stack in stacks.values():
        _multiply(stack, x, context)
    if len(group) > 1:
        context.fusions["shared quantize"] += 1


def _stack_key(chosen: _Chosen, first: Node, x: Operand, context: Context) -> Hashable:
    """Layers with equal keys become one GEMM."""
    linear, bias, dtype = chosen.linear, chosen.linear.bias, nodes.value(chosen.linear.node).dtype
    bias_ready = bias is None or (_is_row(bias, linear) and _bias_source(bias, first) < first)
    # Attention kernels need the 16-byte alignment that a layer's own output has, and a block one layer.
    multiple = fused.STACK_STEP if linear.stored else max(8, chosen.layout.rows_together)
    if not bias_ready or int(linear.out_features) % multiple:
        return linear.node
    if linear.stored:  # such weights lie apart, and copying them would cost more
        is_plain = chosen.plan.weights is Weights.PLAIN and not (
            chosen.layout.blocks or "up" in chosen.stored_parts
        )
        if not (is_plain and takes_stacks(x.values, dtype, context)):
            return linear.node
    return dtype, chosen.layout, chosen.plan, bool(linear.stored)


def _bias_source(bias: Node, at: Node) -> Node:
    return matcher.unwrap(bias, at, may_round=True)[0]


def _is_row(bias: Node, linear: Linear) -> bool:
    return nodes.equal(nodes.value(bias).shape, [linear.out_features])


def _multiply(stack: list[_Chosen], x: Operand, context: Context) -> None:
    first, linears = stack[0], [chosen.linear for chosen in stack]
    at = first.linear.node
    dtype = nodes.value(at).dtype
    width = int(first.linear.in_features)
    if first.stored_parts:
        parts = operands.stack_parts([chosen.stored_parts for chosen in stack], at)
    else:
        parts = operands.new_parts(linears, first.layout, width, context)
    w = operands.prepare_weight(parts, at, first.layout, width, first.plan, context.sites)
    bias = _bias(linears, parts["scales"])
    if first.plan.weights is Weights.DECODED:
        site, product = w.site, nodes.emit(at, torch.nn.functional.linear, x.values, w.values, bias)
    else:
        (_, *scales), text = recipes.encode(Call(prims.rescale, (fused.PRODUCT, x.after, w.after, bias)))
        site = next(context.sites)
        within = (w.within, x.within, *w.packing) if w.within or w.packing else ()
        arguments = (x.values, w.values, scales, text, dtype, context.options.fast_accum, site, *within)
        product = nodes.emit(at, fused.scaled_mm, *arguments)
        product.meta["layers_and_terms"] = [
            (int(y.out_features), y.node.meta.get("lora_term")) for y in linears
        ]
    if "up" in parts:
        term = operands.low_rank_term(first.linear.x, at, parts, first.layout, context.sites)
        product = nodes.emit(at, operator.add, product, term)
    stops = accumulate(int(linear.out_features) for linear in linears)
    for linear, stop in zip(linears, stops, strict=True):
        y = product
        if len(linears) > 1:
            outputs = int(linear.out_features)
            y = nodes.emit(linear.node, "narrow", y, -1, stop - outputs, outputs)
            if effects.strides_matter(linear.node):
                y = nodes.emit(linear.node, "clone", y, memory_format=torch.contiguous_format)
        if linear.bias is not None and not _is_row(linear.bias, linear):
            y = nodes.emit(linear.node, operator.add, y, nodes.emit(linear.node, "to", linear.bias, dtype))
        linear.node.replace_all_uses_with(y)
    for chosen in stack:
        context.layers[chosen.row] = (context.layers[chosen.row][0], site)
    if len(linears) > 1:
        context.fusions["shared gemm"] += 1


def _bias(linears: list[Linear], like: Node) -> Node | None:
    """The biases of a stack, end to end and in the type of its output."""
    at = linears[0].node
    dtype = nodes.value(at).dtype
    biases = [linear.bias if linear.bias and _is_row(linear.bias, linear) else None for linear in linears]
    if not any(biases):
        return None
    parts = []
    for linear, bias in zip(linears, biases, strict=True):
        if bias is None:
            parts.append(nodes.emit(at, "new_zeros", like, int(linear.out_features), dtype=dtype))
        else:
            parts.append(nodes.emit(at, "to", _bias_source(bias, at), dtype))
    return nodes.emit_stack(at, parts)
