"""Grow the prologues of the fused ops. What none takes stays as the model wrote it."""

import operator
from dataclasses import replace

from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.ops import act_mul, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion import patterns
from qinductor.passes.fusion.absorb import Absorption, has_static_rows, recipe_of, set_recipe

_PRODUCTS = (prims.multiply, prims.modulate, prims.sigmoid_gate)
_PRODUCERS = (*prims.NORMS, *_PRODUCTS, prims.adapt, prims.concat, prims.join)


def is_producer(prim: prims.Primitive) -> bool:
    """Whether a prologue takes the primitive."""
    return prim.is_activation or prim in _PRODUCERS


def absorb_producers(graph: Graph, context: Context) -> None:
    """Let each ``quantize``, and each pass that stands for one, compute its own input."""
    found = [node for node in graph.nodes if node.target is fused.quantize or node.meta.get("feeds_gemm")]
    grown = [*filter(None, map(_absorb_producer, found))]
    for node in grown:
        _absorb_shared_norm(_torch.bound_arguments(node)["operands"][0], grown)
    for node in grown:
        context.count_fusion(recipe_of(node), "{}+quantize")


def _absorb_producer(node: Node) -> Node | None:
    """Returns the op that then stands in the node's place, if any does."""
    call = _torch.bound_arguments(node)
    (x, *others), text = call["operands"], call["recipe"]
    fed = _adapters_fed_by(node, x)
    producer, absorption = Absorption(node, fed=fed).grow(x, is_producer)
    if producer is x:
        producer, absorption = _gated_by_head(x, absorption)
    if not has_static_rows(producer):
        producer, absorption = x, Absorption(node)
    recipe, total = recipes.decode([producer, *others], text), None
    if fed and isinstance(producer, Call):
        recipe, total = recipes.decode([Call(prims.keep, (producer,)), *others], text), x
    elif node.target is fused.quantize:
        recipe, absorption, total = _with_residual(recipe, absorption)
    elif not isinstance(recipe, Call):  # the GEMM reads the floats itself
        absorption.finish(nodes.emit(node, "to", recipe, nodes.value(node).dtype))
        return None
    set_recipe(node, recipe)
    node = _keep(node, total) if total else node
    nodes.erase_unused(absorption.taken)
    return node


def _gated_by_head(x: Node, absorption: Absorption) -> tuple[Recipe, Absorption]:
    """``(heads * gates[..., None]).flatten(-2)``, as on the output of LTX-2.3's attention."""
    at, product = absorption.at, x.all_input_nodes[0] if nodes.is_reshape(x) else x
    found = nodes.name_of(product) == "mul" and nodes.arguments(product, "input", "other")
    if not found or not all(map(nodes.is_inference, found)):
        return x, absorption
    (heads, gates), rows, grown = found, nodes.value(x).shape[:-1], absorption.taking([x, product])
    shape = tuple(map(nodes.static_size, nodes.value(product).shape[-2:]))
    is_merged = min(shape) > 0 and nodes.equal(nodes.value(heads).shape, [*rows, *shape])
    is_by_head = nodes.equal(nodes.value(gates).shape, [*rows, shape[0], 1])
    if not (is_merged and is_by_head and grown.frees(product) and effects.same_segment(product, at)):
        return x, absorption
    gate = Call(prims.as_row, (gates,), {"shape": shape})
    return Call(prims.multiply, (nodes.emit(at, "flatten", heads, -2), gate)), grown


def _absorb_shared_norm(norm: Node, prologues: list[Node]) -> None:
    """Compute a norm again in each prologue that reads it: that costs less than writing it out once."""
    readers = list(nodes.readers(norm))
    if len(readers) < 2 or not all(x in prologues and effects.same_segment(x, readers[0]) for x in readers):
        return
    recipe, absorption = Absorption(readers[0], fed=frozenset(readers)).grow(norm, prims.NORMS.__contains__)
    if isinstance(recipe, Call) and has_static_rows(recipe) and all(_begins_with(x, norm) for x in readers):
        for reader in readers:
            set_recipe(reader, recipes.map_operands(recipe_of(reader), lambda x: recipe if x is norm else x))
        nodes.erase_unused(absorption.taken)


def _begins_with(prologue: Node, x: Node) -> bool:
    """Whether it reads a node only as its first operand, and in whole rows."""
    recipe = recipe_of(prologue)
    first, *others = recipes.encode(recipe)[0]
    return first is x and x not in others and not recipes.has(recipe, [prims.concat, prims.join])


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
    # Who else reads the sum is settled below. A norm after the layer before comes along.
    normed, with_norm = next(replace(absorption, fed=frozenset([node])).normed_sums(node), (None, absorption))
    call, passed = (normed, with_norm.taken) if normed and has_static_rows(normed) else (call, found.passed)
    total, others = node, [user for user in nodes.readers(node) if not absorption.frees(user)]
    if len(others) == 1 and others[0] < at and matcher.passes_through(others[0], may_round=True):
        total, others = others[0], list(nodes.readers(others[0]))  # a float32 sum, narrowed at once
    grown = absorption.taking([node, total, *passed])
    if not others:
        return call, grown, None
    if _is_contiguous(total) and all(user > at for user in others):
        return Call(prims.keep, (call,)), grown, total
    return node, absorption, None


def _keep(quantize: Node, total: Node) -> Node:
    """Have the op return the kept value as well, for the nodes after it."""
    call = _torch.bound_arguments(quantize) | {"kept": nodes.value(total).dtype}
    keeping = nodes.emit(quantize, fused.quantize_and_keep, *call.values())
    quantize.replace_all_uses_with(keeping)
    effects.substitute(total, nodes.emit(quantize, operator.getitem, keeping, 2))
    quantize.graph.erase_node(quantize)
    return keeping


def expand_public_ops(graph: Graph, context: Context) -> None:
    """Put its fused op in the place of each op that the model calls through ``qinductor.ops``."""
    for op, expand in act_mul.EXPANSIONS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            fused_op, arguments = expand(next(context.sites), *node.args)
            node.replace_all_uses_with(new := nodes.insert(node, fused_op, arguments, {}, nodes.value(node)))
            graph.erase_node(node)
            context.was_quantized = True
            context.count_fusion(recipe_of(new), "{}+quantize" if fused_op is fused.quantize else "{}")
