"""What a node may do besides computing its value, and so what a rewrite must not move code across."""

import inspect

from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.ops import carriers
from qinductor.passes import nodes

_WRITING_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"}
_WRITING_OPERATORS |= {"iand", "ior", "ixor", "ilshift", "irshift"}
_PURE_DESPITE_NAME = {
    "and_",
    "or_",
    "not_",
    "is_",
    "_get_data_attr",
    "_int_mm",
    "_scaled_mm",
    "_to_copy",
    "_unsafe_view",
}
_RESHAPES_IN_PLACE = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
_RESHAPES_IN_PLACE |= {"resize_", "resize_as_", "set_"}
_SEES_STRIDES = {"as_strided", "stride", "storage_offset", "view", "view_as_complex", "data_ptr"}


def has_effect(node: Node) -> bool:
    """Whether a node may write to a tensor or switch a mode, such as autocast. Unknown code counts."""
    if node.op in ("placeholder", "get_attr", "output"):
        return False
    if (op := _torch.describe_op(node.target)) and op[0] != "aten":
        return op[2]
    name = nodes.name_of(node)
    if name in _PURE_DESPITE_NAME:
        return False
    if not name or name.startswith("_") or name.endswith("_") or name in _WRITING_OPERATORS:
        return True
    return node.kwargs.get("out") is not None or _asked_in_place(node)


def _asked_in_place(node: Node) -> bool:
    if not inspect.isfunction(node.target):
        return False
    given = dict(zip(inspect.signature(node.target).parameters, node.args, strict=False)) | node.kwargs
    return bool(given.get("inplace"))


def reshapes_in_place(node: Node) -> bool:
    return nodes.name_of(node) in _RESHAPES_IN_PLACE


def mark_untraced_facts(graph: Graph) -> None:
    """Mark the nodes of which the traced value does not tell the whole truth."""
    # Dynamo keeps one fake tensor for each real one, so it shows only the shape that the tensor ends with.
    reshaped = {id(nodes.value(node.args[0])) for node in graph.nodes if reshapes_in_place(node)}
    dual = False
    for node in graph.nodes:
        dual |= nodes.name_of(node) in ("_make_dual", "make_dual")
        node.meta.update(reshaped_in_place=id(nodes.value(node)) in reshaped, may_be_dual=dual)


def number_segments(graph: Graph) -> None:
    """Number the stretches between effects. Within one, a node may run at any later point."""
    segment = 0
    for node in graph.nodes:
        effect = has_effect(node)
        node.meta["segment"] = segment + effect
        segment += 2 * effect


def same_segment(a: Node, b: Node) -> bool:
    return a.meta["segment"] == b.meta["segment"]


def may_be_written(node: Node) -> bool:
    return any(_may_write(user, alias) for alias in nodes.aliases(node) for user in alias.users)


def is_surely_written(node: Node) -> bool:
    """Unknown code does not count."""
    uses = ((nodes.name_of(user), user, alias) for alias in nodes.aliases(node) for user in alias.users)
    writes = ((user, alias) for name, user, alias in uses if name.endswith("_") or name in _WRITING_OPERATORS)
    return any(has_effect(user) and user.args[0] is alias for user, alias in writes)


def _may_write(user: Node, alias: Node) -> bool:
    if not has_effect(user):
        return False
    # `x.add_(y)`, `x += y` and `x[i] = y` only read `y`.
    writes_first_only = user.op == "call_method" or nodes.name_of(user) in _WRITING_OPERATORS
    return user.args[0] is alias if writes_first_only else True


def strides_matter(node: Node) -> bool:
    """Whether the program could tell if a node's values lay differently in memory."""
    users = (user for alias in nodes.aliases(node) for user in alias.users)
    return any(map(_sees_strides, users)) or may_be_written(node)


def _sees_strides(user: Node) -> bool:
    """The graph's caller and other people's kernels may count on strides; qinductor's ops take any."""
    name = nodes.name_of(user)
    return name in _SEES_STRIDES if name else user.target not in carriers.DEFINITIONS


def substitute(old: Node, new: Node) -> None:
    """Give a node's users another with its values, in its strides if they matter. Earlier users keep it."""
    if not nodes.equal(nodes.value(new).stride(), nodes.value(old).stride()) and strides_matter(old):
        new = nodes.emit_like(max(old, new.next), new, nodes.value(old))
    # Views of the old node were traced on its memory, and must stay recognisable as views.
    new.meta["example_value"] = nodes.value(old)
    old.replace_all_uses_with(new, lambda user: user > new)
