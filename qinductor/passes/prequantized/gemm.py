"""Put ``scaled_mm`` in the place of a product with 8-bit weights and the scaling around it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qinductor import _torch, hardware
from qinductor.ops import codes, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call
from qinductor.options import skip_reason
from qinductor.passes.analysis import effects, linears, nodes
from qinductor.passes.context import Context
from qinductor.passes.quantize.eligibility import Declined
from qinductor.reporting import Intended, Layer


@dataclass(frozen=True)
class _Product:
    """``end = x @ w.T * rows * columns + bias``. ``call`` multiplies, and each scale is a list."""

    call: Node
    end: Node
    x: Node
    w: Node
    transposed: bool = True  # whether `w` is [K, N]
    rows: tuple[Node, ...] = ()
    columns: tuple[Node, ...] = ()
    bias: Node | None = None
    fast_accum: bool = False
    taken: tuple[Node, ...] = ()

    @property
    def shape(self) -> tuple[Any, Any]:
        n, k = nodes.value(self.w).shape[:: -1 if self.transposed else 1]
        return n, k


def recognise_products(graph: Graph, context: Context) -> None:
    for node in list(graph.nodes):
        product = _of_codes(node, context) or _of_decoded_weights(node)
        if product is None:
            continue
        n, k = map(nodes.static_size, product.shape)
        layer = Layer(linears.name_for(product.w, node), k, n)
        try:
            site = _rewrite(_checked(_with_rescaling(product), layer, context), context)
        except Declined as declined:
            node.meta["reported"] = True
            context.layers.append(
                (
                    replace(
                        layer, reason=Intended(f"quantized by the model, and left as written: {declined}")
                    ),
                    None,
                )
            )
        else:
            scheme = "int8" if nodes.value(product.w).dtype == torch.int8 else "fp8"
            nbytes = n * k * nodes.value(product.end).dtype.itemsize
            context.layers.append((replace(layer, scheme=scheme, nbytes=nbytes), site))
            context.fusions["recognised gemm"] += 1
            context.was_quantized = True


def _is_codes(node: Any) -> bool:
    traced = nodes.value(node)
    return isinstance(traced, Tensor) and traced.dtype in codes.EIGHT_BIT and not _torch.is_subclass(traced)


def _of_codes(node: Node, context: Context) -> _Product | None:
    """A library's product of two matrices of codes."""
    op = _torch.describe_op(node.target)
    found, fast_accum = None, context.options.fast_accum
    if nodes.name_of(node) == "_int_mm" and (found := nodes.arguments(node, "input", "mat2")):
        return _Product(node, node, *found) if all(map(_is_codes, found)) else None
    if nodes.name_of(node) == "_scaled_mm":
        optional = {"bias": None, "scale_result": None, "out_dtype": None, "use_fast_accum": False}
        found = nodes.arguments(node, "input", "mat2", "scale_a", "scale_b", **optional)
        fast_accum = bool(found and found[-1])
    elif (op.namespace, op.name) == ("sdnq", "scaled_mm"):
        found = nodes.arguments(node, "a", "b", "scale_a", "scale_b", bias=None, out_dtype=None)
    if not found or not all(map(_is_codes, found[:2])):
        return None
    x, w, rows, columns, bias = found[:5]
    return _Product(node, node, x, w, True, (rows,), (columns,), bias, fast_accum)


def _of_decoded_weights(node: Node) -> _Product | None:
    """A float product whose weight, and perhaps whose input too, was codes a moment ago."""
    x, matrix, bias = linears.operands(node)
    if not (nodes.is_float(x) and nodes.is_float(matrix) and nodes.value(matrix).dim() == 2):
        return None
    weight = _decoded(matrix, node, transposed=nodes.name_of(node) != "linear")
    if weight is None:
        return None
    w, transposed, columns, taken = weight
    product = _Product(node, node, x, w, transposed, (), columns, bias, taken=taken)
    match _decoded(x, node, transposed=False):
        case (values, False, rows, more) if nodes.value(values).dtype == nodes.value(w).dtype:
            return replace(product, x=values, rows=rows, taken=taken + more)
    return product


