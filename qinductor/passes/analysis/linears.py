"""Find a graph's linear layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.layouts.weight import EFFECTIVE_WEIGHT, QuantizedWeight
from qinductor.modules import banks
from qinductor.ops import codes
from qinductor.passes.analysis import matcher, nodes
from qinductor.passes.analysis.names import layer_name
from qinductor.passes.context import Weight
from qinductor.reporting import Layer

# More than it takes to unpack and scale a weight.
_DECODING_NODES = 128


@dataclass(frozen=True)
class Linear:
    """``node = x @ W.T + bias``. If a module holds ``W``, ``path`` leads to it.

    It is then ``weight`` if it is in float, and ``stored`` if it is quantized; its parts are nodes.
    """

    node: Node
    name: str
    in_features: Any
    out_features: Any
    weight: Weight | None
    path: tuple[Node, ...]
    stored: QuantizedWeight | None = None

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        return operands(self.node)

    @property
    def x(self) -> Node:
        return self.operands[0]

    @property
    def bias(self) -> Node | None:
        return self.operands[2]

    @property
    def row_length(self) -> Any:
        """How many inputs lie side by side, and may be rotated together."""
        return self.in_features

    @property
    def sum_length(self) -> Any:
        return self.fans[0]

    @property
    def weight_rows(self) -> int:
        return int(self.out_features)

    @property
    def fans(self) -> tuple[Any, Any]:
        """How many inputs an output sums, and how many outputs an input reaches."""
        return self.in_features, self.out_features

    def for_report(self, scheme: str | None = None, reason: str | None = None, rotation: int = 1) -> Layer:
        in_features, out_features = map(nodes.static_size, (self.in_features, self.out_features))
        nbytes = self._float_bytes if scheme or not (self.stored or is_quantized(self)) else 0
        return Layer(self.name, in_features, out_features, scheme, reason, rotation, nbytes=nbytes)

    @property
    def _float_bytes(self) -> int:
        """Of the module's tensor, of which the layer may use a part."""
        matrix = self.operands[1]
        held = (
            matrix
            if self.stored
            else self.weight.placeholder
            if self.weight
            else _first_held_ancestor(matrix)
        )
        return (
            sum((_torch.hint(x.numel()) or 0) * x.dtype.itemsize for x in nodes.tensors(held)) if held else 0
        )


def operands(node: Node) -> tuple[Any, Any, Any]:
    """A call's input, matrix and bias."""
    match nodes.name_of(node):
        case "linear" if found := nodes.arguments(node, "input", "weight", bias=None):
            return found[0], found[1], found[2]
        case "matmul" if found := nodes.arguments(node, "input", "other"):
            return found[0], found[1], None
        case "addmm" if found := nodes.arguments(node, "input", "mat1", "mat2", beta=1, alpha=1):
            if found[3:] == [1, 1]:
                return found[1], found[2], found[0]
    return None, None, None


def find_linears(graph: Graph) -> Iterator[Linear]:
    for node in list(graph.nodes):
        matrix: Any = None if node.meta.get("reported") else operands(node)[1]
        traced = nodes.value(matrix)
        if not isinstance(traced, Tensor) or traced.dim() != 2:
            continue
        k_by_n = nodes.name_of(node) != "linear"
        source, path, flipped = _trace_back(matrix)
        held = is_held(source)
        if k_by_n and not (_first_held_ancestor(source) or _stored_codes(source)):
            continue  # a product of two activations
        name = name_for(source, node)
        out_features, in_features = traced.shape[::-1] if k_by_n else traced.shape
        order = (1, 0) if k_by_n != flipped else (0, 1)
        stored = stored_weight(source)
        if stored and stored.order == order:
            yield Linear(node, name, in_features, out_features, None, (*path, source), stored)
        else:
            weight = Weight(name, source, order) if held else None
            yield Linear(node, name, in_features, out_features, weight, path)


def stored_weight(node: Node) -> QuantizedWeight | None:
    """What a node decodes, if it is the weight of a module that ``quantize_`` or ``load_`` has been at."""
    if node.target is not EFFECTIVE_WEIGHT:
        return None
    parts: Any = node.args[0]
    if not all(part.op == "placeholder" or part.meta.get("is_part") for part in parts):
        return None
    return QuantizedWeight.parse(str(node.args[1]), parts)


def is_held(node: Node) -> bool:
    """Whether a node is a module's tensor. Inputs that a pass has added are static too, but have no name."""
    return node.op == "placeholder" and _torch.is_static(node) and "layer_name" in node.meta


def _trace_back(node: Node) -> tuple[Node, tuple[Node, ...], bool]:
    """Go back over casts and transposes. Returns the end, the way there, and whether it transposes."""
    path: list[Node] = []
    flipped = False
    while True:
        if not (source := matcher.passes_through(node, may_round=True)):
            if not is_transpose(node):
                return node, tuple(path), flipped
            source = node.all_input_nodes[0]
            flipped = not flipped
        path.append(node)
        node = source


def is_transpose(node: Node) -> bool:
    view, base = nodes.value(node), nodes.value(nodes.viewed(node))
    return (
        isinstance(base, Tensor)
        and view.dtype == base.dtype
        and nodes.equal(
            [*view.shape, *view.stride(), view.storage_offset()],
            [*base.shape[::-1], *base.stride()[::-1], base.storage_offset()],
        )
    )


def _first_held_ancestor(node: Node, depth: int = 4) -> Node | None:
    """The module's tensor that a computed weight is made from, to name it by."""
    if is_held(node):
        return node
    first = node.all_input_nodes[:1] if depth else []
    return _first_held_ancestor(first[0], depth - 1) if first else None


def _stored_codes(weight: Node) -> Node | None:
    """The bytes or the tensor subclass from which a weight is decoded, if it needs only what modules hold."""
    found = [weight]
    for node in found:
        if len(found) > _DECODING_NODES or (node.op == "placeholder" and not is_held(node)):
            return None
        found += [x for x in node.all_input_nodes if nodes.tensors(x) and x not in found]
    held = (node for node in found if is_held(node))
    return next(
        (
            x
            for x in held
            if nodes.value(x).dtype in (*codes.EIGHT_BIT, codes.FP4) or _torch.parts_of(nodes.value(x))
        ),
        None,
    )


def name_for(weight: Node, call: Node) -> str:
    """The name of the layer that a weight, or what is computed from one, belongs to."""
    held = _stored_codes(weight) or _first_held_ancestor(weight)
    return banks.float_name(layer_name(held, call)) if held else weight.name


def is_quantized(linear: Linear) -> bool:
    return linear.weight is None and _stored_codes(linear.operands[1]) is not None
