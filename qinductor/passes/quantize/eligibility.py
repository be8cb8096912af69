"""Which layers are quantized and by which operand plan, and why the others are not."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from qinductor import _torch, hardware, layouts
from qinductor.layouts.weight import filter_order
from qinductor.ops import fused
from qinductor.ops.window import Window
from qinductor.options import ROUTER, SCHEME_IS_NONE
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.analysis.conditioning import find_conditioning
from qinductor.passes.analysis.convolutions import Convolution
from qinductor.passes.analysis.experts import find_routers
from qinductor.passes.analysis.linears import Linear, is_quantized
from qinductor.passes.context import Context
from qinductor.passes.quantize import plans
from qinductor.reporting import Intended

_OVERFLOW = f"a sum over more than {plans.MAX_INT8_SUM} inputs could overflow"
# Parts that only a linear layer applies.
_EXTRAS = {"up", "smoothing"}
# On an H100, a block of 512 channels lost to cuDNN on so many pixels, and drew level on four times as many.
_FEW_PIXELS = 256


class Declined(Exception):
    """A layer stays in float. The one argument is the reason."""


class GraphFacts:
    """What is worked out once for all the layers of a graph."""

    def __init__(self, graph: Graph, *, has_stored_weights: bool) -> None:
        self.conditioning = find_conditioning(graph)
        self.routers = find_routers(graph)
        self.has_stored_weights = has_stored_weights


def choose(linear: Linear, context: Context, facts: GraphFacts) -> tuple[layouts.Layout, plans.OperandPlan]:
    """Raises ``Declined`` for a layer that is left as it is."""
    options, stored, result = context.options, linear.stored, nodes.value(linear.node)
    target = hardware.target_of(result.device)
    layout = choose_layout(linear, context, facts)
    if layout.blocks and not target.multiplies(layout.codes.dtype):
        raise Declined(f"{layout.name} is decoded on each call, since {target.name} lacks its type")

    static = bool(stored and stored.activations == "static")
    plan = plans.with_codes(layout, target, int(linear.in_features), static=static, rotate=options.rotate)
    few_rows = statically_known_true(nodes.count_rows(linear.node) <= fused.FEW_ROWS)
    conditions = linear.node in facts.conditioning
    if plan is None or "float" in (options.activations, stored and stored.activations):
        quantizes_input = False
    elif plan.input.scaling is plans.Scaling.STATIC:
        quantizes_input = True
    elif conditions or (stored and context.why_float(linear.name, *stored.matrix_shape)):
        quantizes_input = False
    else:  # A pinned tile is one of the GEMM of codes, and where no template runs only a library is left.
        quantizes_input = bool(not few_rows or options.pins.of(plan.input.dtype) or target.why_no_templates)
    if plan is None or not quantizes_input:
        plan = plans.weight_only(layout, target, result.dtype, few_rows=few_rows or conditions)
    _note_heeded(linear, plan, context)
    if conditions and not stored:
        context.heeded.add("modulation")
    return layout, plan


def choose_layout(linear: Linear, context: Context, facts: GraphFacts) -> layouts.Layout:
    layout = linear.stored.layout if linear.stored else _choose_layout(linear, context, facts)
    _check_operands(linear, context)
    return layout


def _note_heeded(linear: Linear, plan: plans.OperandPlan, context: Context) -> None:
    options, target = context.options, hardware.target_of(nodes.value(linear.node).device)
    context.heeded.add("activations")
    if plan.input.spec and plan.input.dtype != torch.int8:
        context.heeded.add("fast_accum")
    if not options.rotate and _could_rotate(linear, plan, options.scheme, target):
        context.heeded.add("rotate")


def _could_rotate(linear: Linear, plan: plans.OperandPlan, scheme: str, target: hardware.Target) -> bool:
    if plan.weights is plans.Weights.REQUANTIZED and plan.input.dtype == torch.int8:
        return True
    if linear.stored:
        return linear.stored.layout.element == "int8" and linear.stored.layout.rotation == 1
    layout = layouts.named(target.resolve(scheme, conv=isinstance(linear, Convolution)))
    width = int(linear.row_length)
    return layout.fitted(width, target, rotate=True) != layout.fitted(width, target, rotate=False)


def choose_for_convolution(
    conv: Convolution, context: Context, facts: GraphFacts
) -> tuple[layouts.Layout, plans.OperandPlan, Window]:
    """Raises ``Declined`` for one that is left to torch, which gets a stored weight decoded."""
    options, stored, target = context.options, conv.stored, hardware.target_of(nodes.value(conv.node).device)
    window = _check_window(conv, context)
    if stored:
        _check_wanted(conv, context, facts)
        _check_operands(conv, context)
    layout = stored.layout if stored else _choose_layout(conv, context, facts)
    if "float" in (options.activations, stored and stored.activations):
        raise Declined("with activations in float, torch's convolution is the fastest")

    channels = int(conv.row_length)
    channels_last = not stored or stored.order == filter_order(len(window.taps))
    rotates_within_taps = layout.rotation == 1 or (channels_last and channels % layout.rotation == 0)
    outputs_first = not stored or stored.order[0] == 0
    if (
        layout.blocks
        or not (rotates_within_taps and outputs_first)
        or (stored and _EXTRAS & set(stored.parts))
    ):
        raise Declined(f"the kernels cannot read this weight in {layout.name}")
    plan = plans.by_rows(layout, target, channels, rotate=options.rotate and channels_last)
    if plan is None:
        raise Declined(f"{target.name} has no 8-bit type for {layout.name}")
    if plan.input.dtype == torch.int8 and conv.fans[0] > plans.MAX_INT8_SUM:
        raise Declined(_OVERFLOW)
    if target.is_gpu and (why := target.why_no_triton_gemm(plan.input.dtype)):
        raise Declined(why)
    _note_heeded(conv, plan, context)
    return layout, plan, window


def _check_window(conv: Convolution, context: Context) -> Window:
    if conv.is_transposed:
        raise Declined("transposed convolutions have no quantized kernel")
    if conv.window is None or not all(map(is_concrete_int, conv.fans)):
        raise Declined("the weight's size or the window is dynamic")
    if conv.window.groups > 1 and conv.row_length == 1:
        raise Declined("depthwise: it takes the time of reading its input, which quantizing would add to")
    values = nodes.value(conv.node).numel()
    if statically_known_true(values == 0):
        raise Declined("the output is empty")
    # A stored weight would have to be decoded for torch, which costs more than the launches that this spares.
    fewest = fused.FEW_ROWS if conv.stored else _FEW_PIXELS
    if context.options.min_features and statically_known_true(values <= fewest * conv.out_features):
        raise Declined(f"tiny: no more than {fewest} pixels")
    return conv.window


def _choose_layout(linear: Linear, context: Context, facts: GraphFacts) -> layouts.Layout:
    options, target = context.options, hardware.target_of(nodes.value(linear.node).device)
    planned = context.planned.get(linear.name)
    scheme = planned or target.resolve(options.scheme, conv=isinstance(linear, Convolution))
    if is_quantized(linear):
        raise Declined(Intended("quantized by the model, and left as written: its format is not recognised"))
    if options.scheme == "none" and not planned:
        raise Declined(SCHEME_IS_NONE)
    if why := _exemption(linear, context):
        raise Declined(why)
    if options.scheme == "auto" and facts.has_stored_weights and not planned:
        raise Declined(Intended("left in float by quantize_ or by the checkpoint"))
    if scheme == "none":
        why = target.why_no_templates or f"{target.name} has no fast 8-bit GEMM"
        context.warnings.append(f"scheme 'auto' picks 'none' here: {why}")
        raise Declined(context.warnings[-1])
    _check_wanted(linear, context, facts)
    _check_weight(linear)
    _check_operands(linear, context)
    try:
        layout = layouts.named(scheme).fitted(int(linear.row_length), target, rotate=options.rotate)
    except layouts.UnsupportedLayout as error:
        raise Declined(str(error)) from None
    if layout.element == "int8" and int(linear.sum_length) > plans.MAX_INT8_SUM:
        raise Declined(_OVERFLOW)
    return layout


def _exemption(linear: Linear, context: Context) -> str | None:
    """A tied head has another name than its weight."""
    held = linear.weight and linear.weight.placeholder.meta["layer_name"]
    return context.exemptions.get(held or linear.name)


def _check_wanted(linear: Linear, context: Context, facts: GraphFacts) -> None:
    if why := context.why_float(linear.name, conv=isinstance(linear, Convolution)):
        raise Declined(why)
    if linear.node in facts.routers:
        raise Declined(ROUTER)
    is_planned = linear.name in context.planned
    if linear.node in facts.conditioning and not (context.options.modulation or is_planned):
        raise Declined(Intended("modulation layer: its error would reach every token alike"))
    if not all(map(is_concrete_int, linear.fans)):
        raise Declined("the weight's size is dynamic")
    if why := context.options.why_float(linear.name, *map(int, linear.fans), planned=is_planned):
        raise Declined(why)


def _check_weight(linear: Linear) -> None:
    if linear.weight is None and _torch.inductor_config.freezing:
        raise Declined("the weight is a constant, since Inductor's `freezing` is on")
    if linear.weight is None:
        raise Declined("the weight is computed, or is not a module's parameter or buffer")
    _check_floats(linear.weight.placeholder, linear.x, linear.bias)
    if effects.may_be_written(linear.weight.placeholder):
        raise Declined("the graph may write to the weight")


def _check_operands(linear: Linear, context: Context) -> None:
    _check_floats(linear.x, linear.bias)
    if any(map(effects.may_be_written, linear.path)):
        raise Declined("the graph may write to the weight")
    if nodes.needs_gradient(linear.node):
        context.warnings.append(
            "the model was called with gradients enabled, so the layers that gradients pass through stay "
            "in float. For inference, call it under `torch.no_grad()`."
        )
        raise Declined("gradients are enabled; use torch.no_grad()")


def _check_floats(*operands: Node | None) -> None:
    for node in filter(None, operands):
        if _torch.is_subclass(nodes.value(node)):
            raise Declined("an operand is a tensor subclass, sparse, or inside a torch.func transform")
        if node.meta.get("reshaped_in_place"):
            raise Declined("an operand's shape is changed in place")
        if not nodes.is_float(node):
            raise Declined(f"an operand is {nodes.value(node).dtype}")
