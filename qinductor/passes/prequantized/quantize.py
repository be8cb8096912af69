"""Put ``quantize`` in the place of arithmetic that turns floats into codes and scales."""

import operator
from dataclasses import replace

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar, is_concrete_int

from qinductor import _torch
from qinductor.ops import codes, fused
from qinductor.ops.codes import QuantSpec
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.context import Context
from qinductor.passes.prequantized import specs
from qinductor.passes.prequantized.probe import Cone, reduced

_JOINS = ("add", "add_", "iadd", "or_", "ior", "__or__", "bitwise_or", "bitwise_or_", "xor", "bitwise_xor")


def recognise_quantizing(graph: Graph, context: Context) -> None:
    made = [node for node in graph.nodes if _is_cast_to_codes(node) or _makes_high_nibbles(node)]
    for node in list(graph.nodes) if made else ():
        grouped = reduced(node) if node.users else None
        if not (grouped and nodes.is_inference(grouped)):
            continue
        forms, group = _earlier_forms(grouped, node), nodes.value(grouped).shape[-1]
        if not nodes.equal(nodes.value(forms[-1]).shape[-1:], [group]):
            _fix_width(forms[-1])
        if is_concrete_int(group):
            with _torch.real_tensors():
                _rewrite(Cone(forms[-1], int(group), node), forms, node, context)
    context.notes += [
        f"{node.name!r} makes codes, and runs as written: its rule is unrecognised, or its width dynamic"
        for node in made
        if node.users
    ]


def _is_cast_to_codes(node: Node) -> bool:
    return nodes.is_cast(node) and nodes.value(node).dtype in codes.EIGHT_BIT and nodes.is_float(node.args[0])


def _makes_high_nibbles(node: Node) -> bool:
    factor = {"lshift": 4, "bitwise_left_shift": 4, "mul": 16}.get(nodes.name_of(node))
    integers = [x for x in nodes.tensors(node) if not x.is_floating_point()]
    shifts = bool(factor and integers) and any(isinstance(arg, int) and arg == factor for arg in node.args)
    return shifts and _comes_from_floats(node) and _ends_in_shared_byte(node)


def _comes_from_floats(node: Node) -> bool:
    """Unlike positions and other indices, and codes that are being unpacked."""
    found = [node]
    for known in found:
        if nodes.is_float(known):
            return True
        found += [x for x in known.all_input_nodes if nodes.tensors(x) and x not in found]
    return False


def _ends_in_shared_byte(node: Node, *, joined: bool = False) -> bool:
    """Whether a node is added to the low nibbles, and the sums are or become bytes."""
    if joined and nodes.value(node).dtype in (torch.uint8, torch.int8):
        return True
    return any(
        _ends_in_shared_byte(user, joined=joined or joins)
        for user in node.users
        if nodes.tensors(user)
        and ((joins := nodes.name_of(user) in _JOINS) or nodes.is_cast(user) or nodes.is_reshape(user))
    )


def _may_be_codes(cone: Cone, member: Node) -> bool:
    if _is_cast_to_codes(member):
        return cone.has_one_in(member, 1)
    pairs = member not in cone.per_group and cone.has_one_in(member, 2) and not nodes.is_reshape(member)
    return pairs and nodes.value(member).dtype == codes.FP4


def _earlier_forms(grouped: Node, at: Node) -> list[Node]:
    """The tensor whose magnitudes are reduced, in each shape and type that it had, the latest first."""
    forms = [grouped]
    while effects.same_segment(node := forms[-1], at):
        if nodes.name_of(node) == "abs":
            forms = [node.all_input_nodes[0]]
        elif (nodes.is_reshape(node) or matcher.passes_through(node, may_round=False)) and nodes.is_inference(
            node.all_input_nodes[0]
        ):
            forms.append(node.all_input_nodes[0])
        else:
            break
    return forms


def _fix_width(x: Node) -> None:
    """Under ``dynamic=True`` even a row that is cut into groups of a fixed size has a dynamic width."""
    symbols = free_symbols(nodes.value(x).shape[-1:])
    for size in map(nodes.value, x.graph.find_nodes(op="placeholder") if symbols else ()):
        if isinstance(size, torch.SymInt) and size.node.has_hint() and free_symbols(size) & symbols:
            guard_scalar(size)


def _rewrite(cone: Cone, forms: list[Node], at: Node, context: Context) -> None:
    # In its earliest form, the primitives that made the tensor can be fused.
    x = next((form for form in reversed(forms) if _has_whole_groups(form, cone.group)), None)
    members = cone.members
    by_fit: dict[tuple[torch.dtype, specs.Fit], list[Node]] = {}
    for node in members if x else ():
        if node > at and _may_be_codes(cone, node) and (fit := specs.fit(cone, node)):
            by_fit.setdefault((nodes.value(node).dtype, fit), []).append(node)

    new: dict[Node, Node] = {}
    start = at.prev
    for (dtype, fit), results in by_fit.items():
        group = 0 if nodes.equal(nodes.value(x).shape[-1:], [cone.group]) else cone.group
        arguments = (dtype, next(context.sites), replace(fit.spec, group=group).text)
        both = nodes.emit(at, fused.quantize, [x], "t0", *arguments)
        values, scales = (nodes.emit(at, operator.getitem, both, index) for index in (0, 1))
        new |= dict.fromkeys(results, values) | _scales_for(cone, fit.unrounded, scales, at)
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


def _scales_for(cone: Cone, spec: QuantSpec, stored: Node, at: Node) -> dict[Node, Node]:
    """The members that hold the scale, its reciprocal or its exponent, each with a node that does as well.

    Any other function of ``amax`` that the graph needs is left for Inductor to compute.
    """
    rows = specs.trial_rows()
    scales = specs.scales_by(spec, rows)
    if not spec.mantissa:
        exponent = nodes.emit(at, operator.sub, nodes.emit(at, "float", stored), 127)
        forms = [
            (stored, scales.log2() + 127),
            (exponent, scales.log2()),
            (nodes.emit(at, "exp2", exponent), scales),
        ]
    else:
        forms = [(stored, scales)]
    forms.append((nodes.emit(at, "reciprocal", forms[-1][0]), scales.reciprocal()))
    result = cone.run(rows)
    return {
        member: form
        for member in cone.members
        if member > at and member in cone.per_group and cone.has_one_in(member, cone.group)
        for form, expected in forms
        if specs.agree(result(member).float(), expected)
    }
