"""Split a graph into a variant for each kind of step in a spike schedule: dense, sparse, and reusing.

Each takes the graph's inputs and returns its results. The sparse one also takes a ``Selection``. It and the
dense one also return the outputs of self-attention, ``[B, S, H, D]``, which the reusing one takes instead.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from qinductor import _torch
from qinductor.ops import fused
from qinductor.ops.key_blocks import Selection
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.attention.approximate import rewrite_attention
from qinductor.passes.attention.exact import share_grouped_keys, skip_masked_keys
from qinductor.passes.attention.sdpa import Attention
from qinductor.passes.context import Context, GraphVariants
from qinductor.passes.fusion.columns import Product


def self_attention(graph: Graph) -> list[Node]:
    return [call.node for call in Attention.all_in(graph) if call.is_self_attention]


def make_variants(graph: Graph, context: Context) -> None:
    """The given graph, whose attention is not rewritten yet, becomes the dense variant."""
    if not context.scheduled:
        return
    if not context.has_self_attention:
        reasons = (
            call.why_untouched() or ("it is causal" if call.is_causal else "its keys are other tokens")
            for call in Attention.all_in(graph)
        )
        context.notes += [f"attention is left out of the spike schedule: {why}" for why in reasons]
        return
    gm: Any = graph.owning_module
    sparse, reusing = _torch.copy_graph(gm), _torch.copy_graph(gm)
    # The dense variant tells the report of all that is left in the reusing one, and of exact attention.
    unreported = replace(context, layers=[], fusions=Counter(), notes=[], warnings=[])
    outputs = _take_outputs(reusing.graph)
    _narrow_products(reusing.graph, unreported)
    rewrite_attention(reusing.graph, unreported)
    for each in (gm, sparse):
        _return_outputs(each.graph)
    with _torch.tracing(outputs):
        selection = outputs[0].new_empty(len(Selection._fields), dtype=torch.float32)
    chosen = _add_input(sparse.graph, "selection", selection)
    rewrite_attention(sparse.graph, context, chosen)
    for each in (sparse, reusing):
        skip_masked_keys(each.graph, unreported)
        share_grouped_keys(each.graph, unreported)
        each.graph.lint()
        each.recompile()

    context.fusions["cached attention"] += len(outputs)
    symbols = free_symbols(outputs)
    inputs = map(nodes.value, graph.find_nodes(op="placeholder"))
    sizes = [at for at, x in enumerate(inputs) if isinstance(x, torch.SymInt) and free_symbols(x) & symbols]
    context.variants = GraphVariants(sparse if chosen.users else None, selection, reusing, outputs, sizes)


def _add_input(graph: Graph, name: str, traced: Tensor) -> Node:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node = graph.placeholder(name)
    node.target, node.meta["example_value"] = node.name, traced
    _torch.mark_sourceless(node)
    return node


def _return_outputs(graph: Graph) -> None:
    """Inductor drops the copies, unless the model goes on to write what they are made of."""
    copies = []
    for node in self_attention(graph):
        by_token = nodes.emit(at := node.next, "transpose", node, 1, 2)
        copies.append(nodes.emit(at, "clone", by_token, memory_format=torch.contiguous_format))
    end: Any = graph.output_node()
    end.args = ((*end.args[0], *copies),)


def _take_outputs(graph: Graph) -> list[Tensor]:
    outputs = []
    for node in self_attention(graph):
        with _torch.tracing(traced := nodes.value(node)):
            outputs.append(traced.new_empty(traced.transpose(1, 2).shape))
        given = _add_input(graph, "attended", outputs[-1])
        effects.substitute(node, nodes.emit(node, "transpose", nodes.emit(node, "clone", given), 1, 2))
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or effects.has_effect(node))
    return outputs


def _narrow_products(graph: Graph, context: Context) -> None:
    """Where q, k and v were a part of a larger GEMM, compute the rest alone."""
    gemms = graph.find_nodes(op="call_function", target=fused.scaled_mm)
    for product in filter(None, map(Product.at, gemms)):
        if not product.is_plain or not product.views:
            continue
        first = min(columns.start for columns in product.views.values())
        last = max(columns.stop for columns in product.views.values())
        start, stop = (0, first) if first >= product.width - last else (last, product.width)
        if start < stop and product.splits_at(start, stop):
            product.keep_all_but(
                start, stop, product.node, (product.x, product.x_scales), product.site, context
            )
            product.erase()
