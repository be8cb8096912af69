"""Find which columns of a GEMM's output each reader sees, and give some of them to another op."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from qinductor import _torch
from qinductor.ops import block_ops, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion.absorb import recipe_of

_VIEWS = {"narrow", "getitem", "split", "chunk", "unbind", "unflatten", "reshape", "view", "rearrange"}
_VIEWS |= {"permute", "transpose", "flatten", "to"}


@dataclass(frozen=True)
class Columns:
    """A range of a product's columns, perhaps split into heads, which then may come before the tokens."""

    start: int
    width: int
    head: int = 0
    heads_first: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.width

    def within(self, start: int, stop: int) -> bool:
        return start <= self.start and self.stop <= stop

    def calls(self, first: int) -> Iterator[tuple[Any, ...]]:
        """The methods that take them from a tensor that begins at column ``first``."""
        yield "narrow", -1, self.start - first, self.width
        if self.head:
            yield "unflatten", -1, (-1, self.head)
        if self.heads_first:
            yield "transpose", -2, -3

    def emit(self, at: Node, source: Node, first: int) -> Node:
        for method, *arguments in self.calls(first):
            source = nodes.emit(at, method, source, *arguments)
        return source


@dataclass(frozen=True)
class Product:
    """A ``scaled_mm`` of codes that are scaled by row, and the operands of its ``rescale``."""

    node: Node
    recipe: Call
    x: Node
    x_scales: Node
    w: Node
    w_scales: Node
    bias: Node | None
    dtype: Any
    fast_accum: bool
    site: int

    @classmethod
    def at(cls, node: Node) -> "Product | None":
        if node.target is not fused.scaled_mm:
            return None
        call, recipe = _torch.bound_arguments(node), recipe_of(node)
        x, w = call["x"], call["w"]
        if nodes.is_float(x) or call["w_blocks"] or call["packing"]:
            return None
        x_scales, w_scales, bias = recipes.rescale_operands(recipe)
        columns, rows = nodes.value(w).shape[:1], [*nodes.value(x).shape[:-1], 1]
        shapes = ((x_scales, rows), (w_scales, columns), (bias or w_scales, columns))
        fits = all(operand and nodes.equal(nodes.value(operand).shape, shape) for operand, shape in shapes)
        settings = {name: call[name] for name in ("dtype", "fast_accum", "site")}
        return cls(node, recipe, x, x_scales, w, w_scales, bias, **settings) if fits else None

    @classmethod
    def behind(cls, view: Node) -> "Product | None":
        """The product of which a node is one of the ``views``, if at most ``low_rank`` follows it."""
        node = view
        while nodes.name_of(node) in _VIEWS and node.args and isinstance(node.args[0], Node):
            node = node.args[0]
        product = cls.at(node)
        is_linear = product and product.recipe.prim in (prims.rescale, prims.low_rank)
        return product if product and is_linear and view in product.views else None

    @property
    def is_plain(self) -> bool:
        return self.recipe.prim is prims.rescale

    @property
    def width(self) -> int:
        return int(nodes.value(self.w).shape[0])

    @cached_property
    def views(self) -> dict[Node, Columns]:
        """The views whose values are read. Empty if any is written, or is not a range of columns."""
        whole = nodes.value(self.node)
        with _torch.tracing(whole):
            whole = whole.new_empty(whole.shape)
            found = {node: columns_of(traced, whole) for node, traced in _read_views(self.node, whole)}
        sound = all(found.values()) and not any(map(effects.may_be_written, found))
        return {node: columns for node, columns in found.items() if columns and sound}

    def readers_of(self, wanted: Columns) -> list[Node]:
        """The nodes that read any of some columns, once for each view."""
        overlapping = (
            x for x, own in self.views.items() if own.start < wanted.stop and wanted.start < own.stop
        )
        return [reader for view in overlapping for reader in value_readers(view)]

    def splits_at(self, start: int, stop: int) -> bool:
        if not self.is_plain and (start % prims.LOW_RANK_STEP or stop % prims.LOW_RANK_STEP):
            return False
        ranges = ((0, start), (start, stop), (stop, self.width))
        whole = all(any(columns.within(*range_) for range_ in ranges) for columns in self.views.values())
        # What is left must be aligned, as attention kernels and TMA need.
        return whole and stop <= self.width and start % 16 == 0 and (stop % 16 == 0 or stop == self.width)

    def weights(self, at: Node, start: int, stop: int) -> list[Node | None]:
        """The codes, scales and bias of some columns."""
        return [part and _emit_rows(at, part, start, stop) for part in (self.w, self.w_scales, self.bias)]

    def keep_all_but(
        self, start: int, stop: int, at: Node, x: tuple[Node, Node], site: int, context: Context
    ) -> None:
        """Give the columns on either side of a range GEMMs of their own. Its layers now run at ``site``."""
        sites = {start: site}
        for first, last in ((0, start), (stop, self.width)):
            views = {node: columns for node, columns in self.views.items() if columns.within(first, last)}
            if views:
                sites[first] = next(context.sites)
                gemm = self._emit(at, x[0], *self._part(at, x[1], first, last), sites[first])
                for node, columns in views.items():
                    redirect(node, columns.emit(at, gemm, first))
        move_layers(self.site, sites, context)

    def hand_over(self, start: int, stop: int, steps: Callable[[Call], Call], context: Context) -> Node:
        """Give a range of columns a GEMM with further ``steps``. The caller points their readers at it."""
        at, site = self.node, next(context.sites)
        w, recipe = self._part(at, self.x_scales, start, stop)
        recipe = steps(recipe)
        nodes.hoist(recipes.encode(recipe)[0][1:], at)
        gemm = self._emit(at, self.x, w, recipe, site)
        self.keep_all_but(start, stop, at, (self.x, self.x_scales), site, context)
        return gemm

    def _part(self, at: Node, x_scales: Node, start: int, stop: int) -> tuple[Any, Call]:
        """The codes and the recipe of some columns."""
        w, *rest = self.weights(at, start, stop)
        recipe = block_ops.rescaled(x_scales, *rest)
        if self.is_plain:
            return w, recipe
        _, down, up = self.recipe.args
        starts = tuple(column - start for column in self.recipe.constants["starts"])
        up = nodes.emit(at, "narrow", up, 0, start, stop - start)
        return w, Call(prims.low_rank, (recipe, down, up), {**self.recipe.constants, "starts": starts})

    def _emit(self, at: Node, x: Node, w: Node, recipe: Call, site: int) -> Node:
        (_, *operands), text = recipes.encode(recipe)
        return nodes.emit(at, fused.scaled_mm, x, w, operands, text, self.dtype, self.fast_accum, site)

    def erase(self) -> None:
        """With its views and its codes, once nothing reads them."""
        nodes.erase_unused(_with_views(self.node))
        nodes.erase_with_inputs([self.x, self.x_scales, self.w, self.w_scales])


