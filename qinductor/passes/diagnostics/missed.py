"""Say in the report why a fusion was missed, and where in the model's source.

The patterns are tried once more on what the fusions left, as if no node had an effect.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.attention.sdpa import Attention
from qinductor.passes.context import Context
from qinductor.passes.fusion import patterns
from qinductor.passes.fusion.absorb import recipe_of
from qinductor.passes.fusion.prologues import is_producer

_LAYERS = re.compile(r"linear|matmul|addmm|bmm|einsum|conv\dd|scaled_dot_product_attention")


class _Miss(NamedTuple):
    fusion: str
    code: Sequence[Node]  # all that the fused op would have replaced, and the op's place
    cause: str | None = None  # None if the patterns match, so that some other node must be in the way


class _Reading(NamedTuple):
    call: Call
    code: list[Node]  # the nodes that compute it


def explain_missed_fusions(graph: Graph, context: Context) -> None:
    with effects.ignored(graph):
        misses = [*_prologues(graph), *_heads(graph), *_epilogues(graph)]
    for miss in misses:
        if cause := miss.cause or _obstacle(miss.code):
            context.notes.append(f"{miss.fusion} is not fused at {_line(min(miss.code))}: {cause}")


def _obstacle(code: Sequence[Node]) -> str | None:
    if effect := next(filter(effects.has_effect, nodes.between(min(code), max(code))), None):
        if "autocast" in str(effect.target):
            return f"an `autocast` switch lies in between, just before {_line(effect)}"
        return f"{_quote(effect)} lies in between, and may write to a tensor or switch a mode"
    readers = (user for node in sorted(set(code))[:-1] for user in nodes.readers(node))
    if reader := next((user for user in readers if user not in code), None):
        user = "the graph returns" if reader.op == "output" else f"{_quote(reader)} also reads"
        return f"{user} a value from within it"
    return None


def _reading(node: Node, wanted: Callable[[prims.Primitive], bool]) -> _Reading | None:
    readings = patterns.recognise(node, wanted) if nodes.is_inference(node) else ()
    return next((_Reading(call, [*found.computed, *found.passed]) for call, found in readings), None)


def _prologues(graph: Graph) -> Iterator[_Miss]:
    for at in (node for node in graph.nodes if node.target in (fused.quantize, fused.quantize_and_keep)):
        for x in _open_ends(recipe_of(at)):
            call, code = _reading(x, is_producer) or (None, [])
            if call and (call.prim is not prims.multiply or _reading(call.args[0], is_producer)):
                dynamic = nodes.static_size(nodes.value(x).shape[-1]) < 0
                cause = "the width of its rows is dynamic" if dynamic else None
                yield _Miss(f"{call.prim.label}+quantize", [*code, at], cause)
            elif nodes.is_pointwise(source := matcher.unwrap(x, at, may_round=True)[0]):
                yield _Miss(f"{nodes.name_of(source)}+quantize", [source], "no prologue has a pattern for it")


def _open_ends(recipe: Recipe) -> list[Node]:
    """The operands over which a prologue could have grown further. A norm begins one."""
    if not isinstance(recipe, Call):
        return [recipe]
    parts = recipe.args if recipe.prim in (prims.concat, prims.join) else recipe.args[:1]
    return [] if recipe.prim in prims.NORMS else [end for part in parts for end in _open_ends(part)]


def _heads(graph: Graph) -> Iterator[_Miss]:
    """Queries and keys that a table multiplies on their way to attention."""
    for head in (head for call in Attention.all_in(graph) for head in call.heads[:2]):
        behind = _since_last_layer(head)
        norm = next(filter(None, (_reading(x, prims.NORMS.__contains__) for x in behind)), None)
        starts = {max(norm.code)} if norm else set(filter(_is_layer, behind))
        after = sorted(nodes.dependents(starts, head.next).intersection(behind) - starts)
        rope = next(filter(None, map(_rope_at, reversed(after))), None)
        if rope and norm:
            x, casts = matcher.unwrap(recipes.encode(rope.call)[0][0], head, may_round=True)
            cause = None if x in norm.code else f"{_quote(x)} lies in between"
            yield _Miss("norm+rope", [*norm.code, *casts, *(x for x in rope.code if x in after)], cause)
        elif not rope and (turning := next(filter(_turns_heads, after), None)):
            cause = f"{_quote(turning)} matches no pattern of a RoPE"
            yield _Miss("norm+rope", norm.code, cause) if norm else _Miss("rope", [turning], cause)


def _turns_heads(node: Node) -> bool:
    """Whether a product, or code that is not torch's, combines heads with another tensor."""
    ranks = [x.dim() for source in node.all_input_nodes for x in nodes.tensors(source)]
    return nodes.name_of(node) in ("mul", "") and len(ranks) > 1 and max(ranks) > 3


def _is_layer(node: Node) -> bool:
    return node.target in (fused.scaled_mm, fused.scaled_conv) or bool(_LAYERS.match(nodes.name_of(node)))


def _rope_at(node: Node) -> _Reading | None:
    alone = node.target is fused.map_rows and recipes.has(recipe_of(node), prims.ROPES)
    return _Reading(recipe_of(node), [node]) if alone else _reading(node, prims.ROPES.__contains__)


def _since_last_layer(node: Node) -> list[Node]:
    """The nodes that a value is computed from, latest first."""
    found = [node]
    for known in filterfalse(_is_layer, found):
        found += [x for x in known.all_input_nodes if nodes.tensors(x) and x not in found]
    return sorted(found, reverse=True)


def _epilogues(graph: Graph) -> Iterator[_Miss]:
    for node in graph.nodes:
        call, code = _reading(node, lambda prim: prim is prims.gate_residual) or (None, [])
        if call and node is code[0] and call.args[0].target is fused.scaled_mm:
            yield _Miss("gemm+gate+residual", [call.args[0], *code])


def _quote(node: Node) -> str:
    return f"`{nodes.name_of(node) or _torch.describe_op(node.target).name or node.name}` at {_line(node)}"


def _line(node: Node) -> str:
    """The innermost line outside torch. A switch of mode has none, and takes that of the next node."""
    while not node.stack_trace and node.op != "output":
        node = node.next
    frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    own = [frame for frame in frames if not Path(frame[0]).is_relative_to(torch.__path__[0])] or frames
    return ":".join(own[-1]) if own else "the end of the graph"
