"""Rewrite in-place writes as arithmetic, which patterns can match and fusions can cross."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from qinductor import _torch
from qinductor.passes.analysis import calls, effects, matcher, nodes
from qinductor.passes.analysis.matcher import End, Match, Operand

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


def compute_then_write(node: Node) -> None:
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
    if not all((len(base.users) == 1 or _is_cut_apart(base)) and _is_private(base, target) for base in bases):
        return False
    earlier = (user for user in target.users if user < write and not _is_cut_apart(target))
    return not any(calls.may_alias(user, target) or effects.has_effect(user) for user in earlier)


def _is_cut_apart(node: Node) -> bool:
    """Whether a node gives pieces that do not overlap, each of which is taken once."""
    places = [user.args[1] if nodes.name_of(user) == "getitem" else None for user in node.users]
    once = all(type(place) is int and place >= 0 for place in places) and len({*places}) == len(places)
    return nodes.name_of(node) in ("split", "chunk", "unbind") and once


def write(target: Node, value: Node, at: Node) -> None:
    """``target.copy_(value)`` before a node. If nothing else could see that, later code reads the value."""
    traced = nodes.value(target)
    strides = [
        _torch.hint(step) for size, step in zip(traced.shape, traced.stride(), strict=True) if size != 1
    ]
    # A view that is valid in rows with gaps is valid in rows without.
    is_in_rows = strides == sorted(strides, reverse=True) and nodes.value(value).is_contiguous()
    if is_in_rows and _is_private(target, at) and not any(map(effects.may_be_written, (target, value))):
        _redirect(target, value, at)
    else:
        nodes.emit(at, "copy_", target, value)


def _redirect(old: Node, new: Node, start: Node, stop: Node | None = None) -> None:
    """Give the users in a stretch of the graph another node, and trace the views among them on its memory."""
    users = [user for user in old.users if user >= start and (stop is None or user < stop)]
    views = {
        view for user in users if nodes.storages(user) & nodes.storages(old) for view in nodes.aliases(user)
    }
    old.replace_all_uses_with(new, users.__contains__)
    for view in sorted(views):
        args, kwargs = map_arg((view.args, view.kwargs), nodes.value)
        function = getattr(torch.Tensor, view.target) if isinstance(view.target, str) else view.target
        with _torch.tracing(args, kwargs):
            view.meta["example_value"] = function(*args, **kwargs)


def write_once_at_end(x: Node) -> None:
    """Leave of the ``copy_`` into a graph's input only the last, at the end. Until then, its values are read.

    ComfyUI's blocks add to their streams in place, and each write would part a residual from the next norm.
    """
    if not nodes.is_inference(x) or x.meta.get("shares_memory") or _torch.is_static(x):
        return
    writes = sorted(
        {user for alias in nodes.aliases(x) for user in alias.users if calls.may_write(user, alias)}
    )
    whole, end = [x, *writes], x.graph.output_node()
    if not writes or not all(_overwrites(write, whole) for write in writes):
        return
    for view in (alias for alias in nodes.aliases(x) if alias not in whole):
        limit = next((write for write in writes if write > view), end)
        if any(user >= limit for user in view.users):
            return  # it would show the next write, or the caller would get it
    last = nodes.emit(end, "copy_", x, writes[-1].args[1])
    for write, limit in zip(writes, [*writes[1:], last], strict=True):
        for old in whole:
            _redirect(old, write.all_input_nodes[1], write.next, limit)
    for write in reversed(writes):
        write.replace_all_uses_with(last)
        x.graph.erase_node(write)


def _overwrites(write: Node, whole: list[Node]) -> bool:
    """Whether a call copies a value into one of the nodes, which can then stand for them."""
    given = write.all_input_nodes
    if write.target != "copy_" or write.args != tuple(given) or given[0] not in whole:
        return False
    old, new = map(nodes.value, given)
    if not nodes.is_inference(given[1]) or (old.dtype, old.device) != (new.dtype, new.device):
        return False
    alike = nodes.equal([*old.shape, *old.stride()], [*new.shape, *new.stride()])
    return alike and not effects.may_be_written(given[1])


def _forget_storage(node: Node) -> None:
    traced = nodes.value(node)
    with _torch.tracing(traced):
        node.meta["example_value"] = traced.new_empty_strided(traced.shape, traced.stride())


def stack_written_lanes(out: Node) -> None:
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


def join_written_halves(first: Node) -> None:
    """``out[:n].copy_(a)`` and then ``out[n:].copy_(b)`` on a temporary become ``cat([a, b])``."""
    out = nodes.viewed(first.all_input_nodes[0])
    if not (out and nodes.is_inference(out) and _is_private(out, out.next)):
        return
    writes = sorted(user for part in out.users for user in part.users if part in calls.written(user))
    if len(writes) != 2 or writes[0] is not first or not all(map(_is_plain_copy, writes)):
        return
    halves, last = [write.all_input_nodes[0] for write in writes], writes[1]
    dim = next((dim for dim in range(-nodes.value(out).dim(), 0) if _are_halves(halves, out, dim)), 0)
    unseen = all(user in halves or user > last for user in out.users) and all(
        map(_is_only_read_before, writes)
    )
    if dim and unseen and not any(map(effects.has_effect, nodes.between(first, last))):
        joined = nodes.emit_cat_as(
            last, [write.all_input_nodes[1] for write in writes], dim, nodes.value(out).dtype
        )
        for write in writes:
            out.graph.erase_node(write)
        effects.substitute(out, joined)


def _is_plain_copy(write: Node) -> bool:
    given = write.all_input_nodes
    is_copy = write.target == "copy_" and not write.users and write.args == tuple(given)
    alike = is_copy and all(map(nodes.is_inference, given)) and nodes.same_shape(*given)
    return alike and len({nodes.value(x).device for x in given}) == 1


def _are_halves(parts: list[Node], whole: Node, dim: int) -> bool:
    ends = [End(Operand("whole"), dim, last) for last in (False, True)]
    size = nodes.value(whole).shape[dim]
    fit = any(matcher.match(ends, parts, Match(whole, {"whole": whole})))
    return fit and all(nodes.equal([2 * nodes.value(part).shape[dim]], [size]) for part in parts)


def _is_only_read_before(write: Node) -> bool:
    """Whether the view that a write goes through has no other use than to read its old values."""
    view = write.all_input_nodes[0]
    others = (user for user in view.users if user is not write)
    return all(x < write and not calls.may_alias(x, view) and not effects.has_effect(x) for x in others)
