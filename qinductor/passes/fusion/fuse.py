"""Grow the prologues and epilogues of the fused ops. What none takes stays as the model wrote it."""

import operator

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from qinductor import _torch
from qinductor.ops import act_mul, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion import patterns
from qinductor.passes.fusion.absorb import Absorption, emit_operands, recipe_of, traced_operands

_PRODUCERS = (*prims.NORMS, prims.multiply, prims.modulate, prims.adapt, prims.concat, prims.join)
# Up to this many values a pass takes the time of its launch, and Inductor can join it with its neighbours.
_FEW_VALUES = 1 << 18


def is_producer(prim: prims.Primitive) -> bool:
    """Whether a prologue takes the primitive."""
    return prim.is_activation or prim in _PRODUCERS


def absorb_producers(graph: Graph, context: Context) -> None:
    """Let each ``quantize``, and each pass that stands for one, compute its own input."""
    for node in [n for n in graph.nodes if n.target is fused.quantize or n.meta.get("feeds_gemm")]:
        call = _torch.bound_arguments(node)
        (x, *others), text = call["operands"], call["recipe"]
        fed = _adapters_fed_by(node, x)
        producer, absorption = Absorption(node, fed=fed).grow(x, is_producer)
        if not _has_static_rows(producer):
            producer, absorption = x, Absorption(node)
        recipe, total = recipes.decode([producer, *others], text), None
        if fed and isinstance(producer, Call):
            recipe, total = recipes.decode([Call(prims.keep, (producer,)), *others], text), x
        elif node.target is fused.quantize:
            recipe, absorption, total = _with_residual(recipe, absorption)
        elif not isinstance(recipe, Call):  # the GEMM reads the floats itself
            _replace(node, nodes.emit(node, "to", recipe, nodes.value(node).dtype), absorption)
            continue
        call["operands"], call["recipe"] = emit_operands(recipe, node)
        node.args = tuple(call.values())
        if total:
            _keep(node, total)
        nodes.erase_unused(absorption.taken)
        context.count_fusion(recipe, "{}+quantize")


def _adapters_fed_by(quantize: Node, x: Node) -> frozenset[Node]:
    """The LoRAs that read the op's input, and for which it can write that out in float."""
    if quantize.target is not fused.quantize or not _is_contiguous(x):
        return frozenset()
    return frozenset(user for user in x.users if "feeds_adapters" in user.meta and user > quantize)


def _is_contiguous(node: Node) -> bool:
    return nodes.memory_order(nodes.value(node)) == [*range(nodes.value(node).dim())]


def _with_residual(recipe: Recipe, absorption: Absorption) -> tuple[Recipe, Absorption, Node | None]:
    """The recipe with the sum that its norm reads, and the node of that sum if later code reads it too."""
    if not isinstance(recipe, Call) or recipe.prim in (prims.concat, prims.join):
        return recipe, absorption, None
    x, *rest = recipe.args
    grow = _grow_sum if isinstance(x, Node) and recipe.prim in prims.NORMS else _with_residual
    x, absorption, total = grow(x, absorption)
    return Call(recipe.prim, (x, *rest), recipe.constants), absorption, total


def _grow_sum(node: Node, absorption: Absorption) -> tuple[Recipe, Absorption, Node | None]:
    at = absorption.at
    call, found = next(patterns.recognise(node, lambda prim: prim is prims.add), (None, None))
    if not found or found.computed != (node,) or not effects.same_segment(node, at):
        return node, absorption, None
    total, others = node, [user for user in nodes.readers(node) if not absorption.frees(user)]
    if len(others) == 1 and others[0] < at and matcher.passes_through(others[0], may_round=True):
        total, others = others[0], list(nodes.readers(others[0]))  # a float32 sum, narrowed at once
    grown = absorption.taking([node, total, *found.passed])
    if not others:
        return call, grown, None
    if _is_contiguous(total) and all(user > at for user in others):
        return Call(prims.keep, (call,)), grown, total
    return node, absorption, None


def _keep(quantize: Node, total: Node) -> None:
    """Have the op return the kept value as well, for the nodes after it."""
    call = _torch.bound_arguments(quantize) | {"kept": nodes.value(total).dtype}
    keeping = nodes.emit(quantize, fused.quantize_and_keep, *call.values())
    quantize.replace_all_uses_with(keeping)
    effects.substitute(total, nodes.emit(quantize, operator.getitem, keeping, 2))
    quantize.graph.erase_node(quantize)


