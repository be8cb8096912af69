"""Grow a recipe backwards from a node, over the primitives that nothing else needs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from qinductor import _torch
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.prims import Primitive
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion import patterns

# A kernel holds a pointer for each part of a `cat`.
_MAX_PARTS = 4
_SLICES = ("chunk", "split", "narrow", "getitem")


@dataclass(frozen=True)
class Absorption:
    """An op that will stand at ``at``, the nodes whose work it takes over, and those that it will feed."""

    at: Node
    taken: frozenset[Node] = frozenset()
    fed: frozenset[Node] = frozenset()

    def taking(self, more: Iterable[Node]) -> "Absorption":
        return Absorption(self.at, self.taken | set(more), self.fed)

    def frees(self, node: Node) -> bool:
        """Whether nothing would be left to read a node."""
        if node is self.at or node in self.fed:
            return True
        return node in self.taken and all(map(self.frees, nodes.readers(node)))

    def readings(
        self, node: Node, wanted: Callable[[Primitive], bool]
    ) -> Iterator[tuple[Call, "Absorption"]]:
        """Each reading of a node as one primitive whose arithmetic would then be needed no more."""
        if nodes.is_float(node) and effects.same_segment(node, self.at):
            for call, found in patterns.recognise(node, wanted):
                grown = self.taking([*found.computed, *found.passed])
                if all(map(grown.frees, found.computed)):
                    yield call, grown

    def grow(self, node: Node, wanted: Callable[[Primitive], bool]) -> tuple[Recipe, "Absorption"]:
        """The largest recipe of wanted primitives for a node's values."""
        for call, grown in self.readings(node, wanted):
            x, grown = grown.grow(call.args[0], wanted)
            # A product is read with its activation first. Without one, Inductor fuses it as well as we could.
            if call.prim is not prims.multiply or (isinstance(x, Call) and x.prim is not prims.adapt):
                return grown.with_first(call, x, wanted)
        source, passed = matcher.unwrap(node, self.at, may_round=False)
        return self.taking(passed)._grow_cat(source, wanted)

    def normed_sums(self, node: Node) -> Iterator[tuple[Call, "Absorption"]]:
        """Each reading of a node as a residual plus a norm, which may have a gate."""
        for call, grown in self.readings(node, prims.RESIDUALS.__contains__):
            normed, grown = grown.grow(call.args[0], (*prims.NORMS, prims.adapt).__contains__)
            if recipes.has(normed, prims.NORMS):
                yield Call(call.prim, (normed, *call.args[1:])), grown

    def finish(self, new: Node) -> None:
        """Put a node in the place of ``at``, and erase those that are needed no more."""
        effects.substitute(self.at, new)
        nodes.erase_unused([self.at, *self.taken])

    def with_first(
        self, call: Call, x: Recipe, wanted: Callable[[Primitive], bool]
    ) -> tuple[Call, "Absorption"]:
        """The call on ``x``. Its other operands are read in place, even if they lie in parts."""
        grown, args = self, [x]
        for operand in call.args[1:]:
            is_factor = call.prim is prims.multiply and nodes.same_shape(operand, call.args[0])
            if is_factor and wanted(prims.adapt):
                operand, grown = grown.grow(operand, lambda prim: prim is prims.adapt)
            if isinstance(operand, Node):
                operand, grown = grown._grow_cat(operand, lambda prim: prim is prims.join and wanted(prim))
            args.append(operand)
        return Call(call.prim, tuple(args), call.constants), grown

    def _grow_cat(self, node: Node, wanted: Callable[[Primitive], bool]) -> tuple[Recipe, "Absorption"]:
        parts, dim = _parts_of(node)
        prim = prims.concat if dim == -1 else prims.join
        if not parts or not wanted(prim) or not effects.same_segment(node, self.at):
            return node, self

        def inside(inner: Primitive) -> bool:
            # A part of a `concat` is not a whole row, and starts at any column.
            by_row = inner.whole_row or inner in prims.ROPES
            nested = inner in (prims.concat, prims.join)
            return wanted(inner) and not nested and not (by_row and prim is prims.concat)

        grown, args = self.taking([node]), []
        for part in parts:
            arg, grown = grown.grow(part, inside)
            args.append(arg)
        if prim is prims.concat:
            return Call(prim, tuple(args)), grown
        if len(set(map(_form, args))) > 1:
            if wanted(prims.adapt):  # as when only one stream has a LoRA
                return self._grow_cat(node, lambda inner: wanted(inner) and inner is not prims.adapt)
            grown, args = self.taking([node]), parts
        return Call(prim, tuple(args), {"dim": dim}), grown


