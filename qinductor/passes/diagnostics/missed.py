"""Say in the report why a fusion was missed, and where in the model's source.

The patterns are tried once more on what the fusions left, as if no node had an effect.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Graph, Node

from qinductor.ops import fused, prims
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.attention.sdpa import Attention
from qinductor.passes.context import Context
from qinductor.passes.fusion import patterns
from qinductor.passes.fusion.absorb import recipe_of
from qinductor.passes.fusion.fuse import is_producer

_LAYERS = re.compile(r"linear|matmul|addmm|bmm|einsum|conv\dd|scaled_dot_product_attention")


@dataclass(frozen=True)
class _Miss:
    fusion: str
    code: Sequence[Node]  # all that the fused op would have replaced, and the op's place
    otherwise: str | None  # the cause, unless it is an effect or another reader


def explain_missed_fusions(graph: Graph, context: Context) -> None:
    with effects.ignored(graph):
        misses = [*_prologues(graph), *_heads(graph), *_epilogues(graph)]
    for miss in misses:
        if cause := _cause(miss):
            context.notes.append(f"{miss.fusion} is not fused at {_line(min(miss.code))}: {cause}")


def _cause(miss: _Miss) -> str | None:
    first, last = min(miss.code), max(miss.code)
    if first < last and (effect := next(filter(effects.has_effect, nodes.between(first, last)), None)):
        if "autocast" in str(effect.target):
            return f"an `autocast` switch lies in between, just before {_line(effect)}"
        return f"{_quote(effect)} lies in between, and may write to a tensor or switch a mode"
    readers = (user for node in miss.code if node is not last for user in nodes.readers(node))
    if reader := next((user for user in readers if user not in miss.code), None):
        user = "the graph returns" if reader.op == "output" else f"{_quote(reader)} also reads"
        return f"{user} a value from within it"
    return miss.otherwise


def _reading(node: Node, wanted: Callable[[prims.Primitive], bool]) -> tuple[Call, list[Node]] | None:
    """The node as a wanted primitive, and the nodes that compute it."""
    readings = patterns.recognise(node, wanted) if nodes.is_inference(node) else ()
    return next(((call, [*found.computed, *found.passed]) for call, found in readings), None)


def _prologues(graph: Graph) -> Iterator[_Miss]:
    for at in (node for node in graph.nodes if node.target in (fused.quantize, fused.quantize_and_keep)):
        for x in _open_ends(recipe_of(at)):
            call, code = _reading(x, is_producer) or (None, [])
            if call and (call.prim is not prims.multiply or _reading(call.args[0], is_producer)):
                dynamic = nodes.static_size(nodes.value(x).shape[-1]) < 0
                cause = "the width of its rows is dynamic" if dynamic else None
                yield _Miss(f"{call.prim.label}+quantize", [*code, at], cause)
            elif _is_pointwise(source := matcher.unwrap(x, at, may_round=True)[0]):
                yield _Miss(f"{nodes.name_of(source)}+quantize", [source], "no prologue has a pattern for it")


def _open_ends(recipe: Recipe) -> list[Node]:
    """The operands over which a prologue could have grown further. A norm begins one."""
    if not isinstance(recipe, Call):
        return [recipe]
    parts = recipe.args if recipe.prim in (prims.concat, prims.join) else recipe.args[:1]
    return [] if recipe.prim in prims.NORMS else [end for part in parts for end in _open_ends(part)]


def _is_pointwise(node: Node) -> bool:
    op = getattr(torch.ops.aten, nodes.name_of(node) or "none", None)
    overloads = [getattr(op, name) for name in op.overloads()] if op else []
    return not nodes.is_reshape(node) and any(torch.Tag.pointwise in each.tags for each in overloads)


def _heads(graph: Graph) -> Iterator[_Miss]:
    """Queries and keys that are normed, and then changed by a table."""
    for head in (head for call in Attention.all_in(graph) for head in call.heads[:2]):
        behind = _since_last_layer(head)
        norm = next(filter(None, (_reading(node, prims.NORMS.__contains__) for node in behind)), None)
        after = sorted(nodes.dependents([max(norm[1])], head.next).intersection(behind))[1:] if norm else []
        mixing = [node for node in after if sum(map(bool, map(nodes.tensors, node.all_input_nodes))) > 1]
        turning = [node for node in mixing if nodes.name_of(node) != "cat" and not nodes.is_cast(node)]
        if norm and turning:
            if any(x.target is fused.map_rows or _reading(x, prims.ROPES.__contains__) for x in after):
                cause = f"{_quote(after[0])} lies in between"
            else:
                cause = f"{_quote(turning[0])} matches no pattern of a RoPE"
            yield _Miss("norm+rope", [*norm[1], *(x for x in after if x <= turning[-1])], cause)


def _since_last_layer(node: Node) -> list[Node]:
    """The nodes that a value is computed from, latest first."""
    found = [node]
    for known in found:
        is_layer = known.target in (fused.scaled_mm, fused.scaled_conv) or _LAYERS.match(nodes.name_of(known))
        found += [x for x in known.all_input_nodes if not is_layer and nodes.tensors(x) and x not in found]
    return sorted(found, reverse=True)


def _epilogues(graph: Graph) -> Iterator[_Miss]:
    for node in graph.nodes:
        call, code = _reading(node, lambda prim: prim is prims.gate_residual) or (None, [])
        if call and node is code[0] and call.args[0].target is fused.scaled_mm:
            yield _Miss("gemm+gate+residual", [call.args[0], *code], None)


def _quote(node: Node) -> str:
    return f"`{nodes.name_of(node) or getattr(node.target, '__name__', node.name)}` at {_line(node)}"


def _line(node: Node) -> str:
    """The innermost line outside torch. A switch of mode has none, and takes that of the next node."""
    while not node.stack_trace and node.op != "output":
        node = node.next
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    own = [frame for frame in frames if not Path(frame[0]).is_relative_to(torch.__path__[0])] or frames
    return ":".join(own[-1]) if own else "the end of the graph"
