"""Make static the widths that ``dynamic=True`` leaves open but that no model varies."""

from typing import Any

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import guard_int

from qinductor.passes.analysis import nodes


def specialize_widths(graph: Graph) -> None:
    """Make a dynamic width static once it has been added to, or multiplied by, rows of a known width.

    Under ``dynamic=True``, FLUX.2's modulation is ``s`` wide and a third of it ``(s + 2) // 3``. torch notes
    that this equals 3072 but cannot solve for ``s``, and no pattern matches a width that it does not know.
    """
    sizes = map(nodes.value, graph.find_nodes(op="placeholder"))
    symbols = {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}
    for node in (node for node in graph.nodes if symbols and nodes.name_of(node) in ("add", "mul")):
        widths: list[Any] = [
            x.shape[-1] for arg in node.all_input_nodes for x in nodes.tensors(arg) if x.dim()
        ]
        known = max(map(nodes.static_size, widths), default=0)
        for width in (width.node.expr for width in widths if known > 1 and isinstance(width, torch.SymInt)):
            symbol = next(iter(width.free_symbols), None)
            if len(width.free_symbols) == 1 and symbol in symbols:
                # A width such as `min(s, 64)` is the same for many `s`, which must not each get a graph.
                is_capped = width.subs(symbol, 2 * symbols[symbol].node.hint) <= known
                if not is_capped:
                    guard_int(symbols[symbol])


def specialize_cuts(graph: Graph) -> None:
    """Make the sizes static that cut a norm's features, as the width of a RoPE's table may."""
    for norm in (node for node in graph.nodes if nodes.name_of(node) in ("rms_norm", "layer_norm")):
        for view in filter(nodes.is_float, nodes.aliases(norm)):
            whole = nodes.value(nodes.viewed(view))
            if any(nodes.equal([stride], [0]) for stride in nodes.value(view).stride()):
                continue  # it spreads the features over tokens
            if isinstance(whole, torch.Tensor) and whole.dim() and nodes.static_size(whole.shape[-1]) > 0:
                sizes, cut = nodes.value(view).shape, whole.dim() - 1
                for size in sizes[cut:] if nodes.equal(sizes[:cut], whole.shape[:cut]) else ():
                    guard_int(size)