def absorb_consumers(graph: Graph, context: Context) -> None:
    """Let each ``scaled_mm`` apply the gate and the residual that follow it.

    After a library GEMM that takes a pass of its own. So a residual without a gate is left for whatever reads
    the sum, unless nothing in the graph does or the GEMM is weight-only.
    """
    for node in list(graph.nodes):
        if not nodes.is_inference(node):
            continue
        for call, absorption in Absorption(node).readings(
            node, (prims.gate_residual, prims.add).__contains__
        ):
            adapted, absorption = absorption.grow(call.args[0], lambda prim: prim is prims.adapt)
            (gemm, *terms), with_terms = recipes.encode(adapted)
            absorption = absorption.taking([gemm])
            alone = gemm not in (*call.args[1:], *terms) and absorption.frees(gemm)
            if gemm.target is fused.scaled_mm and alone and effects.same_segment(gemm, node):
                weight_only = nodes.is_float(_torch.bound_arguments(gemm)["x"])
                ends_graph = all(user.op == "output" for user in node.users)
                if call.prim is prims.add and not (weight_only or ends_graph):
                    continue
                inner = recipes.decode([recipe_of(gemm), *terms], with_terms)
                recipe, absorption = absorption.with_first(call, inner, lambda prim: prim is prims.join)
                (_, *operands), text = emit_operands(recipe, node)
                y = nodes.emit_changed(
                    node, gemm, operands=operands, recipe=text, dtype=nodes.value(node).dtype
                )
                _replace(node, y, absorption)
                context.fusions["+".join(["gemm", *recipes.labels(adapted), call.prim.label])] += 1
                break


def expand_public_ops(graph: Graph, context: Context) -> None:
    """Put its fused op in the place of each op that the model calls through ``qinductor.ops``."""
    for op, expand in act_mul.EXPANSIONS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            fused_op, arguments = expand(next(context.sites), *node.args)
            node.replace_all_uses_with(new := nodes.insert(node, fused_op, arguments, {}, nodes.value(node)))
            graph.erase_node(node)
            context.was_quantized = True
            context.count_fusion(recipe_of(new), "{}+quantize" if fused_op is fused.quantize else "{}")


def fuse_head_norm_and_rope(graph: Graph, context: Context) -> None:
    """Run the norm of each attention head and its rotary embedding as one pass.

    This is not a consumer of the GEMM, because in a double block one RoPE covers the outputs of two.
    """
    erased: set[Node] = set()
    # Going backwards meets the cast that ends a RoPE before the RoPE, so the cast is absorbed too.
    for node in reversed(list(graph.nodes)):
        if node in erased or not nodes.is_inference(node):
            continue
        for call, absorption in Absorption(node).readings(node, prims.ROPES.__contains__):
            normed, absorption = absorption.grow(
                call.args[0], (*prims.NORMS, prims.adapt, prims.join).__contains__
            )
            recipe = Call(call.prim, (normed, *call.args[1:]), call.constants)
            if (recipes.has(recipe, prims.NORMS) or _is_slow_alone(recipe)) and _has_static_rows(recipe):
                traced = nodes.value(node)
                arguments = (traced.dtype, nodes.memory_order(traced), next(context.sites))
                heads = nodes.emit(node, fused.map_rows, *emit_operands(recipe, node), *arguments)
                _replace(node, heads, absorption)
                erased |= absorption.taken
                context.count_fusion(recipe, "{}")
                break


def _is_slow_alone(rope: Call) -> bool:
    """Whether a RoPE reads much that lies in memory anyway, which Inductor does well below memory's speed."""
    x = recipes.encode(rope)[0][0]
    if rope.prim is prims.rope or recipes.has(rope, [prims.join]):
        return False
    while base := nodes.viewed(x):
        x = base
    in_memory = nodes.name_of(x) in ("linear", "rms_norm")
    return in_memory and not statically_known_true(nodes.value(x).numel() <= _FEW_VALUES)


def _has_static_rows(recipe: Recipe) -> bool:
    """Whether the width of every operand is known, as a kernel that holds whole rows needs."""
    return all(is_concrete_int(operand.shape[-1]) for operand in traced_operands(recipe))


def _replace(old: Node, new: Node, absorption: Absorption) -> None:
    effects.substitute(old, new)
    nodes.erase_unused([old, *absorption.taken])
