"""Reading and writing the nodes of Dynamo's graph, whichever way the model spelled them."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from qinductor import _torch
from qinductor.ops import fused

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_LIBRARIES = ("torch", "_operator", "operator", "math", "einops", "builtins")
_INHERITED = ("segment", "stack_trace", "nn_module_stack", "source_fn_stack")
_SYNONYMS = {"multiply": "mul", "negative": "neg", "concat": "cat", "concatenate": "cat", "mm": "matmul"}
_SYNONYMS |= {"truediv": "div", "true_divide": "div", "divide": "div", "clip": "clamp", "clip_": "clamp_"}
_SYNONYMS |= {f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "lshift", "rshift")}
_READS_SIZES = ("size", "numel", "dim", "stride", "sym_size", "sym_numel", "sym_stride")
_CASTS = {"to", "_to_copy", "type", "type_as", "float", "half", "bfloat16"}
_CASTS |= {"char", "byte", "short", "int", "long"}
_RESHAPES = {"view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten", "squeeze"}
_RESHAPES |= {"unsqueeze", "getitem", "contiguous", "clone", "alias", *_CASTS}
_REARRANGES = {"cat", "stack", "select", "neg", "view_as_real"}


def name_of(node: Any) -> str:
    """``mul`` for ``a * b``, ``torch.mul``, ``a.mul`` and ``aten.mul``; empty if it is not torch's."""
    if not isinstance(node, Node):
        return ""
    name = ""
    if node.op == "call_method":
        name = str(node.target)
    elif (op := _torch.describe_op(node.target)).name:
        name = op.name if op.namespace == "aten" else ""
    elif node.op == "call_function" and not isinstance(node.target, _torch.HigherOrderOperator):
        library = (getattr(node.target, "__module__", None) or "").partition(".")[0]
        name = getattr(node.target, "__name__", "") if library in _LIBRARIES else ""
    return _SYNONYMS.get(name, name)


def arguments(node: Node, *names: str, **defaults: Any) -> list[Any] | None:
    """The node's arguments in the order of a signature, or None if they do not fit it."""
    order = [*names, *defaults]
    given = dict(zip(order, node.args, strict=False))
    if len(node.args) > len(order) or not set(node.kwargs) <= set(order) - set(given):
        return None
    values = {**defaults, **given, **node.kwargs}
    return [values[name] for name in order] if len(values) == len(order) else None


def value(node: Any) -> Any:
    """What Dynamo traced for a node: a fake tensor, a tuple of them, or a number."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def tensors(node: Node) -> list[Tensor]:
    traced = value(node)
    return [x for x in (traced if isinstance(traced, list | tuple) else [traced]) if isinstance(x, Tensor)]


def is_float(node: Any) -> bool:
    """Whether a node is a plain tensor of a type that the kernels read."""
    traced = value(node)
    plain = isinstance(traced, Tensor) and traced.dtype in FLOATS and not _torch.is_subclass(traced)
    return plain and not node.meta.get("reshaped_in_place")


def is_cast(node: Node) -> bool:
    """Whether a node converts a tensor's values, perhaps to the type that they have, on the same device."""
    before = value(node.args[0]) if name_of(node) in _CASTS and node.args else None
    after = value(node)
    return isinstance(before, Tensor) and isinstance(after, Tensor) and before.device == after.device


def is_reshape(node: Node) -> bool:
    """Whether a node holds the values of its first argument, all of them and in their order."""
    before = value(node.args[0]) if name_of(node) in _RESHAPES and node.args else None
    after = value(node)
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)) or node.meta.get("reshaped_in_place"):
        return False
    whole = name_of(node) != "getitem" or (bool(viewed(node)) and equal([before.numel()], [after.numel()]))
    return whole and (before.dtype, before.device) == (after.dtype, after.device)


def is_pointwise(node: Node) -> bool:
    op = getattr(torch.ops.aten, name_of(node) or "none", None)
    overloads = [getattr(op, name) for name in op.overloads()] if op else []
    return not is_reshape(node) and any(torch.Tag.pointwise in each.tags for each in overloads)


