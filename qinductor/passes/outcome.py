"""What to tell the user about a rewritten graph."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch.fx import GraphModule

from qinductor import _torch, reporting
from qinductor.options import matches
from qinductor.passes import nodes
from qinductor.passes.context import Context

_ONE_BY_ONE = (
    "the model's layers are compiled one by one, because each has a hook (leaf-level or sequential "
    "offloading, layerwise casting). Nothing is fused. Layers of one shape share the first one's graph, so "
    "`skip` and the report cannot tell them apart, and past Dynamo's `recompile_limit` the rest run in "
    "float. Offload whole blocks instead, after `qinductor.quantize_`, or else the weights are quantized "
    "again each time they return."
)


def warnings_for(context: Context, original: GraphModule) -> list[str]:
    if context.options.scheme == "none":
        return context.warnings
    if _is_a_hooked_layer(context):
        return [*context.warnings, _ONE_BY_ONE]
    if context.warnings or context.parts or context.was_quantized or _took_attention(context):
        return context.warnings
    why = _why_nothing_is_quantized(context, original)
    if why and context.unasked_convolutions:
        why += "; the option `conv` would take convolutions"
    return [f"no layer was quantized ({why}). See `print(qinductor.report())`."] if why else []


def _took_attention(context: Context) -> bool:
    return any(name.endswith(" attention") for name in context.fusions)


def _is_a_hooked_layer(context: Context) -> bool:
    """Whether the graph is one layer of a model, cut off by a hook that replaced its ``forward``."""
    model, after_graph_break = context.call
    if model is None or not after_graph_break or len(context.layers) != 1:
        return False
    layer = dict(model.named_modules()).get(context.layers[0][0].name)
    return layer is not None and "forward" in vars(layer)


def _why_nothing_is_quantized(context: Context, original: GraphModule) -> str | None:
    """None if the graph is a piece of a model whose other pieces may well have layers to quantize."""
    reasons = "; ".join(dict.fromkeys(str(layer.reason) for layer, _ in context.layers))
    model, after_graph_break = context.call
    if not after_graph_break and not _torch.ends_in_graph_break(original):
        return reasons or "there is no linear layer"
    if model is None:
        return None if any(layer.scheme for layer in reporting.current().layers) else reasons
    if any(name.endswith("weight_codes") for name, _ in model.named_buffers()):
        return None
    width, conv = context.options.min_features, context.options.conv
    plain = (p for p in model.parameters() if type(p) is torch.nn.Parameter and p.dtype in nodes.FLOATS)
    weights = (p for p in plain if p.dim() == 2 or (conv and p.dim() > 2))
    if any(min(p.shape[:2]) * math.prod(p.shape[2:]) >= width for p in weights):
        return None
    return f"no float layer is as wide as min_features={width}"


def add_to_report(context: Context, kernels: Mapping[int, reporting.Kernel]) -> None:
    """``kernels`` holds what the lowerings chose for each site."""
    kernels = {**context.kernels, **kernels}
    report = reporting.current()
    graph = report.graphs
    report.graphs += 1
    report.fusions.update(context.fusions)
    report.notes += [f"in graph {graph}, {note}" for note in dict.fromkeys(context.notes)]
    distinct = {id(kernel): kernel for _, kernel in sorted(kernels.items())}  # a half has several sites
    report.kernels += [replace(kernel, graph=graph) for kernel in distinct.values()]
    for layer, site in context.layers:
        choice = kernels[site].choice if site is not None and site in kernels else None
        report.layers.append(replace(layer, kernel=choice, graph=graph))
    for glob in context.options.own_skips:
        matched = any(matches(glob, layer.name) for layer, _ in context.layers)
        report.skips[glob] = report.skips.get(glob, False) or matched
