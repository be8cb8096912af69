"""Move the passes between a GEMM and attention into the CUDA GEMM's epilogue.

This runs on Inductor's graph, where a block op that the CUDA GEMM has taken is a plain ``scaled_mm``.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

from qinductor import _torch, hardware
from qinductor.cuda.sm90 import gemm
from qinductor.lowerings import views
from qinductor.ops import attention, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.heads import HEAD, Plan, Result, scaled_mm_heads
from qinductor.ops.recipe import Call
from qinductor.ops.scale_groups import CODES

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
        if self.reader.target is attention.pool and recipe is self.head and call["run"] == attention.TOKENS:
            return Result(index, "sums")
        factor = 1.0
        if isinstance(recipe, Call) and recipe.prim is prims.times:
            recipe, factor = recipe.args[0], recipe.constants["factor"]
        if self.reader.target is attention.quantize_blocks and recipe is self.head and call["dtype"] == CODES:
            return Result(index, "transposed" if call["role"] == "values" else "codes", factor)
        return Result(index, "floats")


def fuse_into_gemms(graph: Graph) -> None:
    uses: dict[tuple[Node, ...], list[_Use]] = {}
    for reader in (node for node in graph.nodes if node.target in attention.FUSED_OPS):
        for head in reader.all_input_nodes:
            if section := _section_behind(head):
                uses.setdefault(section.gemms, []).append(_Use(reader, head, section))
    for gemms, own in uses.items():
        if all(use.result.kind == "floats" for use in own) or not _accepts(gemms):
            continue
        way = {node for use in own for node in _way_to(use.head)}
        for size in sorted(user for node in way for user in node.users if user.target is aten.sym_size.int):
            _read_from_inputs(size)
        if _are_the_only(own, way):
            _fuse(gemms, own)


def _section_behind(node: Node, order: Sequence[int] = (0, 1, 2, 3)) -> _Section | None:
    """The node would hold heads if its dimensions were taken in that order."""
    traced = node.meta.get("val")
    if not isinstance(traced, Tensor) or traced.dim() != 4:
        return None
    arguments: Any = node.args
    if node.target is aten.permute.default:
        return _section_behind(arguments[0], [arguments[1][dim] % 4 for dim in order])
    if node.target is aten.clone.default:
        return _section_behind(arguments[0], order)
    if node.target is aten.cat.default and _torch.bound_arguments(node)["dim"] % 4 == order[2]:
        parts = [part for piece in arguments[0] if (part := _section_behind(piece, order))]
        alike = len(parts) == len(arguments[0]) and len({(part.heads, part.number) for part in parts}) == 1
        return parts[0]._replace(gemms=tuple(x for part in parts for x in part.gemms)) if alike else None
    source = views.base(node)
    return _section_of(source, traced, order) if source.target is fused.scaled_mm else None


def _section_of(source: Node, view: Tensor, order: Sequence[int]) -> _Section | None:
    product, heads, start = source.meta["val"], view.size(order[1]), view.storage_offset()
    if product.dim() != 3 or product.dtype != view.dtype or not all(map(is_concrete_int, (heads, start))):
        return None
    (batch, tokens, n), width = product.shape, int(heads) * HEAD
    if not width or start % width or n % width:
        return None
    wanted = zip(order, (batch, heads, tokens, HEAD), (tokens * n, HEAD, n, 1), strict=True)
    fits = all(
        _equal(view.size(dim), size) and (_equal(size, 1) or _equal(view.stride(dim), stride))
        for dim, size, stride in wanted
    )
    return _Section((source,), int(heads), int(start) // width) if fits else None


def _equal(a: Any, b: Any) -> bool:
    return statically_known_true(sym_eq(a, b))


def _accepts(gemms: Sequence[Node]) -> bool:
    calls = [*map(_torch.named_arguments, gemms)]
    alike = len({(call["recipe"], call["dtype"], int(call["w"].shape[0])) for call in calls}) == 1
    # A tile has one stream's weights, so no block may hold the tokens of two.
    apart = all(_equal(call["x"].shape[1] % attention.TOKENS, 0) for call in calls[:-1])
    return alike and apart and all(_runs_on_cuda(**call) for call in calls)


def _runs_on_cuda(
    x: Tensor, w: Tensor, operands: list[Tensor], recipe: str, dtype: torch.dtype, **rest: Any
) -> bool:
    promoted = rest["w_blocks"] is not None or fused.promotes_sums(w.dtype, rest["fast_accum"])
    if prims.glu in recipes.prims_in(recipe):
        return False
    if promoted or rest["packing"] or dtype.itemsize != 2:  # a block in float32 would not fit the registers
        return False
    return not (
        gemm.why_unavailable(hardware.target_of(w.device)) or gemm.why_declined(x, w, operands, recipe)
    )


def _are_the_only(uses: Sequence[_Use], way: set[Node]) -> bool:
    """Whether nothing else needs the products, and all uses cut them alike."""
    known = {(use.head, use.reader) for use in uses}
    private = all(user in way or (node, user) in known for node in way for user in node.users)
    return private and len({use.section.heads for use in uses}) == 1


def _way_to(node: Node) -> Iterator[Node]:
    """A node, and those between it and the GEMMs."""
    yield node
    if node.target is not fused.scaled_mm:
        for source in node.all_input_nodes if node.target is aten.cat.default else node.all_input_nodes[:1]:
            yield from _way_to(source)


def _fuse(gemms: Sequence[Node], uses: Sequence[_Use]) -> None:
    graph, calls = gemms[0].graph, [*map(_torch.bound_arguments, gemms)]
    plan = Plan(uses[0].section.heads, tuple(sorted({use.result for use in uses})))
    xs, ws, sites = ([call[name] for call in calls] for name in ("x", "w", "site"))
    stacks = [w.args[0] if w.target is fused.stack else [w] for w in ws]
    if len({*map(len, stacks)}) == 1:
        ws = [w for stack in stacks for w in stack]
    operands = [operand for call in calls for operand in call["operands"]]

    emit = partial(_emit, graph)
    with graph.inserting_before(max(gemms)), _torch.tracing(gemms[0].meta["val"]):
        merged = emit(
            scaled_mm_heads, xs, ws, operands, calls[0]["recipe"], calls[0]["dtype"], plan.text(), sites
        )
        tensors = iter([emit(operator.getitem, merged, at) for at in range(plan.tensors)])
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


def _read_from_inputs(size: Node) -> None:
    """A dynamic graph reads the batch or the tokens of a head. The GEMMs' inputs can tell both."""
    way: Any = _way_to(size.all_input_nodes[0])
    xs, emit = [node.args[0] for node in way if node.target is fused.scaled_mm], partial(_emit, size.graph)
    for dim, summed in ((0, xs[:1]), (1, xs)):
        lengths = [x.meta["val"].size(dim) for x in summed]
        if _equal(sum(lengths), size.meta["val"]):
            with size.graph.inserting_before(size):
                pairs = zip(summed, lengths, strict=True)
                terms: Any = [n if isinstance(n, int) else emit(aten.sym_size.int, x, dim) for x, n in pairs]
                size.replace_all_uses_with(reduce(partial(emit, operator.add), terms))
            size.graph.erase_node(size)
            return


def _emit(graph: Graph, target: Any, *arguments: Any) -> Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = target(*map_arg(arguments, lambda x: x.meta["val"]))
    return node