def is_last_dim(dim: Any, rank: int) -> bool:
    dims = dim if isinstance(dim, list | tuple) else [dim]
    return len(dims) == 1 and isinstance(dims[0], int) and dims[0] in (-1, rank - 1)


def count_rows(node: Node) -> Any:
    return math.prod(value(node).shape[:-1])


def needs_gradient(node: Node) -> bool:
    return value(node).requires_grad or bool(node.meta.get("may_be_dual"))


def is_inference(node: Any) -> bool:
    """Whether a node is a float tensor that no gradient passes through."""
    return is_float(node) and not needs_gradient(node)


def static_size(size: int | torch.SymInt) -> int:
    """-1 for a size that is dynamic."""
    return int(size) if is_concrete_int(size) else -1


def has_static_shape(traced: Tensor) -> bool:
    return all(map(is_concrete_int, traced.shape))


def equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two lists of sizes agree for every input. Adds no guard."""
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b, strict=True))


def tie(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Whether sizes agree in this call; if so, a guard keeps them so. Each input may have its own symbols."""
    pairs = list(zip(these, those, strict=True))
    return all(_torch.hint(a) == _torch.hint(b) for a, b in pairs) and all(bool(a == b) for a, b in pairs)


def same_shape(a: Node, b: Node) -> bool:
    return equal(value(a).shape, value(b).shape)


def storages(node: Node) -> set[int]:
    return {id(x.untyped_storage()) for x in tensors(node) if not _torch.is_subclass(x)}


def viewed(node: Node) -> Node | None:
    """The input whose memory this node's result shares."""
    return next((source for source in node.all_input_nodes if storages(source) & storages(node)), None)


def aliases(node: Node) -> list[Node]:
    """The node, and the views that are made of it."""
    found = [node]
    for alias in found:
        found += [user for user in alias.users if storages(user) & storages(alias) and user not in found]
    return found


def results(node: Node, place: int) -> list[Node]:
    """The nodes that take one of a call's several results."""
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == place]


def readers(node: Node) -> Iterator[Node]:
    """The users that need a node's values, rather than its size."""
    for user in node.users:
        unread = (is_reshape(user) or is_cast(user)) and not any(readers(user))
        if name_of(user) not in _READS_SIZES and not unread:
            yield user


def emit(before: Node, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
    """Insert a call of a function, or of the method that a string names, and trace its value."""
    fake_args, fake_kwargs = map_arg((args, kwargs), value)
    function = getattr(Tensor, target) if isinstance(target, str) else target
    with _torch.tracing(fake_args, fake_kwargs):
        return insert(before, target, args, kwargs, function(*fake_args, **fake_kwargs))


def emit_changed(before: Node, call: Node, **changes: Any) -> Node:
    """Insert another call of the same op, with some of its arguments changed."""
    op: Any = call.target
    return emit(before, op, *(_torch.bound_arguments(call) | changes).values())


def insert(before: Node, target: Any, args: Any, kwargs: Any, traced: Any) -> Node:
    """``emit``, for a call whose value is known."""
    with before.graph.inserting_before(before):
        op = "call_method" if isinstance(target, str) else "call_function"
        node = before.graph.create_node(op, target, tuple(args), dict(kwargs))
    node.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta}
    node.meta["example_value"] = traced
    return node


def emit_cat(before: Node, parts: Sequence[Node], dim: int) -> Node:
    return parts[0] if len(parts) == 1 else emit(before, torch.cat, parts, dim)


def emit_stack(before: Node, parts: Sequence[Node]) -> Node:
    return parts[0] if len(parts) == 1 else emit(before, fused.stack, parts)


def emit_cat_as(before: Node, parts: Sequence[Node], dim: int, dtype: torch.dtype) -> Node:
    """By way of float32, since under ``autocast`` a CPU refuses parts in the other 16-bit type."""
    return emit(before, "to", emit_cat(before, [emit(before, "float", x) for x in parts], dim), dtype)


