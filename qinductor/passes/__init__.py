"""Rewrite Dynamo's graph into qinductor ops, with quantized weights in place of float ones as its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from qinductor import _torch
from qinductor.layouts import Layout
from qinductor.ops import fused
from qinductor.ops.registry import Referee
from qinductor.options import Options
from qinductor.passes.analysis import nodes
from qinductor.passes.analysis.names import name_inputs
from qinductor.passes.attention import variants
from qinductor.passes.attention.sdpa import mark_self_attention, rewrite_attention
from qinductor.passes.context import Context, Weight
from qinductor.passes.fusion.block_ops import offer_halves
from qinductor.passes.fusion.fuse import (
    absorb_consumers,
    absorb_producers,
    expand_public_ops,
    fuse_head_norm_and_rope,
)
from qinductor.passes.fusion.substitution import offer_carriers
from qinductor.passes.normalize.adapters import arrange_adapters
from qinductor.passes.normalize.canonicalize import canonicalize
from qinductor.passes.normalize.rope import respell_rotations
from qinductor.passes.normalize.shards import open_sharded_linears
from qinductor.passes.prequantized.gemm import recognise_products
from qinductor.passes.prequantized.quantize import recognise_quantizing
from qinductor.passes.prequantized.subclasses import open_subclasses
from qinductor.passes.quantize.convolutions import quantize_convolutions
from qinductor.passes.quantize.exemptions import find_exemptions
from qinductor.passes.quantize.linears import quantize_linears
from qinductor.weights.inputs import Inputs
from qinductor.weights.packs import Pack, Source

PASSES = (
    arrange_adapters,
    respell_rotations,
    fuse_head_norm_and_rope,
    recognise_quantizing,
    recognise_products,
    quantize_linears,
    absorb_consumers,
    absorb_producers,
    quantize_convolutions,
    expand_public_ops,
    offer_halves,
    offer_carriers,
)


@dataclass(frozen=True)
class Rewritten:
    gm: GraphModule
    inputs: Inputs
    parts: list[Tensor]  # fake tensors like the quantized parts, which are the last inputs
    context: Context
    has_self_attention: bool
    forks: variants.Forks | None  # with these, `gm` is the dense fork

    @property
    def has_carriers(self) -> bool:
        """Or ops that stand in for them, or forks."""
        return bool(self.context.kernels or self.forks) or any(
            node.target in fused.DEFINITIONS for node in self.gm.graph.nodes
        )


def rewrite(
    original: GraphModule,
    values: Sequence[Any],
    options: Options,
    referee: Referee | None = None,
    scheduled: bool = False,
) -> Rewritten:
    """Run the passes on a copy of the graph, whose inputs in this call are ``values``.

    Attention comes last, since a graph that is ``scheduled`` for spike attention is forked before that.
    """
    gm = _torch.copy_graph(original)
    positions = {node: i for i, node in enumerate(gm.graph.find_nodes(op="placeholder"))}
    context = Context(options, _torch.compiled_call(), referee)
    context.ends_in_break = _torch.ends_in_graph_break(original)
    name_inputs(gm.graph, values, context.call.model)
    find_exemptions(gm.graph, values, context)
    sharded = open_sharded_linears(gm.graph)
    open_subclasses(gm.graph)
    canonicalize(gm.graph)
    for run in PASSES:
        run(gm.graph, context)

    quantized = {weight.placeholder for weights, _ in context.parts for weight in weights}
    kept = [node for node in positions if node.users or node not in quantized]
    inputs = Inputs(
        kept=tuple(positions[node] for node in kept),
        packs=tuple(_pack(weights, layout, positions) for weights, layout in context.parts),
        sharded=frozenset(positions[node] for node in sharded),
    )
    for node in quantized.difference(kept):
        gm.graph.erase_node(node)

    mark_self_attention(gm.graph, guards=scheduled)
    has_self_attention = bool(variants.self_attention(gm.graph))
    forked = variants.fork(gm, context) if scheduled else None
    rewrite_attention(gm.graph, context)
    gm.graph.lint()
    gm.recompile()
    parts = [nodes.value(node) for parts in context.parts.values() for node in parts.values()]
    return Rewritten(gm, inputs, parts, context, has_self_attention, forked)


def _pack(weights: Sequence[Weight], layout: Layout, positions: Mapping[Node, int]) -> Pack:
    traced = [nodes.value(weight.placeholder) for weight in weights]
    sources = (
        Source(weight.name, positions[weight.placeholder], weight.order, (*map(int, x.shape),), x.dtype)
        for weight, x in zip(weights, traced, strict=True)
    )
    return Pack(tuple(sources), layout, traced[0].device)
