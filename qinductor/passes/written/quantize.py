"""Put ``quantize`` in the place of arithmetic that turns floats into codes and scales."""

import operator
from dataclasses import replace

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from qinductor import _torch
from qinductor.ops import carriers, codes
from qinductor.ops.codes import Rule
from qinductor.passes import effects, matcher, nodes
from qinductor.passes.context import Context
from qinductor.passes.written import rules
from qinductor.passes.written.probe import Cone, reduced


def recognise_quantizing(graph: Graph, context: Context) -> None:
    missed = dict.fromkeys(filter(_is_cast_to_codes, graph.nodes))
    if not missed and not any(x.dtype == codes.FP4 for node in graph.nodes for x in nodes.tensors(node)):
        return
    seen: set[Node] = set()
    for node in list(graph.nodes):
        grouped = None if node in seen else reduced(node)
        if grouped and _is_inference(grouped) and is_concrete_int(group := nodes.value(grouped).shape[-1]):
            forms = _earlier_forms(grouped, node)
            with _torch.real_tensors():
                cone = Cone(forms[-1], int(group), node)
                seen.update(filter(reduced, cone.members))
                missed |= dict.fromkeys(_fp4_pairs(cone)[-1:])
                _rewrite(cone, forms, node, context)
    context.notes += [
        f"{node.name!r} makes {nodes.value(node).dtype} codes by an unrecognised rule, and runs as written"
        for node in missed
        if node.users
    ]


def _is_cast_to_codes(node: Node) -> bool:
    return nodes.is_cast(node) and nodes.value(node).dtype in codes.EIGHT_BIT and nodes.is_float(node.args[0])


def _fp4_pairs(cone: Cone) -> list[Node]:
    """The members that may be packed codes."""
    pairs = (
        m
        for m in cone.members
        if m not in cone.per_group and cone.has_one_in(m, 2) and not nodes.is_reshape(m)
    )
    return [member for member in pairs if nodes.value(member).dtype == codes.FP4]


def _earlier_forms(grouped: Node, at: Node) -> list[Node]:
    """The tensor whose magnitudes are reduced, in each shape and type that it had, the latest first."""
    forms = [grouped]
    while effects.same_segment(node := forms[-1], at):
        if nodes.name_of(node) == "abs":
            forms = [node.all_input_nodes[0]]
        elif (nodes.is_reshape(node) or matcher.passes_through(node, may_round=False)) and _is_inference(
            node.all_input_nodes[0]
        ):
            forms.append(node.all_input_nodes[0])
        else:
            break
    return forms


def _is_inference(node: Node) -> bool:
    return nodes.is_float(node) and not nodes.needs_gradient(node)


def _rewrite(cone: Cone, forms: list[Node], at: Node, context: Context) -> None:
    # In its earliest form, the steps that made the tensor can be fused.
    x = next((form for form in reversed(forms) if _has_whole_groups(form, cone.group)), None)
    members = cone.members
    candidates = [*filter(_is_cast_to_codes, members), *_fp4_pairs(cone)] if x else []
    by_rule: dict[tuple[torch.dtype, Rule], list[Node]] = {}
    for node in candidates:
        if cone.has_one_in(node, 1) != (nodes.value(node).dtype == codes.FP4) and (
            rule := rules.fit(cone, node)
        ):
            by_rule.setdefault((nodes.value(node).dtype, rule), []).append(node)

    new: dict[Node, Node] = {}
    start = at.prev
    for (dtype, rule), results in by_rule.items():
        group = 0 if nodes.equal(nodes.value(x).shape[-1:], [cone.group]) else cone.group
        arguments = (dtype, next(context.sites), replace(rule, group=group).text)
        both = nodes.emit(at, carriers.quantize, [x], "t0", *arguments)
        values, scales = (nodes.emit(at, operator.getitem, both, index) for index in (0, 1))
        new |= dict.fromkeys(results, values) | _scales_for(cone, rule, scales, at)
        context.fusions["recognised quantize"] += 1
        context.was_quantized = True
        if len(results) > 1:
            context.fusions["shared quantize"] += 1
    added = list(nodes.between(start, at))
    for old in [old for old in new if nodes.viewed(old) not in new]:
        if shaped := nodes.emit_reshape(old, new[old], nodes.value(old).shape):
            # Inductor drops the copy unless the program could tell, by writing to it.
            added += [shaped, copy := nodes.emit(old, "to", shaped, nodes.value(old).dtype, copy=True)]
            effects.substitute(old, copy)
    nodes.erase_unused([*members, *cone.constants, *added] if new else [])


def _has_whole_groups(form: Node, group: int) -> bool:
    width = nodes.value(form).shape[-1] if nodes.value(form).dim() else 0
    if not is_concrete_int(width) or not width:
        return False
    return int(width) == group or (int(width) % group == 0 and group.bit_count() == 1)


def _scales_for(cone: Cone, rule: Rule, stored: Node, at: Node) -> dict[Node, Node]:
    """The members that hold the scale, its reciprocal or its exponent, each with a node that does as well.

    Any other function of ``amax`` that the graph needs is left for Inductor to compute.
    """
    rows = rules.trial_rows()
    scales = rules.scales_by(replace(rule, mantissa=23) if rule.mantissa else rule, rows)
    if not rule.mantissa:
        exponent = nodes.emit(at, operator.sub, nodes.emit(at, "float", stored), 127)
        forms = [
            (stored, scales.log2() + 127),
            (exponent, scales.log2()),
            (nodes.emit(at, "exp2", exponent), scales),
        ]
    else:
        forms = [(stored, scales)]
    forms.append((nodes.emit(at, "reciprocal", forms[-1][0]), scales.reciprocal()))
    result, defined = cone.run(rows), scales >= codes.SMALLEST_NORMAL
    return {
        member: form
        for member in cone.members
        if member in cone.per_group and cone.has_one_in(member, cone.group)
        for form, expected in forms
        if torch.allclose(result(member).float()[defined], expected[defined], rtol=1e-5, atol=0)
    }