def emit_with_rank(before: Node, node: Node, rank: int) -> Node:
    """The node with dimensions of size 1 in front, until it has at least so many."""
    missing = rank - value(node).dim()
    return emit(before, operator.getitem, node, (None,) * missing) if missing > 0 else node


def emit_reshape(before: Node, node: Node, shape: Sequence[Any]) -> Node | None:
    """The node in another shape. None if the graph has no node for more than one of its dynamic sizes."""
    if equal(value(node).shape, shape):
        return node
    sizes: list[Any] = list(map(static_size, shape))
    if sizes.count(-1) > 1:
        sizes = [
            _emit_size(before, node, size) or -1 if given == -1 else given
            for given, size in zip(sizes, shape, strict=True)
        ]
    return emit(before, "reshape", node, sizes) if sizes.count(-1) < 2 else None


def _emit_size(before: Node, like: Node, size: torch.SymInt) -> Node | None:
    for dim, own in enumerate(value(like).shape):
        if equal([own], [size]):
            return emit(before, "size", like, dim)
    earlier = (node for node in before.graph.nodes if node < before and isinstance(value(node), torch.SymInt))
    return next((node for node in earlier if equal([value(node)], [size])), None)


def between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def erase_unused(candidates: Iterable[Node]) -> None:
    """Erase those of the candidates that nothing but other erased candidates uses."""
    for node in sorted(set(candidates), reverse=True):
        if not node.users and node.op != "placeholder" and not _torch.is_erased(node):
            node.graph.erase_node(node)


def erase_with_inputs(candidates: Iterable[Node], also: Collection[str] = ()) -> None:
    """``erase_unused``, and then the views, indexing and qinductor ops that only those nodes needed.

    ``also`` names further calls that have no effect.
    """
    for node in sorted(candidates, reverse=True):
        ours = _torch.describe_op(node.target).namespace == "qinductor"
        if not node.users and not _torch.is_erased(node) and (ours or name_of(node) in {*_RESHAPES, *also}):
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            erase_with_inputs(inputs, also)


def dependents(sources: Iterable[Node], before: Node) -> set[Node]:
    """The sources and all that is computed from them, as far as they come before a node."""
    found = [node for node in set(sources) if node < before]
    for node in found:
        found += [user for user in node.users if user < before and user not in found]
    return set(found)


def hoist(sources: Iterable[Node], before: Node) -> None:
    """Move nodes, and what they are computed from, in front of a node on which they do not depend."""
    for node in sources:
        if node > before:
            hoist(node.all_input_nodes, before)
            before.prepend(node)


def same_values(a: Any, b: Any) -> bool:
    """Whether two arguments are the same, or the same calls of torch's on the same values."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_values, a, b))
    if a is b or not (isinstance(a, Node) and isinstance(b, Node)):
        return bool(a == b)
    alike = a.target == b.target and a.meta.get("segment") == b.meta.get("segment") and a.kwargs == b.kwargs
    return alike and name_of(a) in _RESHAPES | _REARRANGES and same_values(a.args, b.args)


def memory_order(traced: Tensor) -> list[int]:
    """A dense tensor's dimensions, outermost in memory first. Adds no guard."""
    order: list[int] = []
    left, stride = list(range(traced.dim())), 1
    while left:
        next_in = (d for d in reversed(left) if equal([traced.stride(d)], [stride]))
        dim = next(next_in, left[-1])
        left.remove(dim)
        order.insert(0, dim)
        stride *= traced.shape[dim]
    return order


def emit_like(before: Node, node: Node, traced: Tensor) -> Node:
    """The node's values, lying in memory as ``traced`` does. Patterns look through a ``clone``."""
    order = memory_order(traced)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if order == sorted(order):
        return emit(before, "clone", node, memory_format=torch.contiguous_format)
    if order == [0, *range(2, traced.dim()), 1] and traced.dim() in formats:
        return emit(before, "clone", node, memory_format=formats[traced.dim()])
    dense = emit(before, "contiguous", emit(before, "permute", node, order))
    return emit(before, "permute", dense, [order.index(dim) for dim in range(len(order))])
