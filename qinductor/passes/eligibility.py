"""Which linear layers are quantized, and why the others are not."""

import re

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from qinductor import _torch, hardware, layouts
from qinductor.passes import effects, matcher, nodes
from qinductor.passes.context import Context
from qinductor.passes.linears import Linear, is_quantized

_LORA_FACTOR = re.compile(r"lora[._]?(a|b|up|down)(\.|$)|lora\w*\.(up|down)(\.|$)", re.IGNORECASE)
_KEEPS_ROWS = ("linear", "add", "mul", "sub", "silu", "gelu", "tanh", "sigmoid")


class Declined(Exception):
    """A layer stays in float, for the reason given."""


class GraphFacts:
    """What is worked out once for all the layers of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.conditioning = _find_conditioning(graph)
        written = filter(effects.may_be_written, graph.find_nodes(op="placeholder"))
        self.written_storages: set[int] = set().union(*map(nodes.storages, written))


def choose_layout(linear: Linear, context: Context, facts: GraphFacts) -> tuple[str, layouts.Layout]:
    """The scheme and layout for a layer."""
    options, result = context.options, nodes.value(linear.node)
    target = hardware.target_of(result.device)
    scheme = target.auto_scheme if options.scheme == "auto" else options.scheme
    if is_quantized(linear):
        raise Declined("quantized by the model, and left as written: its format is not recognised")
    if options.scheme == "none":
        raise Declined("scheme is 'none'")
    if scheme == "none":
        why = target.why_no_templates or f"{target.name} has no fast 8-bit GEMM"
        context.warnings.append(f"scheme 'auto' picks 'none' here: {why}")
        raise Declined(context.warnings[-1])
    _check_wanted(linear, context, facts)
    _check_possible(linear, facts)
    if nodes.needs_gradient(linear.node):
        context.warnings.append(
            "the model was called with gradients enabled, so the layers that gradients pass through stay "
            "in float. For inference, call it under `torch.no_grad()`."
        )
        raise Declined("gradients are enabled; use torch.no_grad()")
    layout = layouts.for_scheme(scheme, target, int(linear.in_features), rotate=options.rotate)
    if int(linear.in_features) > layout.max_in_features:
        raise Declined(f"a sum over more than {layout.max_in_features} inputs could overflow")
    return scheme, layout


def _check_wanted(linear: Linear, context: Context, facts: GraphFacts) -> None:
    if _LORA_FACTOR.search(linear.name):
        raise Declined("LoRA factor")
    if glob := context.options.skipped_by(linear.name):
        raise Declined(f"matches {glob!r} in skip")
    if linear.node in facts.conditioning and not context.options.modulation:
        raise Declined("modulation layer: its error would reach every token alike")
    if not (is_concrete_int(linear.in_features) and is_concrete_int(linear.out_features)):
        raise Declined("the weight's size is dynamic")
    narrowest = min(int(linear.in_features), int(linear.out_features))
    if narrowest == 0:
        raise Declined("the weight is empty")
    if narrowest < context.options.min_features:
        raise Declined(f"narrower than min_features={context.options.min_features}")


def _check_possible(linear: Linear, facts: GraphFacts) -> None:
    if linear.weight is None and _torch.inductor_config.freezing:
        raise Declined("the weight is a constant, since Inductor's `freezing` is on")
    if linear.weight is None:
        raise Declined("the weight is computed, or is not a module's parameter or buffer")
    weight = linear.weight.placeholder
    for node in filter(None, (weight, linear.x, linear.bias)):
        if _torch.is_subclass(nodes.value(node)):
            raise Declined("an operand is a tensor subclass, sparse, or inside a torch.func transform")
        if node.meta.get("reshaped_in_place"):
            raise Declined("an operand's shape is changed in place")
        if not nodes.is_float(node):
            raise Declined(f"an operand is {nodes.value(node).dtype}")
    if nodes.storages(weight) & facts.written_storages or any(map(effects.may_be_written, linear.path)):
        raise Declined("the graph may write to the weight")


def _find_conditioning(graph: Graph) -> set[Node]:
    """The nodes whose rows only ever reach the output by being broadcast over tokens.

    These are the time embedding and the modulation layers. They have a row for each sample, so they take
    little time, and their rounding errors do not average out over tokens.
    """
    found: set[Node] = set()
    unused: set[Node] = set()
    for node in reversed(graph.nodes):
        if not nodes.tensors(node):
            continue
        users = [user for user in nodes.readers(node) if user not in unused]
        if not users and not effects.has_effect(node):
            unused.add(node)
        elif users and all(
            _broadcasts(user, node) or (user in found and _keeps_rows(user)) for user in users
        ):
            found.add(node)
    return found


def _broadcasts(user: Node, node: Node) -> bool:
    if nodes.name_of(user) not in ("add", "mul") or not (nodes.is_float(user) and nodes.is_float(node)):
        return False
    small, large = nodes.value(node), nodes.value(user)
    # Such as [B, 1, C] among tokens, or [B, C, 1, 1] among pixels.
    long_dims = sum(not nodes.equal([size], [1]) for size in small.shape[1:])
    a_row_a_sample = small.dim() in (1, large.dim()) and long_dims <= 1
    return a_row_a_sample and not nodes.equal([small.numel()], [large.numel()])


def _keeps_rows(user: Node) -> bool:
    passes = nodes.viewed(user) or matcher.passes_through(user, may_round=True)
    return bool(passes) or nodes.name_of(user) in _KEEPS_ROWS