def _decoded(
    node: Node, at: Node, *, transposed: bool
) -> tuple[Node, bool, tuple[Node, ...], tuple[Node, ...]] | None:
    """The codes behind a matrix, whether they are transposed, the factors of its rows, and the way there."""
    factors: list[Node] = []
    taken: list[Node] = []
    while not _is_codes(node):
        if not (nodes.is_float(node) and node.all_input_nodes and effects.same_segment(node, at)):
            return None
        taken.append(node)
        if nodes.is_cast(node) or (
            nodes.is_reshape(node) and nodes.same_shape(node, node.all_input_nodes[0])
        ):
            node = node.all_input_nodes[0]
        elif linears.is_transpose(node):
            node, transposed = node.all_input_nodes[0], not transposed
        else:
            is_factor = _is_per_column if transposed else _is_per_row
            pairs = (
                (a, b)
                for a, b in _both_orders(node, "mul")
                if nodes.same_shape(a, node) and is_factor(b, node)
            )
            if (pair := next(pairs, None)) is None:
                return None
            node = pair[0]
            factors.append(pair[1])
    return node, transposed, tuple(factors), tuple(taken)


def _both_orders(node: Node, name: str) -> list[tuple[Node, Node]]:
    """The operands of a sum or product, the second as it was before any explicit broadcast."""
    found = nodes.name_of(node) == name and nodes.arguments(node, "input", "other")
    if not found or not all(isinstance(nodes.value(x), Tensor) for x in found):
        return []
    return [(found[0], _unexpanded(found[1])), (found[1], _unexpanded(found[0]))]


def _unexpanded(node: Node) -> Node:
    return node.all_input_nodes[0] if nodes.name_of(node) in ("expand", "expand_as") else node


def _is_scalar(node: Node) -> bool:
    return nodes.equal([nodes.value(node).numel()], [1])


def _is_factor(factor: Node, of: Node, count: Any, width: Any) -> bool:
    if not nodes.is_float(factor) or nodes.value(factor).device != nodes.value(of).device:
        return False
    traced = nodes.value(factor)
    return _is_scalar(factor) or nodes.equal([traced.numel(), *traced.shape[-1:]], [count, width])


def _is_per_row(factor: Node, of: Node) -> bool:
    return _is_factor(factor, of, nodes.count_rows(of), 1)


def _is_per_column(factor: Node, of: Node) -> bool:
    width = nodes.value(of).shape[-1]
    return _is_factor(factor, of, width, width)


def _is_bias(bias: Node, of: Node) -> bool:
    return _is_per_column(bias, of) and nodes.equal(nodes.value(bias).shape[-1:], nodes.value(of).shape[-1:])


def _with_rescaling(product: _Product) -> _Product:
    """The product with the scales, bias, casts and reshapes that follow it, but no final widening."""
    best = product
    while len(users := list(nodes.readers(product.end))) == 1 and (grown := _follow(product, users[0])):
        widens = nodes.value(grown.end).dtype.itemsize > nodes.value(best.end).dtype.itemsize
        scales = (grown.rows, grown.columns, grown.bias) != (best.rows, best.columns, best.bias)
        product = replace(grown, taken=(*product.taken, *grown.taken, product.end))
        best = product if scales or not widens else best
    return best


def _follow(product: _Product, user: Node) -> _Product | None:
    end = product.end
    is_sums = nodes.is_float(user) or nodes.is_reshape(user)
    if not is_sums or not effects.same_segment(user, end) or nodes.needs_gradient(user):
        return None
    before, after = nodes.value(end), nodes.value(user)
    if not nodes.equal([before.numel(), *before.shape[-1:]], [after.numel(), *after.shape[-1:]]):
        return None
    grown = replace(product, end=user, taken=())
    if (nodes.is_cast(user) or nodes.is_reshape(user)) and user.all_input_nodes[0] is end:
        return grown
    if product.bias is not None:
        return None
    for this, other in _both_orders(user, "add"):
        if this is end is not other and _is_bias(other, user):
            return replace(grown, bias=other)
    for this, other in _both_orders(user, "mul"):
        if this is end is not other:
            outer = next(iter(_both_orders(other, "mul")), (other,))
            return _scaled(grown, [other]) or _scaled(replace(grown, taken=(other,)), outer)
    return None


