"""Find the passes that norm and turn the heads of q or k straight out of GEMMs."""

import operator
from dataclasses import dataclass
from functools import partial

from torch.fx import Graph, Node

from qinductor.ops import fused, prims
from qinductor.ops.recipe import Call, is_call
from qinductor.passes.analysis import nodes
from qinductor.passes.fusion.absorb import recipe_of
from qinductor.passes.fusion.columns import Columns, Product


@dataclass(frozen=True)
class Stream:
    product: Product
    view: Node
    weight: Node
    eps: float

    @property
    def columns(self) -> Columns:
        return self.product.views[self.view]


@dataclass(frozen=True)
class Heads:
    """A pass that norms the heads of q or of k, in one stream or several, and turns them."""

    node: Node
    rope: Call
    streams: list[Stream]

    @classmethod
    def at(cls, node: Node) -> "Heads | None":
        rope = recipe_of(node)
        if not is_call(rope, prims.rope, prims.rope_matrix) or nodes.value(node).dim() != 4:
            return None
        normed, *tables = rope.args
        streams = []
        for norm in normed.args if is_call(normed, prims.join) else [normed]:
            plain = is_call(norm, prims.rms_norm) and all(isinstance(x, Node) for x in (*norm.args, *tables))
            if not (product := plain and Product.behind(norm.args[0])):
                return None
            streams.append(Stream(product, norm.args[0], norm.args[1], norm.constants["eps"]))
        heads = cls(node, rope, streams)
        along_tokens = normed.constants.get("dim", heads.token_dim) == heads.token_dim
        apart = len({stream.product.node for stream in streams}) == len(streams)
        return heads if along_tokens and apart and all(map(heads.fits, streams)) else None

    @property
    def token_dim(self) -> int:
        return -2 if self.streams[0].columns.heads_first else -3

    def fits(self, stream: Stream) -> bool:
        traced, own = nodes.value(self.node), stream.columns
        tables = [(1, 1, 1, *nodes.value(table).shape)[-3:] for table in self.rope.args[1:]]
        wanted = [1, 1, own.head]
        wanted[self.token_dim] = traced.shape[self.token_dim]
        return (
            own.heads_first == self.streams[0].columns.heads_first
            and stream.product.dtype == traced.dtype
            and nodes.equal(nodes.value(stream.weight).shape, [own.head])
            and all(nodes.equal(table, wanted) for table in tables)
        )

    @property
    def joins_in_place(self) -> bool:
        """Whether the streams' GEMMs could write the result. For a batch it would take a copy."""
        return len(self.streams) == 1 or nodes.static_size(nodes.value(self.node).shape[0]) == 1

    def turns_like(self, other: "Heads") -> bool:
        return self.rope.prim is other.rope.prim and nodes.same_values(
            self.rope.args[1:], other.rope.args[1:]
        )

    def by_stream(self, table: Node, at: Node) -> list[Node]:
        """The table without a dimension for heads, and cut into the tokens of each stream."""
        emit = partial(nodes.emit, at)
        table = emit("select", nodes.emit_with_rank(at, table, 4), -5 - self.token_dim, 0)
        if len(self.streams) == 1:
            return [table]
        tokens = [(stream.product.x, nodes.value(stream.product.x).shape[1]) for stream in self.streams]
        parts = emit("split", table, [n if isinstance(n, int) else emit("size", x, 1) for x, n in tokens], 1)
        return [emit(operator.getitem, parts, index) for index in range(len(self.streams))]


def grouped_by_products(graph: Graph) -> list[list[Heads]]:
    """The passes that read the same GEMMs."""
    groups: dict[tuple[Node, ...], list[Heads]] = {}
    for heads in filter(None, map(Heads.at, graph.find_nodes(op="call_function", target=fused.map_rows))):
        groups.setdefault(tuple(stream.product.node for stream in heads.streams), []).append(heads)
    return list(groups.values())
