"""A row in the report for each matrix that the model multiplies by, and that no pass takes as a layer."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from qinductor import _torch, reporting
from qinductor.ops import codes
from qinductor.options import CONV_IS_OFF, SCHEME_IS_NONE
from qinductor.passes.analysis import calls, effects, linears, nodes
from qinductor.passes.analysis.convolutions import Convolution, find_convolutions
from qinductor.passes.analysis.linears import Linear
from qinductor.passes.analysis.names import layer_name
from qinductor.passes.context import Context
from qinductor.passes.quantize.exemptions import named_matrices
from qinductor.reporting import Layer

_UNTRACED = "it runs outside the graphs, since Dynamo does not trace {}"
_UNSEEN = "in no graph of the first call: it was not used, or Dynamo left the code that uses it uncompiled"
# Among the names of ATen's operators.
_PRODUCTS = re.compile(
    r"(^|_)(add|addb|badd|b)?m[mv](_|$)|matmul|(^|_|bi|tri)linear$|conv(olution|_|\dd)|einsum|dot$|kron"
    r"|rnn|lstm|gru|cdist|euclidean_dist|multi_head_attention|transformer_encoder"
)


def find_other_matrices(graph: Graph, context: Context) -> list[Layer]:
    """A linear layer on a matrix of a bank is marked as reported, since the bank has one row for all."""
    layers: dict[Node, Linear] = {
        x.node: x for x in (*linears.find_linears(graph), *find_convolutions(graph))
    }
    own = {layer.weight.placeholder for layer in layers.values() if layer.weight}
    flow, rows = _Flow(), []
    uses: dict[Node, Node] = {}
    for node in graph.nodes:
        used: Sequence[Node] = ()
        if layer := layers.get(node):
            behind = flow.weights_in([layer.operands[1]])
            used = _not_in_row_of(layer, behind)
            if isinstance(layer, Convolution) and behind and not (layer.stored or context.options.conv):
                rows.append(layer.for_report(reason=CONV_IS_OFF))
            flow.multiplied(node, layer.x, layer.operands[1])
        elif node.meta.get("reported") or not _multiplies(node):
            flow.follow(node)
        else:
            # Other people's code may not multiply at all, which is no cause for a second row.
            used = [x for x in flow.weights_in(node.all_input_nodes) if nodes.name_of(node) or x not in own]
            flow.multiplied(node, *node.all_input_nodes)
        uses |= {matrix: node for matrix in used if matrix not in uses}
    return [*rows, *(_row(matrix, call, context) for matrix, call in uses.items()), *_untraced_rows(context)]


class _Flow:
    """Which of the modules' matrices each node's values come from, until they meet the model's input."""

    def __init__(self) -> None:
        self._origins: dict[Node, list[Node]] = {}
        self._activations: set[Node] = set()
        self._looked_up: set[Node] = (
            set()
        )  # rows of a table, which are more often multiplied than multiplied by

    def weights_in(self, operands: Sequence[Node]) -> list[Node]:
        whole = [x for x in operands if x in self._origins and x not in self._looked_up]
        return list(dict.fromkeys(matrix for x in whole or operands for matrix in self._origins.get(x, ())))

    def multiplied(self, node: Node, *operands: Node) -> None:
        """A product of two weights is a weight, unless it is a layer's output."""
        meets_input = self._activations.intersection(operands) or self._looked_up.intersection(operands)
        if meets_input or nodes.name_of(node) == "linear":
            self._activations.add(node)
        elif origins := self.weights_in(operands[:1]):
            self._origins[node] = origins

    def follow(self, node: Node) -> None:
        inputs = node.all_input_nodes
        if _is_matrix(node):
            self._origins[node] = [node]
        elif not any(x.is_floating_point() for x in nodes.tensors(node)):
            return
        elif self._activations.intersection(inputs) or (
            node.op == "placeholder" and not linears.is_held(node)
        ):
            self._activations.add(node)
        elif origins := self.weights_in(inputs):
            self._origins[node] = origins
            if self._looked_up.intersection(inputs) or _looks_up(node, origins):
                self._looked_up.add(node)


def _looks_up(node: Node, origins: Sequence[Node]) -> bool:
    indexed = any(not x.is_floating_point() for given in node.all_input_nodes for x in nodes.tensors(given))
    return indexed and all(nodes.value(matrix).dim() == 2 for matrix in origins)


def _is_matrix(node: Node) -> bool:
    """A float tensor of a module, or a stored weight. One that the graph writes, as a cache, is no weight."""
    if linears.stored_weight(node):
        return True
    traced = nodes.value(node)
    if not (linears.is_held(node) and isinstance(traced, Tensor) and traced.is_floating_point()):
        return False
    is_codes = any(
        x.dtype in (*codes.EIGHT_BIT, codes.FP4) for x in (traced, *_torch.parts_of(traced).values())
    )
    long_dims = sum(not nodes.equal([size], [1]) for size in traced.shape)
    return (
        not is_codes and long_dims > 1 and (node.meta["is_parameter"] or not effects.is_surely_written(node))
    )


