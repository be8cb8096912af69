"""Grow the epilogues of the GEMMs, and fuse what follows a layer but needs its whole rows."""

import torch
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion.absorb import Absorption, emit_operands, emit_pass, has_static_rows, recipe_of
from qinductor.passes.products import limits


def absorb_consumers(graph: Graph, context: Context) -> None:
    """Let each ``scaled_mm`` apply the gate and the residual that follow it.

    After a library GEMM that takes a pass of its own. So a residual without a gate is left for whatever reads
    the sum, unless nothing in the graph does, or no library is likely to run the GEMM.
    """
    for node in list(graph.nodes):
        if nodes.is_inference(node) and not _torch.is_erased(node):
            cast = matcher.rounding_of(node)
            if not (cast and _absorb_sum(cast, context)):
                _absorb_sum(node, context)


def _absorb_sum(node: Node, context: Context) -> bool:
    dtype = nodes.value(node).dtype
    for call, absorption in Absorption(node).readings(node, prims.RESIDUALS.__contains__):
        adapted, absorption = absorption.grow(call.args[0], lambda prim: prim is prims.adapt)
        (gemm, *terms), with_terms = recipes.encode(adapted)
        absorption = absorption.taking([gemm])
        alone = gemm not in (*call.args[1:], *terms) and absorption.frees(gemm)
        if gemm.target is not fused.scaled_mm or not alone or not effects.same_segment(gemm, node):
            continue
        # The kernels round the layer's output to the type of their result, which must not overflow.
        holds_product = torch.promote_types(nodes.value(gemm).dtype, dtype) == dtype
        ends_graph = all(user.op == "output" for user in node.users)
        pays = call.prim is prims.gate_residual or ends_graph or _runs_on_our_kernel(gemm, dtype, context)
        if holds_product and pays:
            inner = recipes.decode([recipe_of(gemm), *terms], with_terms)
            recipe, absorption = absorption.with_first(call, inner, lambda prim: prim is prims.join)
            (_, *operands), text = emit_operands(recipe, node)
            absorption.finish(nodes.emit_changed(node, gemm, operands=operands, recipe=text, dtype=dtype))
            context.fusions["+".join(["gemm", *recipes.labels(adapted), call.prim.label])] += 1
            return True
    return False


def _runs_on_our_kernel(gemm: Node, dtype: torch.dtype, context: Context) -> bool:
    x = _torch.bound_arguments(gemm)["x"]
    is_weight_only = nodes.is_float(x)
    return is_weight_only or (limits.has_many_rows(gemm) and limits.runs_on_templates(x, dtype, context))


def fuse_norms_after_layers(graph: Graph, context: Context) -> None:
    """Run ``residual + gate * norm(layer(x))`` as one pass, if no prologue has taken it."""
    # Going backwards meets the cast that ends a sum before the sum.
    for node in reversed(list(graph.nodes)):
        if nodes.is_inference(node) and not _torch.is_erased(node):
            for recipe, absorption in Absorption(node).normed_sums(node):
                follows_layer = recipes.encode(recipe)[0][0].target is fused.scaled_mm
                if follows_layer and has_static_rows(recipe):
                    absorption.finish(emit_pass(recipe, node, nodes.value(node), context))
                    context.count_fusion(recipe, "{}")
                    break