def _emit_rows(at: Node, whole: Node, start: int, stop: int) -> Node:
    """Of a stack, they are taken from its parts, so that the others need not be joined."""
    if stop - start == len(nodes.value(whole)):
        return whole
    if whole.target is not fused.stack:
        return nodes.emit(at, "narrow", whole, 0, start, stop - start)
    parts: Any = whole.args[0]
    limits = pairwise(accumulate((len(nodes.value(part)) for part in parts), initial=0))
    own = [
        _emit_rows(at, part, max(start - first, 0), min(stop, last) - first)
        for part, (first, last) in zip(parts, limits, strict=True)
        if first < stop and start < last
    ]
    return nodes.emit_stack(at, own)


def move_layers(old: int, sites: Mapping[int, int], context: Context) -> None:
    """Give each layer of a shared GEMM the site of the range in which it begins."""
    column = 0
    for row, (layer, site) in enumerate(context.layers):
        if site == old:
            start = max((first for first in sites if first <= column), default=min(sites))
            context.layers[row] = layer, sites[start]
            column += layer.out_features


def value_readers(view: Node) -> list[Node]:
    """The users that read a view's values, and are no views themselves."""
    return [user for user in nodes.readers(view) if not _is_view(user, view) and _is_needed(user)]


def _is_needed(node: Node) -> bool:
    """A fusion leaves a primitive behind if its size is read. Inductor drops it."""
    return node.op == "output" or effects.has_effect(node) or any(nodes.readers(node))


def redirect(view: Node, new: Node) -> None:
    """Have the ``value_readers`` of a view read another node. They come after it."""
    if effects.strides_matter(view):
        new = nodes.emit_like(new.next, new, nodes.value(view))
    for reader in value_readers(view):
        reader.replace_input_with(view, new)


def _is_view(node: Node, of: Node) -> bool:
    if nodes.name_of(node) not in _VIEWS or not node.args or node.args[0] is not of:
        return False
    alike = all(x.dtype == nodes.tensors(of)[0].dtype for x in nodes.tensors(node))
    return alike and not any(nodes.tensors(other) for other in node.all_input_nodes[1:])


def _with_views(node: Node) -> Iterator[Node]:
    yield node
    for user in node.users:
        if _is_view(user, node):
            yield from _with_views(user)


def _read_views(node: Node, traced: Any) -> Iterator[tuple[Node, Any]]:
    """The views are traced again: those behind a shared GEMM still show the strides of their own layer."""
    if value_readers(node):
        yield node, traced
    for user in node.users:
        if _is_view(user, node):
            function: Any = getattr(Tensor, user.target) if isinstance(user.target, str) else user.target
            (_, *args), kwargs = map_arg((user.args, user.kwargs), nodes.value)
            yield from _read_views(user, function(traced, *args, **kwargs))


def columns_of(view: Any, whole: Tensor) -> Columns | None:
    """The columns that a view shows, of a tensor that begins its memory."""
    is_view = isinstance(view, Tensor) and view.untyped_storage() is whole.untyped_storage()
    if not is_view or not view.dim():
        return None
    start, *sizes = map(nodes.static_size, (view.storage_offset(), 1, 1, *view.shape))
    forms = [Columns(start, sizes[-1])]
    if view.dim() == whole.dim() + 1 > 2:
        forms = [Columns(start, sizes[-1] * sizes[-2 - first], sizes[-1], first) for first in (False, True)]
    for form in (
        form for form in forms if min(form.width, sizes[-1]) > 0 and form.within(0, int(whole.shape[-1]))
    ):
        taken = whole
        for method, *arguments in form.calls(0):
            taken = getattr(taken, method)(*arguments)
        if nodes.equal(taken.shape, view.shape) and nodes.equal(_steps(taken), _steps(view)):
            return form
    return None


def _steps(x: Tensor) -> list[Any]:
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if nodes.static_size(size) != 1]