def _scaled(product: _Product, factors: Sequence[Node]) -> _Product | None:
    for factor in factors:
        if _is_per_column(factor, product.end):
            product = replace(product, columns=(*product.columns, factor))
        elif _is_per_row(factor, product.end) and _is_codes(product.x):
            product = replace(product, rows=(*product.rows, factor))
        else:
            return None
    return product


def _checked(product: _Product, layer: Layer, context: Context) -> _Product:
    end, dtype = product.end, nodes.value(product.w).dtype
    target = hardware.target_of(nodes.value(end).device)
    if why := context.exemptions.get(layer.name):
        raise Declined(why)
    if context.options.own_skips and (glob := context.options.skipped_by(layer.name)):
        raise Declined(skip_reason(glob))
    if not nodes.is_float(end):
        raise Declined("its sums are not simply scaled by rows and columns")
    if nodes.needs_gradient(end):
        raise Declined("gradients are enabled")
    if min(layer.in_features, layer.out_features) < 1:
        raise Declined("the weight's size is dynamic or zero")
    if dtype not in (torch.int8, target.fp8) or (
        _is_codes(product.x) and nodes.value(product.x).dtype != dtype
    ):
        raise Declined(f"no kernel multiplies {nodes.value(product.x).dtype} by {dtype} on {target.name}")
    if product.bias is not None and not _is_bias(product.bias, end):
        raise Declined("its bias is not a vector")
    n = layer.out_features
    by_rows = all(_is_factor(x, end, nodes.count_rows(end), 1) for x in product.rows)
    if not by_rows or not all(_is_factor(x, end, n, n) or _is_factor(x, end, n, 1) for x in product.columns):
        raise Declined("its scales are not by row and column")
    return product


def _rewrite(product: _Product, context: Context) -> int:
    end, (n, k) = product.end, product.shape
    traced, start = nodes.value(end), end.prev
    emit = partial(nodes.emit, end)
    *x_way, x = _copies(product.x, end)
    *w_way, w = (copy for copy in _copies(product.w, end) if nodes.same_shape(copy, product.w))
    w = emit("t", w) if product.transposed else w
    x = _reshaped(end, x, [*traced.shape[:-1], k])
    weight_only = not _is_codes(x)

    def combined(factors: tuple[Node, ...], shape: list[Any], spread: Callable[[Node], Node]) -> Node | None:
        vectors = [
            spread(emit("reshape", factor, [])) if _is_scalar(factor) else _reshaped(end, factor, shape)
            for factor in factors or ([] if weight_only else [emit("new_ones", x, [], dtype=torch.float32)])
        ]
        return (
            reduce(partial(emit, operator.mul), (emit("float", vector) for vector in vectors))
            if vectors
            else None
        )

    rows = combined(
        product.rows, [*traced.shape[:-1], 1], lambda one: emit("expand_as", one, emit("narrow", x, -1, 0, 1))
    )
    columns = combined(product.columns, [n], lambda one: emit("expand", one, int(n)))
    bias = product.bias and _reshaped(end, product.bias, [n])
    if weight_only:
        # Under autocast, the product's type is not its input's.
        x = emit("to", x, nodes.value(product.call).dtype)
    (_, *operands), text = recipes.encode(Call(prims.rescale, (fused.PRODUCT, rows, columns, bias)))
    site = next(context.sites)
    effects.substitute(
        end, emit(fused.scaled_mm, x, w, operands, text, traced.dtype, product.fast_accum, site)
    )
    nodes.erase_unused([end, *product.taken, *x_way, *w_way, *nodes.between(start, end)])
    return site


def _copies(node: Node, at: Node) -> list[Node]:
    """A node and the earlier ones that hold the same values in the same order."""
    is_copy = nodes.is_reshape(node) and effects.same_segment(node, at)
    return [node, *_copies(node.all_input_nodes[0], at)] if is_copy else [node]


def _reshaped(at: Node, node: Node, shape: list[Any]) -> Node:
    if (reshaped := nodes.emit_reshape(at, node, shape)) is None:
        raise Declined("too many of its sizes are dynamic")
    return reshaped
