"""Move the passes between a GEMM and attention into the CUDA GEMM's epilogue.

This runs on Inductor's graph, where a half that the CUDA GEMM has won is a ``scaled_mm`` like any other.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

from qinductor import _torch, hardware
from qinductor.cuda import gemm
from qinductor.lowerings import views
from qinductor.ops import attention, carriers, steps
from qinductor.ops import recipe as recipes
from qinductor.ops.heads import HEAD, Plan, Result, scaled_mm_heads
from qinductor.ops.recipe import Call

aten = torch.ops.aten


class _Section(NamedTuple):
    """Where heads ``[B, H, S, HEAD]`` come from."""

    gemms: tuple[Node, ...]  # one for each stream
    heads: int
    number: int


class _Use(NamedTuple):
    reader: Node
    head: Node
    section: _Section

    @property
    def result(self) -> Result:
        """What the epilogue can write: the reader's own result, or else its operand."""
        call, index = _torch.bound_arguments(self.reader), self.section.number
        recipe = recipes.decode(call["operands"], call["recipe"]) if "recipe" in call else None
        if self.reader.target is attention.pool and recipe is self.head:
            return Result(index, "sums")
        factor = 1.0
        if isinstance(recipe, Call) and recipe.step is steps.times:
            recipe, factor = recipe.args[0], recipe.constants["factor"]
        if self.reader.target is attention.quantize_blocks and recipe is self.head:
            return Result(index, "transposed" if call["transposed"] else "codes", factor)
        return Result(index, "floats")


def fuse_into_gemms(graph: Graph) -> None:
    uses: dict[tuple[Node, ...], list[_Use]] = {}
    for reader in (node for node in graph.nodes if node.target in attention.CARRIERS):
        for head in reader.all_input_nodes:
            if section := _section_behind(head):
                uses.setdefault(section.gemms, []).append(_Use(reader, head, section))
    for gemms, own in uses.items():
        saves_a_pass = any(use.result.kind != "floats" for use in own)
        if saves_a_pass and _accepts(gemms) and _are_the_only(own, gemms):
            _fuse(gemms, own)


def _section_behind(node: Node, order: Sequence[int] = (0, 1, 2, 3)) -> _Section | None:
    """The node holds heads if its dimensions are taken in that order."""
    traced = node.meta.get("val")
    if not isinstance(traced, torch.Tensor) or traced.dim() != 4:
        return None
    arguments: Any = node.args
    if node.target is aten.permute.default:
        return _section_behind(arguments[0], [arguments[1][dim] % 4 for dim in order])
    if node.target is aten.clone.default:
        return _section_behind(arguments[0], order)
    if node.target is aten.cat.default and (*arguments, 0)[1] % 4 == order[2]:
        parts = [part for piece in arguments[0] if (part := _section_behind(piece, order))]
        alike = len(parts) == len(arguments[0]) and len({(part.heads, part.number) for part in parts}) == 1
        return parts[0]._replace(gemms=tuple(x for part in parts for x in part.gemms)) if alike else None

    source = views.base(node)
    product: Any = source.meta.get("val")
    sizes, strides = ([values[dim] for dim in order] for values in (traced.shape, traced.stride()))
    if source.target is not carriers.scaled_mm or product.dim() != 3 or product.dtype != traced.dtype:
        return None
    (batch, tokens, n), heads, start = product.shape, sizes[1], traced.storage_offset()
    if not all(map(is_concrete_int, (start, heads))) or not heads:
        return None
    width = int(heads) * HEAD
    wanted = zip((batch, heads, tokens, HEAD), (tokens * n, HEAD, n, 1), strict=True)
    fits = all(
        _equal(size, own) and (_equal(size, 1) or _equal(stride, step))
        for size, stride, (own, step) in zip(sizes, strides, wanted, strict=True)
    )
    return (
        _Section((source,), int(heads), int(start) // width)
        if fits and start % width == n % width == 0
        else None
    )


def _equal(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(a, b))


def _accepts(gemms: Sequence[Node]) -> bool:
    calls = [*map(_torch.named_arguments, gemms)]
    return (
        not gemm.why_unavailable(hardware.target_of(calls[0]["w"].device))
        and len({(call["recipe"], call["dtype"], int(call["w"].shape[0])) for call in calls}) == 1
        and all(_equal(call["x"].shape[1] % attention.TOKENS, 0) for call in calls[:-1])
        and all(
            call["dtype"].itemsize == 2
            and (call["fast_accum"] or call["w"].dtype == torch.int8)
            and call["w_blocks"] is None
            and not call["packing"]
            and not gemm.why_declined(call["x"], call["w"], call["operands"], call["recipe"])
            for call in calls
        )
    )


def _are_the_only(uses: Sequence[_Use], gemms: Sequence[Node]) -> bool:
    """Whether nothing else needs the products, and all uses cut them alike."""
    way = {node for use in uses for node in _way_to(use.head)}
    known = {(use.head, use.reader) for use in uses}
    private = all(
        user in way or (node, user) in known for node in way for user in node.users if _is_read(user)
    )
    return private and len({use.section.heads for use in uses}) == 1


def _is_read(node: Node) -> bool:
    return not views.is_view(node) or any(map(_is_read, node.users))


def _way_to(node: Node) -> Iterator[Node]:
    """A node, and those between it and the GEMMs."""
    yield node
    if node.target is not carriers.scaled_mm:
        for source in node.all_input_nodes if node.target is aten.cat.default else node.all_input_nodes[:1]:
            yield from _way_to(source)


def _fuse(gemms: Sequence[Node], uses: Sequence[_Use]) -> None:
    graph, calls = gemms[0].graph, [*map(_torch.bound_arguments, gemms)]
    plan = Plan(uses[0].section.heads, tuple(sorted({use.result for use in uses})))
    xs, ws, sites = ([call[name] for call in calls] for name in ("x", "w", "site"))
    operands = [operand for call in calls for operand in call["operands"]]

    def emit(target: Any, *arguments: Any) -> Node:
        node, traced = graph.call_function(target, arguments), map_arg(arguments, lambda x: x.meta["val"])
        with _torch.tracing(traced):
            node.meta["val"] = target(*traced)
        return node

    with graph.inserting_before(max(gemms)):
        fused = emit(
            scaled_mm_heads, xs, ws, operands, calls[0]["recipe"], calls[0]["dtype"], plan.text(), sites
        )
        tensors = iter([emit(operator.getitem, fused, at) for at in range(plan.tensors)])
    made = {result: [next(tensors) for _ in range(1 + result.has_scales)] for result in plan.results}
    for use, result in [(use, use.result) for use in uses]:
        if result.kind == "floats":
            use.reader.replace_input_with(use.head, made[result][0])
        elif result.kind == "sums":
            use.reader.replace_all_uses_with(made[result][0])
        else:
            for part in use.reader.users:
                part.replace_all_uses_with(made[result][cast(int, part.args[1])])
    graph.eliminate_dead_code()
