"""Find a graph's convolutions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, Node

from qinductor.layouts.weight import filter_order
from qinductor.ops.window import Window
from qinductor.passes.analysis import matcher, nodes
from qinductor.passes.analysis.linears import Linear, is_held, name_for, stored_weight
from qinductor.passes.context import Weight
from qinductor.reporting import Layer

_PLAIN = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
_SIGNATURES = {
    f"{name}{dims}d": signature
    for name, signature in (("conv", _PLAIN), ("conv_transpose", _TRANSPOSED))
    for dims in (1, 2, 3)
}


@dataclass(frozen=True)
class Convolution(Linear):
    """A linear layer on each window of pixels. Its features are channels."""

    window: Window | None = None  # None if a part of it is dynamic

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        given = _arguments(self.node)
        return given["input"], given["weight"], given["bias"]

    @property
    def is_transposed(self) -> bool:
        return "transpose" in nodes.name_of(self.node)

    @property
    def taps(self) -> tuple[Any, ...]:
        return tuple(nodes.value(self.operands[1]).shape[2:])

    @property
    def row_length(self) -> Any:
        return self.in_features // nodes.value(_arguments(self.node)["groups"])

    @property
    def fans(self) -> tuple[Any, Any]:
        groups, taps = nodes.value(_arguments(self.node)["groups"]), math.prod(self.taps)
        return self.in_features // groups * taps, self.out_features // groups * taps

    def for_report(self, scheme: str | None = None, reason: str | None = None, rotation: int = 1) -> Layer:
        taps = tuple(map(nodes.static_size, self.taps))
        kind = f"{'transposed ' * self.is_transposed}conv {'x'.join(map(str, taps))}"
        return replace(super().for_report(scheme, reason, rotation), kind=kind, taps=taps)


def find_convolutions(graph: Graph) -> Iterator[Convolution]:
    for node in list(graph.nodes):
        if not (given := _arguments(node)):
            continue
        path = [given["weight"]]
        while earlier := matcher.passes_through(path[-1], may_round=True):
            path.append(earlier)
        source = path[-1]
        name, stored, dims = name_for(source, node), stored_weight(source), nodes.value(source).dim() - 2
        weight = Weight(name, source, filter_order(dims)) if is_held(source) else None
        inputs, outputs = (nodes.value(x).shape[-dims - 1] for x in (given["input"], node))
        yield Convolution(node, name, inputs, outputs, weight, tuple(path), stored, _window(given))


def _arguments(node: Node) -> dict[str, Any]:
    signature = _SIGNATURES.get(nodes.name_of(node))
    found = signature and nodes.arguments(node, "input", "weight", bias=None, **signature)
    return dict(zip(("input", "weight", "bias", *(signature or ())), found, strict=True)) if found else {}


def _window(given: dict[str, Any]) -> Window | None:
    taps = tuple(map(matcher.constant, nodes.value(given["weight"]).shape[2:]))

    def for_each_dim(argument: Any) -> tuple[Any, ...]:
        values = tuple(map(matcher.constant, argument if isinstance(argument, list | tuple) else [argument]))
        return values * len(taps) if len(values) == 1 else values

    same = given["padding"] == "same"
    zeros = for_each_dim(0 if isinstance(given["padding"], str) else given["padding"])
    stride, dilation = for_each_dim(given["stride"]), for_each_dim(given["dilation"])
    groups = matcher.constant(given["groups"])
    if None in (*taps, *stride, *dilation, *zeros, groups):
        return None
    if not same:
        return Window(taps, stride, dilation, zeros, zeros, groups)
    reaches = [apart * (count - 1) for count, apart in zip(taps, dilation, strict=True)]
    before, after = tuple(reach // 2 for reach in reaches), tuple(-(-reach // 2) for reach in reaches)
    return Window(taps, stride, dilation, before, after, groups)
