"""Emit what an operand plan asks for: the input's codes, and the weight as the GEMM takes it."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from qinductor import _torch, hardware
from qinductor.layouts import Layout
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import SMALLEST_SCALE, QuantSpec, largest_code
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import nodes
from qinductor.passes.analysis.linears import Linear
from qinductor.passes.context import Context
from qinductor.passes.quantize.plans import Input, OperandPlan, Scaling, Weights

Parts = Mapping[str, Node]


@dataclass(frozen=True)
class Operand:
    """One side of a GEMM. Scales that change along the sum are applied within it, and the others after it."""

    values: Node
    after: Node | None = None
    within: Node | None = None
    packing: tuple[Any, ...] = ()  # the last arguments of `scaled_mm`
    site: int | None = None  # of the pass that wrote the values


def prepare_input(x: Node, at: Node, how: Input, weights: Sequence[Parts], site: int) -> Operand:
    """``weights`` are those of the layers that share the result, and so their smoothing."""
    emit, smoothing = partial(nodes.emit, at), weights[0].get("smoothing")
    divisor = None
    if how.scaling is Scaling.STATIC and "input_scale" in weights[0]:
        # They were calibrated on this one input. Should they differ, the largest saturates least.
        divisor = reduce(partial(emit, torch.maximum), (parts["input_scale"] for parts in weights))
    elif how.scaling is Scaling.BY_ROW:
        smoothed = emit("mul", emit("float", x), smoothing) if smoothing else emit("float", x)
        amax = emit("amax", emit("abs", smoothed), -1, keepdim=True)
        reach = largest_code(how.dtype) * largest_code(torch.float8_e4m3fn) / how.rotation**0.5
        divisor = emit("clamp", emit("div", amax, reach), min=SMALLEST_SCALE)
    recipe: Recipe = x
    if divisor or smoothing:
        recipe = Call(prims.rescale, (x, divisor and emit("reciprocal", divisor), smoothing, None))
    recipe = rotated(recipe, how.rotation)

    if how.spec is None:
        values = map_rows(at, recipe, how.dtype, site)
        values.meta["feeds_gemm"] = True
        return Operand(values)
    codes, scales = quantize(at, recipe, how.dtype, how.spec, site)
    if how.spec.group:
        return Operand(codes, after=divisor, within=scales)
    return Operand(codes, after=emit("mul", scales, divisor) if divisor else scales)


def new_parts(stack: Sequence[Linear], layout: Layout, width: int, context: Context) -> dict[str, Node]:
    """The graph inputs for a stack's quantized weights, added after all others at their first use."""
    weights = tuple(layer.weight for layer in stack if layer.weight)
    key = (weights, layout)
    if key not in context.parts:
        graph, traced = stack[0].node.graph, nodes.value(weights[0].placeholder)
        with _torch.tracing(traced):
            fakes = layout.empty(sum(layer.weight_rows for layer in stack), width, traced.device)
        context.parts[key] = {}
        for name, fake in fakes.items():
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                placeholder = graph.placeholder(f"quantized_{len(context.parts)}_{name}")
            placeholder.meta.update(example_value=fake, segment=0)
            _torch.mark_static(placeholder)
            context.parts[key][name] = placeholder
    return context.parts[key]


def stack_parts(layers: Sequence[Parts], at: Node) -> Parts:
    """The parts of stored layers as those of one. Several have only plain codes, and a scale for each row."""
    if len(layers) == 1:
        return layers[0]
    return {name: nodes.emit_stack(at, [parts[name] for parts in layers]) for name in ("codes", "scales")}


def drop_float_weights(graph: Graph, context: Context) -> None:
    """Erase the inputs whose quantized parts have taken their place."""
    for node in {weight.placeholder for weights, _ in context.parts for weight in weights}:
        if not node.users:
            graph.erase_node(node)


def prepare_weight(
    parts: Parts, at: Node, layout: Layout, width: int, plan: OperandPlan, sites: Iterator[int]
) -> Operand:
    emit, codes, scales = partial(nodes.emit, at), parts["codes"], parts["scales"]
    if plan.weights is Weights.PLAIN:
        return Operand(codes, within=scales) if layout.blocks else Operand(codes, after=scales)
    traced = nodes.value(codes)
    if traced.dtype != torch.uint8 and not hardware.target_of(traced.device).multiplies(traced.dtype):
        codes = emit("view", codes, torch.uint8)
    packing = layout.packing(width)
    group_scales, offsets, table = map(parts.get, ("group_scales", "offsets", "table"))
    if plan.weights is Weights.PACKED:
        return Operand(codes, scales, group_scales, (packing.text, offsets, table))

    recipe = Call(prims.unpack, (codes, group_scales, offsets, table), asdict(packing))
    dtype, site = plan.input.dtype, next(sites)
    if plan.weights is Weights.WIDENED:
        return Operand(map_rows(at, recipe, dtype, site), after=scales)
    if plan.weights is Weights.DECODED:
        scaled = Call(prims.rescale, (recipe, emit("unsqueeze", scales, 1), None, None))
        return Operand(map_rows(at, scaled, dtype, site), site=site)
    # A power of two leaves the mantissas as they are, so MX weights stay exact, and many of NVFP4's.
    spec = QuantSpec.shifting(dtype, widened=True) if dtype.is_floating_point else QuantSpec.filling(dtype)
    turned = rotated(recipe, plan.input.rotation // layout.rotation)
    codes, factors = quantize(at, turned, dtype, spec, site)
    return Operand(codes, after=emit("mul", emit("flatten", factors), scales))


def low_rank_term(x: Node, at: Node, parts: Parts, layout: Layout, sites: Iterator[int]) -> Node:
    emit, dtype = partial(nodes.emit, at), nodes.value(at).dtype
    down = parts["down"]
    if layout.rotation > 1:
        down = map_rows(at, rotated(down, layout.rotation), dtype, next(sites))
    for factor in (down, parts["up"]):
        x = emit(torch.nn.functional.linear, emit("to", x, dtype), emit("to", factor, dtype))
    return x


def rotated(recipe: Recipe, group: int) -> Recipe:
    return Call(prims.rotate, (recipe,), {"group": group}) if group > 1 else recipe


def map_rows(at: Node, recipe: Recipe, dtype: torch.dtype, site: int) -> Node:
    operands, text = recipes.encode(recipe)
    order = [*range(nodes.value(operands[0]).dim())]
    return nodes.emit(at, fused.map_rows, operands, text, dtype, order, site)


def quantize(at: Node, recipe: Recipe, dtype: torch.dtype, spec: QuantSpec, site: int) -> tuple[Node, Node]:
    text = [] if spec == QuantSpec.filling(dtype) else [spec.text]
    both = nodes.emit(at, fused.quantize, *recipes.encode(recipe), dtype, site, *text)
    return nodes.emit(at, operator.getitem, both, 0), nodes.emit(at, operator.getitem, both, 1)
