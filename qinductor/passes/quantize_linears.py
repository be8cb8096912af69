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
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qinductor import _torch, hardware
from qinductor.layouts import Layout
from qinductor.ops import carriers, steps
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import Rule
from qinductor.ops.recipe import Call
from qinductor.passes import effects, eligibility, matcher, nodes
from qinductor.passes.context import Context, Weight
from qinductor.passes.linears import Linear, find_linears, find_other_products
from qinductor.passes.names import layer_name
from qinductor.reporting import Layer


@dataclass(frozen=True)
class _Chosen:
    linear: Linear
    weight: Weight
    scheme: str
    layout: Layout
    row: int  # in the report


def quantize_linears(graph: Graph, context: Context) -> None:
    linears = list(find_linears(graph))
    facts = eligibility.GraphFacts(graph)
    by_input: dict[tuple[Any, ...], list[_Chosen]] = {}
    for linear in linears:
        try:
            scheme, layout = eligibility.choose_layout(linear, context, facts)
        except eligibility.Declined as declined:
            context.layers.append((_layer(linear, reason=str(declined)), None))
            continue
        assert linear.weight is not None
        # Without quantizing, the input keeps the type that the layer computes in.
        floats = nodes.value(linear.node).dtype if _is_weight_only(linear, layout, context, facts) else None
        key = (_input(linear)[0], linear.node.meta["segment"], layout, floats)
        by_input.setdefault(key, []).append(
            _Chosen(linear, linear.weight, scheme, layout, len(context.layers))
        )
        context.layers.append((_layer(linear, scheme=scheme, rotation=layout.rotation), None))
    for placeholder, call in find_other_products(graph, linears):
        rows, columns = map(nodes.static_size, nodes.value(placeholder).shape)
        reason = f"used by {call}, which is not matched as a linear layer"
        context.layers.append((Layer(layer_name(placeholder), columns, rows, reason=reason), None))

    replaced: list[Node] = []
    for (*_, floats), group in by_input.items():
        for chosen in group:
            replaced += [chosen.linear.node, *chosen.linear.path, *_input(chosen.linear)[1]]
        _rewrite(group, floats, context)
    nodes.erase_unused(replaced)


def _layer(linear: Linear, scheme: str | None = None, reason: str | None = None, rotation: int = 1) -> Layer:
    return Layer(
        linear.name,
        nodes.static_size(linear.in_features),
        nodes.static_size(linear.out_features),
        scheme,
        reason,
        rotation,
    )


def _input(linear: Linear) -> tuple[Node, list[Node]]:
    return matcher.unwrap(linear.x, linear.node, may_round=False)


def _is_weight_only(linear: Linear, layout: Layout, context: Context, facts: eligibility.GraphFacts) -> bool:
    if context.options.activations == "float" or linear.node in facts.conditioning:
        return True
    # A pinned tile is one of the GEMM of codes, and where no template runs only a library is left.
    target = hardware.target_of(nodes.value(linear.node).device)
    possible = not context.options.pins.of(layout.dtype) and not target.why_no_templates
    return possible and statically_known_true(nodes.count_rows(linear.node) <= carriers.FEW_ROWS)


def _prepare_input(
    x: Node, at: Node, layout: Layout, floats: torch.dtype | None, site: int
) -> tuple[Node, Node | None]:
    """A GEMM's input and its scales: codes, or floats of the given type."""
    recipe = recipes.encode(
        Call(steps.rotate, (x,), {"group": layout.rotation}) if layout.rotation > 1 else x
    )
    if floats:
        values = nodes.emit(at, carriers.map_rows, *recipe, floats, [*range(nodes.value(x).dim())], site)
        values.meta["feeds_gemm"] = True
        return values, None
    rule = [Rule.filling(layout.dtype, group=layout.group).text] if layout.group else []
    both = nodes.emit(at, carriers.quantize, *recipe, layout.dtype, site, *rule)
    return nodes.emit(at, operator.getitem, both, 0), nodes.emit(at, operator.getitem, both, 1)


def _rewrite(group: list[_Chosen], floats: torch.dtype | None, context: Context) -> None:
    first, layout = group[0].linear, group[0].layout
    codes, scales = _prepare_input(_input(first)[0], first.node, layout, floats, next(context.sites))
    stacks: dict[Hashable, list[_Chosen]] = {}
    for chosen in group:
        stacks.setdefault(_stack_key(chosen.linear, layout, first.node), []).append(chosen)
    for stack in stacks.values():
        _multiply(stack, codes, scales, context)
    if len(group) > 1:
        context.fusions["shared quantize"] += 1


def _stack_key(linear: Linear, layout: Layout, first: Node) -> Hashable:
    """Layers with equal keys become one GEMM."""
    bias = linear.bias
    bias_ready = bias is None or (_is_row(bias, linear) and _bias_source(bias, first) < first)
    # Attention kernels need the 16-byte alignment that a layer's own output has, and a block one layer.
    if not bias_ready or int(linear.out_features) % max(8, layout.group):
        return linear.node
    return nodes.value(linear.node).dtype


def _bias_source(bias: Node, at: Node) -> Node:
    return matcher.unwrap(bias, at, may_round=True)[0]


def _is_row(bias: Node, linear: Linear) -> bool:
    return nodes.equal(nodes.value(bias).shape, [linear.out_features])


def _multiply(stack: list[_Chosen], codes: Node, scales: Node | None, context: Context) -> None:
    linears = [chosen.linear for chosen in stack]
    at = linears[0].node
    dtype = nodes.value(at).dtype
    w, w_scales = _parts(stack, context)
    # Scales that change along the sum are applied within it, and the others after it.
    within, after = ((w_scales, scales), (None, None)) if stack[0].layout.group else ((), (scales, w_scales))
    operands, text = recipes.encode(Call(steps.rescale, (carriers.PRODUCT, *after, _bias(linears, w_scales))))
    site = next(context.sites)
    arguments = (codes, w, operands[1:], text, dtype, context.options.fast_accum, site, *within)
    product = nodes.emit(at, carriers.scaled_mm, *arguments)
    stops = accumulate(int(linear.out_features) for linear in linears)
    for linear, stop in zip(linears, stops, strict=True):
        y = product
        if len(linears) > 1:
            y = nodes.emit(
                linear.node, "narrow", y, -1, stop - int(linear.out_features), int(linear.out_features)
            )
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
    return parts[0] if len(parts) == 1 else nodes.emit(at, torch.cat, parts)


def _parts(stack: list[_Chosen], context: Context) -> list[Node]:
    """The graph inputs for a stack's quantized weights, added after all others at their first use."""
    first = stack[0]
    key = (tuple(chosen.weight for chosen in stack), first.layout)
    if key not in context.parts:
        graph, traced = first.linear.node.graph, nodes.value(first.weight.placeholder)
        rows = sum(int(chosen.linear.out_features) for chosen in stack)
        with _torch.tracing(traced):
            fakes = first.layout.empty(rows, int(first.linear.in_features), traced.device)
        context.parts[key] = []
        for index, fake in enumerate(fakes):
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                placeholder = graph.placeholder(f"quantized_{len(context.parts)}_part_{index}")
            placeholder.meta.update(example_value=fake, segment=0)
            _torch.mark_static(placeholder)
            context.parts[key].append(placeholder)
    return context.parts[key]