def _parts_of(node: Node) -> tuple[list[Node], int]:
    """The parts of a ``cat`` that a kernel can read in place, and its dimension, counted from the right."""
    found = nodes.name_of(node) == "cat" and nodes.arguments(node, "tensors", dim=0)
    if not found or not isinstance(found[0], list | tuple) or not isinstance(found[1], int):
        return [], 0
    parts, whole = list(found[0]), nodes.value(node)
    dim = found[1] % whole.dim() - whole.dim()

    def fits(part: Node) -> bool:
        traced = nodes.value(part)
        alike = nodes.is_float(part) and traced.dim() == whole.dim() and traced.dtype == whole.dtype
        return alike and statically_known_true(traced.shape[dim] > 0)

    return (parts if 1 < len(parts) <= _MAX_PARTS and all(map(fits, parts)) else []), dim


def _form(recipe: Recipe) -> tuple[Any, ...]:
    """What the parts of a ``join`` must share, for one piece of code to serve them all."""
    return recipes.encode(recipe)[1], *(operand.dtype for operand in traced_operands(recipe))


def recipe_of(node: Node) -> Recipe:
    """The recipe of a fused op, over graph nodes."""
    call = _torch.bound_arguments(node)
    product = [fused.PRODUCT] if node.target in (fused.scaled_mm, fused.scaled_conv) else []
    return recipes.decode([*product, *call["operands"]], call["recipe"])


def set_recipe(node: Node, recipe: Recipe) -> None:
    operands, text = emit_operands(recipe, node)
    changes = {"operands": [x for x in operands if x is not fused.PRODUCT], "recipe": text}
    node.args = tuple((_torch.bound_arguments(node) | changes).values())


def emit_pass(
    recipe: Recipe, at: Node, like: Tensor, context: Context, dtype: torch.dtype | None = None
) -> Node:
    """A ``map_rows`` whose result lies in memory as another tensor does."""
    settings = (dtype or like.dtype, nodes.memory_order(like), next(context.sites))
    return nodes.emit(at, fused.map_rows, *emit_operands(recipe, at), *settings)


def has_static_rows(recipe: Recipe) -> bool:
    """Whether the width of every operand is known, as a kernel that holds whole rows needs."""
    return all(is_concrete_int(operand.shape[-1]) for operand in traced_operands(recipe))


def traced_operands(recipe: Recipe) -> list[Tensor]:
    operands = recipes.encode(recipe)[0]
    return [nodes.value(x.node if isinstance(x, patterns.Pairs) else x) for x in operands]


def emit_operands(recipe: Recipe, before: Node) -> tuple[list[Any], str]:
    """A recipe as the two arguments of a fused op."""
    operands, text = recipes.encode(recipe)
    # The parts of a `join` must keep their common type.
    joins = recipes.has(recipe, [prims.join])

    def emit(x: Any) -> Any:
        x = patterns.as_node(x, before)
        return x if joins or not isinstance(x, Node) else _unwidened(x, before) or x

    return list(map(emit, operands)), text


def _unwidened(node: Node, at: Node) -> Node | None:
    """For a slice of a tensor that was cast to float32, the same slice of the tensor before the cast."""
    if nodes.name_of(node) in _SLICES and (base := nodes.viewed(node)) and base is node.args[0]:
        narrow = _unwidened(base, at)
        return narrow and nodes.emit(at, node.target, narrow, *node.args[1:], **node.kwargs)
    source = matcher.unwrap(node, at, may_round=False)[0] if nodes.is_float(node) else node
    return source if source is not node and nodes.value(source).dtype != nodes.value(node).dtype else None
