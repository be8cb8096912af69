"""Rewrite a graph so that patterns meet fewer forms of the same math. No value changes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_int

from qinductor import _torch
from qinductor.passes.analysis import calls, effects, nodes
from qinductor.passes.context import Context

# Each write, and the function or method that computes what it writes.
_OUT_OF_PLACE: dict[str, Callable[..., Any] | str] = {
    "iadd": operator.add,
    "imul": operator.mul,
    "itruediv": operator.truediv,
    **{
        f"{name}_": name
        for name in ("add", "mul", "div", "addcmul", "abs", "round", "clamp", "clamp_min", "nan_to_num")
    },
}


def canonicalize(graph: Graph, context: Context) -> None:
    for node in graph.find_nodes(op="call_method", target="t_"):
        _transpose_out_of_place(node)
    effects.mark_untraced_facts(graph)
    _specialize_widths(graph)
    for rule in (_compute_then_write, _expand_addcmul, _name_the_dtype, _view_to_reshape):
        for node in list(graph.nodes):
            if nodes.is_inference(node):
                rule(node)
    for node in graph.find_nodes(op="call_function", target=torch.empty_like):
        _stack_written_lanes(node)
    effects.number_segments(graph)


def _transpose_out_of_place(node: Node) -> None:
    """``x.t_()`` on a temporary becomes ``x.t()``. Until then, ``x`` was traced in the shape it ends with."""
    traced = nodes.value(node)
    same = [other for other in node.graph.nodes if nodes.value(other) is traced]
    earlier = [other for other in same if other < node]
    once = [other for other in same if calls.reshapes_in_place(other)] == [node]
    if once and earlier and nodes.name_of(earlier[0]) and not effects.has_effect(earlier[0]):
        with _torch.tracing(traced):
            before = traced.t()
        node.target = "t"
        for other in earlier:
            other.meta["example_value"] = before
            other.replace_all_uses_with(node, lambda user: user > node)


def _specialize_widths(graph: Graph) -> None:
    """Make a dynamic width static once it has been added to, or multiplied by, rows of a known width.

    Under ``dynamic=True``, FLUX.2's modulation is ``s`` wide and a third of it ``(s + 2) // 3``. torch notes
    that this equals 3072 but cannot solve for ``s``, and no pattern matches a width that it does not know.
    """
    sizes = map(nodes.value, graph.find_nodes(op="placeholder"))
    symbols = {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}
    for node in (node for node in graph.nodes if symbols and nodes.name_of(node) in ("add", "mul")):
        widths: list[Any] = [
            x.shape[-1] for arg in node.all_input_nodes for x in nodes.tensors(arg) if x.dim()
        ]
        known = max(map(nodes.static_size, widths), default=0)
        for width in (width.node.expr for width in widths if known > 1 and isinstance(width, torch.SymInt)):
            symbol = next(iter(width.free_symbols), None)
            if len(width.free_symbols) == 1 and symbol in symbols:
                # A width such as `min(s, 64)` is the same for many `s`, which must not each get a graph.
                is_capped = width.subs(symbol, 2 * symbols[symbol].node.hint) <= known
                if not is_capped:
                    guard_int(symbols[symbol])


def _compute_then_write(node: Node) -> None:
    """``x += y`` becomes ``x.copy_(x + y)``, and just ``x + y`` if nothing else can see the write."""
    function, args, kwargs = _OUT_OF_PLACE.get(nodes.name_of(node)), node.args, node.kwargs
    if nodes.name_of(node) == "silu" and effects.has_effect(node):
        function, args, kwargs = torch.nn.functional.silu, args[:1], {}
    if function is None or not node.args or not all(map(nodes.is_float, node.all_input_nodes)):
        return
    target: Any = node.args[0]
    result = nodes.emit(node, function, *args, **kwargs)
    if nodes.value(result).dtype != nodes.value(node).dtype:
        result = nodes.emit(node, "to", result, nodes.value(node).dtype)
    if _is_private(target, node) and nodes.equal(nodes.value(result).stride(), nodes.value(node).stride()):
        # Later views were traced on the target's memory; its value keeps them recognisable as views.
        result.meta["example_value"] = nodes.value(target)
        _forget_storage(target)
        target.replace_all_uses_with(result, lambda user: user > node)
        node.replace_all_uses_with(result)
    else:
        node.replace_all_uses_with(nodes.emit(node, "copy_", target, result))
    node.graph.erase_node(node)


def _is_private(target: Node, write: Node) -> bool:
    """Whether a tensor is a temporary of the graph's own, or its only view, and has no view at the write."""
    if not nodes.name_of(target) or effects.has_effect(target):
        return False
    bases = (base for base in target.all_input_nodes if calls.may_alias(target, base))
    if not all(len(base.users) == 1 and _is_private(base, target) for base in bases):
        return False
    earlier = (user for user in target.users if user < write)
    return not any(calls.may_alias(user, target) or effects.has_effect(user) for user in earlier)


