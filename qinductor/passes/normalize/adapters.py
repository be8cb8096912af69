"""Arrange unfused LoRAs so that the fusions around their base layers still fire.

``y + up(down(x)) * strength`` costs little arithmetic but much memory traffic. After this pass the down
factors of one input are one GEMM, the up factors of one layer are another, and the sum stands right before
each reader of the layer's output, whose kernel can then absorb it. On a few vectors, sums replace the GEMMs.
"""

import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qinductor.ops import fused
from qinductor.options import LORA_FACTOR
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.analysis.linears import Linear, find_linears
from qinductor.passes.context import Context

_VIEWS = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "rearrange"}
_VIEWS |= {"chunk", "split", "unbind", "narrow", "getitem"}


@dataclass(frozen=True)
class _Adapter:
    """``total = base + up(down(x)) * strengths[0] * ...``"""

    total: Node
    base: Node
    down: Linear
    up: Linear
    strengths: tuple[Any, ...]
    work: tuple[Node, ...]  # the nodes that compute the term


def arrange_adapters(graph: Graph, context: Context) -> None:
    factors = {
        linear.node: linear
        for linear in find_linears(graph)
        if context.options.why_float(linear.name) == LORA_FACTOR and _is_plain(linear)
    }
    adapters = {a.total: a for node in graph.nodes if factors for a in _recognise(node, factors)}
    for factor in (factor for adapter in adapters.values() for factor in (adapter.down, adapter.up)):
        context.layers.append((factor.for_report(reason=LORA_FACTOR), None))
    hidden = _go_down(list(adapters.values()))
    for chain in _chains(adapters):
        _add_term(chain, hidden)
        nodes.erase_unused({node for adapter in chain for node in (adapter.total, *adapter.work)})


def _add_term(chain: list[_Adapter], hidden: dict[Node, Node]) -> None:
    at, like = chain[-1].total, nodes.value(chain[0].up.node)
    scaled = [_scaled(at, hidden[a.total], a.strengths, like) for a in chain]
    ups = [_weight(at, a.up, like) for a in chain]
    term, base = _product(at, nodes.emit_cat(at, scaled, -1), nodes.emit_cat(at, ups, 1)), chain[0].base
    if _is_a_few_vectors(term):  # no GEMM made the term, and Inductor adds it in the kernel that did
        effects.substitute(
            at, nodes.emit(at, "to", nodes.emit(at, operator.add, base, term), nodes.value(at).dtype)
        )
        return
    if [*nodes.readers(base)] == [chain[0].total] and effects.same_segment(base, at):
        base.meta["lora_term"] = term  # which may then be added to the layer's output itself
    _add_before_readers(at, base, term, may_move=not effects.strides_matter(at))


def _is_a_few_vectors(x: Node) -> bool:
    """As in a modulation layer, whose time is that of its launches."""
    return nodes.value(x).dim() == 2 and statically_known_true(nodes.value(x).shape[0] <= fused.FEW_ROWS)


def _is_plain(factor: Linear) -> bool:
    weight = factor.weight
    if not weight or weight.order != (0, 1) or factor.bias is not None or not nodes.is_inference(factor.node):
        return False
    held = weight.placeholder
    static = nodes.has_static_shape(nodes.value(held))
    return static and nodes.is_float(held) and nodes.is_float(factor.x) and not effects.may_be_written(held)


def _recognise(node: Node, factors: dict[Node, Linear]) -> Iterator[_Adapter]:
    found = nodes.name_of(node) == "add" and nodes.arguments(node, "input", "other")
    if not found or not all(nodes.is_inference(x) and nodes.same_shape(x, node) for x in (node, *found)):
        return
    for base, term in (found, found[::-1]):
        product, strengths, passed = _without_strengths(term, node)
        if up := factors.get(product):
            middle, between = matcher.unwrap(up.x, node, may_round=True)
            own = (*passed, product, *between, middle)
            down = factors.get(middle)
            if down and all(len(x.users) == 1 and effects.same_segment(x, node) for x in own):
                on_the_way = matcher.unwrap(down.x, down.node, may_round=False)[1]
                yield _Adapter(node, base, down, up, strengths, (*own, *on_the_way, *down.path, *up.path))
                return


def _without_strengths(term: Node, at: Node) -> tuple[Node, tuple[Any, ...], list[Node]]:
    """What is scaled, by what, and the nodes on the way. Hot-swapping makes a strength a tensor."""
    term, passed = matcher.unwrap(term, at, may_round=True)
    found = nodes.name_of(term) == "mul" and nodes.arguments(term, "input", "other")
    for scaled, strength in (found, found[::-1]) if found else ():
        if not isinstance(traced := nodes.value(strength), Tensor) or traced.dim() == 0:
            product, strengths, more = _without_strengths(scaled, at)
            return product, (*strengths, strength), [*passed, term, *more]
    return term, (), passed