def _multiplies(node: Node) -> bool:
    """Other people's code counts, unless it gives nothing that could be a product."""
    if node.op in ("placeholder", "output") or nodes.name_of(node) == "scaled_dot_product_attention":
        return False
    if nodes.name_of(node) == "mul":
        return any(nodes.name_of(user) == "sum" for user in node.users)
    if calls.is_unknown(node):
        is_nested = isinstance(node.target, _torch.HigherOrderOperator)
        is_torchs = bool(nodes.name_of(node))
        is_product = _PRODUCTS.search(nodes.name_of(node)) if is_torchs else nodes.tensors(node)
        return is_nested or bool(is_product)
    names = (name.partition("::") for name in calls.operators(node))
    return any(_PRODUCTS.search(name) if space == "aten" else space != "prims" for space, _, name in names)


def _not_in_row_of(layer: Linear, behind: Sequence[Node]) -> Sequence[Node]:
    """A layer's own row tells of the weight that it is named after."""
    if layer.weight or layer.stored or linears.is_quantized(layer):
        return ()
    if not isinstance(layer, Convolution) and any(nodes.value(matrix).dim() > 2 for matrix in behind):
        layer.node.meta["reported"] = True
        return behind
    return [x for x in behind if x.meta.get("is_parameter") and layer_name(x, layer.node) != layer.name]


def _row(matrix: Node, call: Node, context: Context) -> Layer:
    traced, stored = nodes.value(matrix), linears.stored_weight(matrix)
    called = str(getattr(call.target, "__name__", call.target))
    row = _sized(linears.name_for(matrix, call), traced, convolves="conv" in called)
    what = "as a linear layer" if traced.dim() == 2 else f"with a weight of {traced.dim()} dimensions"
    reason = f"used by {called}, which is not matched {what}"
    if traced.dim() == 2 and linears.operands(call)[1] is not None and called == "linear":
        reason = "the weight of a linear layer is computed from it, or it is that layer's input"
    if stored:
        return replace(row, scheme=stored.layout.name, reason=f"decoded for each call: {reason}")
    return replace(row, reason=_why_float(row, context) or reason)


def _sized(name: str, weight: Tensor, *, convolves: bool = False) -> Layer:
    sizes: list[Any] = list(map(_torch.hint, weight.shape))
    nbytes = math.prod(sizes) * weight.dtype.itemsize
    if convolves and len(sizes) > 2:
        kind = f"conv {'x'.join(map(str, sizes[2:]))}"
        return Layer(name, sizes[1], sizes[0], kind=kind, nbytes=nbytes, taps=tuple(sizes[2:]))
    kind = "linear" if len(sizes) == 2 else f"bank of {math.prod(sizes[:-2])}"
    return Layer(name, sizes[-1], sizes[-2], kind=kind, nbytes=nbytes)


def _why_float(row: Layer, context: Context) -> str | None:
    """The user's own reason, if there is one."""
    if context.options.scheme == "none":
        return SCHEME_IS_NONE
    return context.why_float(row.name)


def _untraced_rows(context: Context) -> Iterator[Layer]:
    """For recurrent layers and the like. The first graph of the model tells of them."""
    model = context.call.model
    if model is None or context.is_whole_call:
        return
    untraced = {
        x: outer for outer in model.modules() if _torch.is_never_traced(outer) for x in outer.modules()
    }
    told = {(layer.name, layer.nbytes) for layer in reporting.current().layers}
    for row, module, _ in _float_matrices(model) if untraced else ():
        if module in untraced and (row.name, row.nbytes) not in told:
            reason = vars(module).get("kept_in_float") or _why_float(row, context)
            yield replace(row, reason=reason or _UNTRACED.format(type(untraced[module]).__name__))


def rows_outside_graphs(model: nn.Module) -> dict[int, Layer]:
    """The row that each weight gets if no graph is given it, by the weight's identity.

    A hook may put another tensor in a weight's place for the length of a call, so its layer is left out.
    """
    found = _float_matrices(model)
    return {id(x): replace(row, reason=_UNSEEN) for row, module, x in found if not _torch.is_hooked(module)}


def _float_matrices(model: nn.Module) -> Iterator[tuple[Layer, nn.Module, Tensor]]:
    for name, module, _, weight in named_matrices(model):
        is_weight = isinstance(weight, nn.Parameter) and sum(size > 1 for size in weight.shape) > 1
        if (
            is_weight
            and weight.dtype in (*nodes.FLOATS, torch.float64)
            and not hasattr(module, "num_embeddings")
        ):
            yield _sized(name, weight, convolves=hasattr(module, "kernel_size")), module, weight