def _forget_storage(node: Node) -> None:
    traced = nodes.value(node)
    with _torch.tracing(traced):
        node.meta["example_value"] = traced.new_empty_strided(traced.shape, traced.stride())


def _stack_written_lanes(out: Node) -> None:
    """``out[..., 0::2] = a`` and ``out[..., 1::2] = b`` on a new tensor become ``stack`` and ``flatten``."""
    writes = sorted(out.users)[:2]
    lanes = [(out, (..., slice(lane, None, 2))) for lane in (0, 1)]
    if not nodes.is_inference(out) or [(nodes.name_of(w), w.args[:2]) for w in writes] != [
        ("setitem", x) for x in lanes
    ]:
        return
    traced = nodes.value(out)
    parts: list[Any] = [write.args[2] for write in writes]
    half = [*traced.shape[:-1], traced.shape[-1] // 2]
    fits = all(nodes.is_inference(x) and nodes.equal(nodes.value(x).shape, half) for x in parts)
    if fits and out not in parts and not any(map(effects.has_effect, nodes.between(*writes))):
        at = writes[1]
        stacked = nodes.emit(at, torch.stack, [nodes.emit(at, "to", x, traced.dtype) for x in parts], -1)
        merged = nodes.emit(at, "flatten", stacked, -2)
        for write in writes:
            out.graph.erase_node(write)
        effects.substitute(out, merged)
        nodes.erase_unused([out])


def _expand_addcmul(node: Node) -> None:
    found = nodes.name_of(node) == "addcmul" and nodes.arguments(node, "input", "tensor1", "tensor2")
    if (
        found
        and all(map(nodes.is_float, found))
        and all(nodes.value(x).dtype == nodes.value(node).dtype for x in found[1:])
    ):
        total = nodes.emit(node, operator.add, found[0], nodes.emit(node, operator.mul, *found[1:]))
        total.meta["example_value"] = nodes.value(node)
        node.replace_all_uses_with(total)
        node.graph.erase_node(node)


def _name_the_dtype(node: Node) -> None:
    """``x.type_as(y)`` and ``x.to(y)`` do not read ``y``, so they need not count among its users."""
    found = nodes.name_of(node) in ("type_as", "to") and nodes.arguments(node, "input", "other")
    if found and nodes.is_float(found[1]) and nodes.value(found[0]).device == nodes.value(node).device:
        node.op, node.target = "call_method", "to"
        node.args, node.kwargs = (found[0], nodes.value(node).dtype), {}


def _view_to_reshape(node: Node) -> None:
    """``reshape`` is ``view`` wherever that works, and survives a change in its input's strides."""
    if node.op == "call_method" and node.target in ("view", "view_as") and not node.kwargs:
        reinterprets = isinstance(node.args[1], torch.dtype)
        if not reinterprets and not effects.may_be_written(node):
            node.target = str(node.target).replace("view", "reshape")