def _go_down(adapters: list[_Adapter]) -> dict[Node, Node]:
    """Each adapter's ``down(x)``, by its sum."""
    by_input: dict[tuple[Node, Hashable, torch.dtype], list[_Adapter]] = {}
    for adapter in sorted(adapters, key=lambda adapter: adapter.down.node):
        at = adapter.down.node
        x = matcher.unwrap(adapter.down.x, at, may_round=False)[0]
        by_input.setdefault((x, at.meta["segment"], nodes.value(at).dtype), []).append(adapter)
    hidden = {}
    for (source, _, dtype), group in by_input.items():
        at = group[0].down.node
        x = nodes.emit(at, "to", source, dtype)
        x.meta["feeds_adapters"] = True
        product = _product(
            at, x, nodes.emit_cat(at, [_weight(at, a.down, nodes.value(at)) for a in group], 0)
        )
        ranks = [int(adapter.down.out_features) for adapter in group]
        for adapter, rank, stop in zip(group, ranks, accumulate(ranks), strict=True):
            hidden[adapter.total] = nodes.emit(adapter.down.node, "narrow", product, -1, stop - rank, rank)
    return hidden


def _chains(adapters: dict[Node, _Adapter]) -> list[list[_Adapter]]:
    """The adapters of each layer, the last layer first: rewriting one replaces its sum in later ones."""
    chains: dict[Node, list[_Adapter]] = {}
    for total, adapter in adapters.items():
        earlier = adapters.get(adapter.base)
        joins = (
            earlier is not None
            and len(adapter.base.users) == 1
            and effects.same_segment(adapter.base, total)
            and nodes.value(earlier.up.node).dtype == nodes.value(adapter.up.node).dtype
        )
        chains[total] = [*(chains.pop(adapter.base) if joins else ()), adapter]
    return list(chains.values())[::-1]


def _add_before_readers(total: Node, base: Node, term: Node, *, may_move: bool) -> None:
    """Replace ``total`` by ``base + term``. If it is only viewed, the sum is taken of their views instead."""
    readers = list(nodes.readers(total))
    if may_move and readers and all(_only_views(reader, total) for reader in readers):
        for reader in readers:
            parts = (base, term) if _is_cast(reader) else (_again(reader, x) for x in (base, term))
            _add_before_readers(reader, *parts, may_move=True)
        total.replace_all_uses_with(base)  # what is left asks for its size
    else:
        result = nodes.emit(total, operator.add, base, term)
        result.meta["adds_adapters"] = True
        if nodes.value(result).dtype != nodes.value(total).dtype:
            result = nodes.emit(total, "to", result, nodes.value(total).dtype)
        effects.substitute(total, result)
    nodes.erase_unused([total])


def _is_cast(node: Node) -> bool:
    return matcher.passes_through(node, may_round=True) is not None and nodes.is_cast(node)


def _only_views(reader: Node, total: Node) -> bool:
    views = nodes.name_of(reader) in _VIEWS and nodes.viewed(reader) is total
    if not (views or _is_cast(reader)) or not effects.same_segment(reader, total):
        return False
    # A tuple has no sum, so its parts must be reached.
    is_tuple = not isinstance(nodes.value(reader), Tensor)
    if is_tuple and not all(_only_views(part, reader) for part in nodes.readers(reader)):
        return False
    return reader.args[:1] == (total,) and not effects.strides_matter(reader)


def _again(view: Node, x: Node) -> Node:
    return nodes.emit(view, view.target, x, *view.args[1:], **view.kwargs)


def _weight(at: Node, factor: Linear, like: Tensor) -> Node:
    assert factor.weight
    return nodes.emit(at, "to", factor.weight.placeholder, like.dtype)


def _scaled(at: Node, x: Node, strengths: tuple[Any, ...], like: Tensor) -> Node:
    for strength in strengths:
        x = x if strength == 1 else nodes.emit(at, operator.mul, x, strength)
    return x if nodes.value(x).dtype == like.dtype else nodes.emit(at, "to", x, like.dtype)


def _product(at: Node, x: Node, weight: Node) -> Node:
    if _is_a_few_vectors(x):
        # Inductor runs a sum and its neighbours as one kernel, where cuBLAS takes two and leaves those out.
        terms = nodes.emit(
            at, operator.mul, nodes.emit(at, "unsqueeze", nodes.emit(at, "float", x), 1), weight
        )
        return nodes.emit(at, "to", nodes.emit(at, "sum", terms, -1), nodes.value(x).dtype)
    product = nodes.emit(at, F.linear, x, weight)
    product.meta["reported"] = True
    return product
