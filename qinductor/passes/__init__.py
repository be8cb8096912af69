"""Rewrite Dynamo's graph into qinductor ops, with quantized weights in place of float ones as its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from qinductor import _torch, logs
from qinductor.layouts import Layout
from qinductor.ops import fused
from qinductor.ops.registry import Selector
from qinductor.options import Options
from qinductor.passes.analysis import nodes
from qinductor.passes.analysis.names import name_inputs
from qinductor.passes.attention.approximate import rewrite_attention
from qinductor.passes.attention.exact import share_grouped_keys, skip_masked_keys
from qinductor.passes.attention.sdpa import mark_self_attention
from qinductor.passes.attention.variants import make_variants
from qinductor.passes.context import Context, Weight
from qinductor.passes.diagnostics.missed import explain_missed_fusions
from qinductor.passes.fusion.block_ops import substitute_block_ops
from qinductor.passes.fusion.epilogues import absorb_consumers, fuse_norms_after_layers
from qinductor.passes.fusion.lookups import absorb_lookups
from qinductor.passes.fusion.prologues import absorb_producers, expand_public_ops
from qinductor.passes.fusion.rope import fuse_head_norm_and_rope
from qinductor.passes.fusion.substitution import substitute_fused_ops
from qinductor.passes.normalize.adapters import arrange_adapters
from qinductor.passes.normalize.autocast import drop_idle_autocasts
from qinductor.passes.normalize.canonicalize import canonicalize
from qinductor.passes.normalize.kitchen import decompose_kitchen_ops
from qinductor.passes.normalize.rope import normalize_rope
from qinductor.passes.normalize.routing import simplify_routing
from qinductor.passes.normalize.shards import open_sharded_linears
from qinductor.passes.prequantized.gemm import recognise_products
from qinductor.passes.prequantized.gguf import open_gguf_weights
from qinductor.passes.prequantized.quantize import recognise_quantizing
from qinductor.passes.prequantized.subclasses import open_subclasses
from qinductor.passes.products.activations import absorb_kept_activations
from qinductor.passes.products.adapters import absorb_adapters
from qinductor.passes.products.glu import absorb_gated_activations
from qinductor.passes.products.heads import absorb_heads
from qinductor.passes.quantize.convolutions import quantize_convolutions
from qinductor.passes.quantize.exemptions import find_exemptions
from qinductor.passes.quantize.experts import quantize_experts
from qinductor.passes.quantize.linears import quantize_linears
from qinductor.passes.quantize.operands import drop_float_weights
from qinductor.weights.inputs import Inputs
from qinductor.weights.packs import Pack, Source

# Each edits Dynamo's graph. Those that work on Inductor's own are part of lowering: see `PrepareOps`.
PASSES = (
    # Learn whose weights the inputs are.
    name_inputs,
    find_exemptions,
    # Leave the patterns fewer forms of the same math.
    open_sharded_linears,
    open_subclasses,
    open_gguf_weights,
    drop_idle_autocasts,
    simplify_routing,
    canonicalize,
    decompose_kitchen_ops,
    arrange_adapters,
    normalize_rope,
    # Emit the fused ops, and grow their prologues and epilogues.
    fuse_head_norm_and_rope,
    recognise_quantizing,
    recognise_products,
    quantize_experts,
    quantize_linears,
    absorb_adapters,
    absorb_consumers,
    absorb_producers,
    fuse_norms_after_layers,
    absorb_lookups,
    quantize_convolutions,
    explain_missed_fusions,
    expand_public_ops,
    # Offer them to registered ops, and to the CUDA GEMM.
    substitute_block_ops,
    absorb_heads,
    absorb_gated_activations,
    absorb_kept_activations,
    substitute_fused_ops,
    drop_float_weights,
    # Attention comes last, so that the variants of a spike schedule share all of the above.
    mark_self_attention,
    make_variants,
    rewrite_attention,
    skip_masked_keys,
    share_grouped_keys,
)


@dataclass(frozen=True)
class Rewritten:
    gm: GraphModule
    inputs: Inputs
    parts: list[Tensor]  # fake tensors like the quantized parts, which are the last inputs
    context: Context

    @property
    def has_fused_ops(self) -> bool:
        """Or ops that stand in for them, or variants, or attention that has lost its copies."""
        grouped = self.context.fusions["grouped attention"]
        return bool(self.context.kernels or self.context.variants or grouped) or any(
            node.target in fused.DEFINITIONS for node in self.gm.graph.nodes
        )


def rewrite(
    original: GraphModule,
    values: Sequence[Any],
    options: Options,
    selector: Selector | None = None,
    scheduled: bool = False,
) -> Rewritten:
    """Run the passes on a copy of the graph, whose inputs in this call are ``values``."""
    gm = _torch.copy_graph(original)
    positions = {node: i for i, node in enumerate(gm.graph.find_nodes(op="placeholder"))}
    context = Context(options, _torch.compiled_call(), selector, scheduled)
    context.values = dict(zip(positions, values, strict=True))
    context.ends_in_break = _torch.ends_in_graph_break(original)
    logs.log_graph("from Dynamo", gm.graph)
    for run in PASSES:
        with logs.logged(run.__name__, gm.graph, context.matches):
            run(gm.graph, context)
    context.values.clear()
    gm.graph.lint()
    gm.recompile()

    inputs = Inputs(
        kept=tuple(at for node, at in positions.items() if not _torch.is_erased(node)),
        packs=tuple(_pack(weights, layout, positions) for weights, layout in context.parts),
        sharded=frozenset(at for node, at in positions.items() if node.meta.get("is_shard")),
    )
    parts = [nodes.value(node) for parts in context.parts.values() for node in parts.values()]
    return Rewritten(gm, inputs, parts, context)


def _pack(weights: Sequence[Weight], layout: Layout, positions: Mapping[Node, int]) -> Pack:
    traced = [nodes.value(weight.placeholder) for weight in weights]
    sources = (
        Source(
            weight.name,
            positions[weight.placeholder],
            weight.order,
            (*map(int, x.shape),),
            x.dtype,
            weight.bank,
        )
        for weight, x in zip(weights, traced, strict=True)
    )
    return Pack(tuple(sources), layout, traced[0].device)
