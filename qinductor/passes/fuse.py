"""Hand steps to the carriers. A step that no carrier takes stays in the graph as the model wrote it."""

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from qinductor.ops import carriers, steps
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes import effects, nodes
from qinductor.passes.absorb import Absorption, emit_operands, traced_operands
from qinductor.passes.context import Context

_NORMS = (steps.layer_norm, steps.rms_norm)
_ROPES = (steps.rope, steps.rope_matrix)
_PRODUCERS = (*_NORMS, steps.modulate, steps.gelu, steps.gelu_tanh, steps.concat, steps.join)


def absorb_producers(graph: Graph, context: Context) -> None:
    """Let each ``quantize`` compute its own input."""
    for node in graph.find_nodes(op="call_function", target=carriers.quantize):
        (x,), text, *rest = node.args
        producer, absorption = Absorption(node).grow(x, _PRODUCERS.__contains__)
        if _has_static_rows(producer):
            recipe = recipes.decode([producer], text)
            node.args = (*emit_operands(recipe, node), *rest)
            nodes.erase_unused(absorption.taken)
            _count(context, recipe, "{}+quantize")


def absorb_consumers(graph: Graph, context: Context) -> None:
    """Let each ``scaled_mm`` apply the gate and the residual that follow it."""
    for node in list(graph.nodes):
        if not _is_inference(node):
            continue
        for call, absorption in Absorption(node).readings(node, lambda step: step is steps.gate_residual):
            gemm = call.args[0]
            absorption = absorption.taking([gemm])
            alone = gemm not in call.args[1:] and absorption.frees(gemm)
            if gemm.target is carriers.scaled_mm and alone and effects.same_segment(gemm, node):
                x, w, operands, text, _, *rest = gemm.args
                inner = recipes.decode([carriers.PRODUCT, *operands], text)
                recipe, absorption = absorption.with_first(call, inner, lambda step: step is steps.join)
                (_, *operands), text = emit_operands(recipe, node)
                y = nodes.emit(node, carriers.scaled_mm, x, w, operands, text, nodes.value(node).dtype, *rest)
                _replace(node, y, absorption)
                _count(context, recipe, "gemm+{}")
                break


def fuse_head_norm_and_rope(graph: Graph, context: Context) -> None:
    """Run the norm of each attention head and its rotary embedding as one pass.

    This is not a consumer of the GEMM, because in a double block one RoPE covers the outputs of two.
    """
    erased: set[Node] = set()
    # Going backwards meets the cast that ends a RoPE before the RoPE, so the cast is absorbed too.
    for node in reversed(list(graph.nodes)):
        if node in erased or not _is_inference(node):
            continue
        for call, absorption in Absorption(node).readings(node, _ROPES.__contains__):
            normed, absorption = absorption.grow(call.args[0], (*_NORMS, steps.join).__contains__)
            recipe = Call(call.step, (normed, *call.args[1:]), call.constants)
            if "norm" in recipes.labels(recipe) and _has_static_rows(recipe):
                traced = nodes.value(node)
                arguments = (traced.dtype, nodes.memory_order(traced), next(context.sites))
                fused = nodes.emit(node, carriers.map_rows, *emit_operands(recipe, node), *arguments)
                _replace(node, fused, absorption)
                erased |= absorption.taken
                _count(context, recipe, "{}")
                break


def _is_inference(node: Node) -> bool:
    return node.op != "placeholder" and nodes.is_float(node) and not nodes.needs_gradient(node)


def _has_static_rows(recipe: Recipe) -> bool:
    """Whether the width of every operand is known, as a kernel that holds whole rows needs."""
    return all(is_concrete_int(operand.shape[-1]) for operand in traced_operands(recipe))


def _replace(old: Node, new: Node, absorption: Absorption) -> None:
    if not nodes.equal(nodes.value(new).stride(), nodes.value(old).stride()) and effects.strides_matter(old):
        new = nodes.emit_in_order(old, new, nodes.memory_order(nodes.value(old)))
    # Views of the old node were traced on its memory, and must stay recognisable as views.
    new.meta["example_value"] = nodes.value(old)
    old.replace_all_uses_with(new)
    nodes.erase_unused([old, *absorption.taken])


def _count(context: Context, recipe: Recipe, name: str) -> None:
    if labels := recipes.labels(recipe):
        context.fusions[name.format("+".join(labels))] += 1
