"""Turn linear layers into ``quantize`` and ``scaled_mm``. Layers that read one input share both."""

import operator
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from qinductor import _torch
from qinductor.layouts import PerRow
from qinductor.ops import carriers, steps
from qinductor.ops import recipe as recipes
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
    layout: PerRow
    row: int  # in the report


def quantize_linears(graph: Graph, context: Context) -> None:
    linears = list(find_linears(graph))
    facts = eligibility.GraphFacts(graph)
    by_input: dict[Hashable, list[_Chosen]] = {}
    for linear in linears:
        try:
            scheme, layout = eligibility.choose_layout(linear, context, facts)
        except eligibility.Declined as declined:
            context.layers.append((_layer(linear, reason=str(declined)), None))
            continue
        assert linear.weight is not None
        key = (_input(linear)[0], linear.node.meta["segment"], layout)
        by_input.setdefault(key, []).append(
            _Chosen(linear, linear.weight, scheme, layout, len(context.layers))
        )
        context.layers.append((_layer(linear, scheme=scheme, rotation=layout.rotation), None))
    for placeholder, call in find_other_products(graph, linears):
        rows, columns = map(_static, nodes.value(placeholder).shape)
        reason = f"used by {call}, which is not matched as a linear layer"
        context.layers.append((Layer(layer_name(placeholder), columns, rows, reason=reason), None))

    rewrite = _rewrite_weights_only if context.options.activations == "float" else _rewrite
    replaced: list[Node] = []
    for group in by_input.values():
        for chosen in group:
            replaced += [chosen.linear.node, *chosen.linear.path, *_input(chosen.linear)[1]]
        rewrite(group, context)
    nodes.erase_unused(replaced)


def _static(size: int | torch.SymInt) -> int:
    return int(size) if is_concrete_int(size) else -1


def _layer(linear: Linear, scheme: str | None = None, reason: str | None = None, rotation: int = 1) -> Layer:
    return Layer(
        linear.name, _static(linear.in_features), _static(linear.out_features), scheme, reason, rotation
    )


def _input(linear: Linear) -> tuple[Node, list[Node]]:
    return matcher.unwrap(linear.x, linear.node, may_round=False)


def _rewrite(group: list[_Chosen], context: Context) -> None:
    first, layout = group[0].linear, group[0].layout
    x = _input(first)[0]
    recipe = Call(steps.rotate, (x,), {"group": layout.rotation}) if layout.rotation > 1 else x
    both = nodes.emit(
        first.node, carriers.quantize, *recipes.encode(recipe), layout.dtype, next(context.sites)
    )
    codes, scales = (nodes.emit(first.node, operator.getitem, both, index) for index in (0, 1))
    stacks: dict[Hashable, list[_Chosen]] = {}
    for chosen in group:
        stacks.setdefault(_stack_key(chosen.linear, first.node), []).append(chosen)
    for stack in stacks.values():
        _multiply(stack, codes, scales, context)
    if len(group) > 1:
        context.fusions["shared quantize"] += 1


def _stack_key(linear: Linear, first: Node) -> Hashable:
    """Layers with equal keys become one GEMM."""
    bias = linear.bias
    bias_ready = bias is None or (_is_row(bias, linear) and _bias_source(bias, first) < first)
    # Attention kernels need the 16-byte alignment that a layer's own output has.
    if not bias_ready or int(linear.out_features) % 8:
        return linear.node
    return nodes.value(linear.node).dtype


def _bias_source(bias: Node, at: Node) -> Node:
    return matcher.unwrap(bias, at, may_round=True)[0]


def _is_row(bias: Node, linear: Linear) -> bool:
    return nodes.equal(nodes.value(bias).shape, [linear.out_features])


def _multiply(stack: list[_Chosen], codes: Node, scales: Node, context: Context) -> None:
    linears = [chosen.linear for chosen in stack]
    at = linears[0].node
    dtype = nodes.value(at).dtype
    w, w_scales = _parts(stack, context)
    operands, text = recipes.encode(
        Call(steps.rescale, (carriers.PRODUCT, scales, w_scales, _bias(linears, w_scales)))
    )
    site = next(context.sites)
    arguments = (codes, w, operands[1:], text, dtype, context.options.fast_accum, site)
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
    _record(stack, site, context)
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


def _rewrite_weights_only(group: list[_Chosen], context: Context) -> None:
    for chosen in group:
        linear, site = chosen.linear, next(context.sites)
        at, dtype = linear.node, nodes.value(linear.node).dtype
        w = nodes.emit(
            at, carriers.dequantize, *_parts([chosen], context), chosen.layout.rotation, dtype, site
        )
        x, bias = (node and nodes.emit(at, "to", node, dtype) for node in (linear.x, linear.bias))
        at.replace_all_uses_with(nodes.emit(at, F.linear, x, w, bias))
        _record([chosen], site, context)


def _record(stack: list[_Chosen], site: int, context: Context) -> None:
    for chosen in stack:
        context.layers[chosen.row] = (context.layers[chosen.row][0], site)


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
