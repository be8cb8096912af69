"""What to tell the user about a rewritten graph."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from qinductor import reporting
from qinductor.options import CONV_IS_OFF
from qinductor.passes.analysis import nodes
from qinductor.passes.context import Context
from qinductor.passes.diagnostics.audit import MOST_BYTES
from qinductor.passes.diagnostics.idle import describe, idle_options, skip_label

_SEE_REPORT = "See `print(qinductor.report())`."
_ONE_BY_ONE = (
    "the model's layers are compiled one by one, because each has a hook (leaf-level or sequential "
    "offloading, layerwise casting). Nothing is fused. Layers of one shape share the first one's graph, so "
    "the report cannot tell them apart. Offloading whole blocks is faster, and after "
    "`qinductor.quantize_` half as many bytes move"
)


def warnings_for(context: Context) -> list[str]:
    """Those that the graph alone is cause for. They account for the options that are idle as a result."""
    idle, messages = idle_options(context, {}), context.warnings
    if context.options.scheme != "none" and _is_a_hooked_layer(context):
        reporting.note(_ONE_BY_ONE)
    if messages:
        context.explained.update(idle, [MOST_BYTES])
    if messages or context.options.scheme == "none":
        return messages
    if context.parts or context.was_quantized or "attention" in context.heeded or context.variants:
        return []
    if not (why := _why_nothing_is_quantized(context)):
        return []
    if any(layer.reason == CONV_IS_OFF for layer, _ in context.layers):
        why += "; the option `conv` would take convolutions"
    if not context.is_whole_call:  # another piece may have attention
        idle = {label: reasons for label, reasons in idle.items() if not label.startswith("attention=")}
    context.explained.update(idle, [MOST_BYTES])
    others = describe({label: reasons for label, reasons in idle.items() if not label.startswith("scheme=")})
    return [" ".join(filter(None, (f"no layer was quantized ({why}).", others, _SEE_REPORT)))]


def _is_a_hooked_layer(context: Context) -> bool:
    """Whether the graph is one layer of a model, cut off by a hook that replaced its ``forward``."""
    model = context.call.model
    if model is None or not context.call.after_graph_break or len(context.layers) != 1:
        return False
    layer = dict(model.named_modules()).get(context.layers[0][0].name)
    return layer is not None and "forward" in vars(layer)


def _why_nothing_is_quantized(context: Context) -> str | None:
    """None if the graph is a piece of a model whose other pieces may well have layers to quantize."""
    layers = [layer for layer, _ in context.layers]
    reasons = "; ".join(dict.fromkeys(str(x.reason) for x in layers if x.reason != CONV_IS_OFF))
    if (
        layers
        and (context.call.callers or context.options.plan)
        and all(layer.name in context.exemptions for layer in layers)
    ):
        return None  # a block that was singled out
    model = context.call.model
    if context.is_whole_call:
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
    distinct = {id(kernel): kernel for _, kernel in sorted(kernels.items())}  # a block op has several sites
    report.kernels += [replace(kernel, graph=graph) for kernel in distinct.values()]
    for layer, site in context.layers:
        choice = kernels[site].choice if site is not None and site in kernels else None
        report.layers.append(replace(layer, kernel=choice, graph=graph))
    idle = idle_options(context, kernels)
    for glob in context.options.own_skips:
        report.skips[glob] = report.skips.get(glob, False) or skip_label(glob) not in idle
