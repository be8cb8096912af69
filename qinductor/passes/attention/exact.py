"""Spare exact attention the keys that a mask drops, and the copies of keys that a group of heads shares."""

import torch
from torch.backends import cuda
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_int, statically_known_true

from qinductor import _torch
from qinductor.ops import attention
from qinductor.passes.analysis import calls, effects, nodes
from qinductor.passes.attention import masks
from qinductor.passes.attention.groups import emit_heads, emit_shared_heads, erase_with_copies, why_no_groups
from qinductor.passes.attention.sdpa import Attention
from qinductor.passes.context import Context

# A shorter call is too quick to pay for listing its blocks, and has hardly a block to skip.
FEWEST_QUERIES, FEWEST_KEYS = 1024, 2 * attention.TOKENS
_WIDTHS = (32, 64, 128)  # any other would be padded, and lose to torch
# The kernels that `sdpa_kernel` chooses among, and whether each is on outside the graph.
_BACKENDS = {
    "CUDNN_ATTENTION": cuda.cudnn_sdp_enabled,
    "FLASH_ATTENTION": cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": cuda.mem_efficient_sdp_enabled,
    "MATH": cuda.math_sdp_enabled,
}


def skip_masked_keys(graph: Graph, context: Context) -> None:
    """Run long calls that have a mask of keys on ``attend``, which never reads a block of dead keys."""
    for call in Attention.all_in(graph):
        if call.why_not_plain() or call.given("attn_mask") is None or not _is_worthwhile(call, context):
            continue
        if why := call.why_untouched() or _why_not_masked(call) or call.why_no_tile():
            context.notes.append(f"attention with a mask stays on torch's kernel: {why}")
        else:
            _replace_masked(call, context)


def share_grouped_keys(graph: Graph, context: Context) -> None:
    """Give torch the keys and values as they were before their repeat, if it then runs the same kernel.

    Few of its fused kernels take groups, and its fallback holds all the scores in memory.
    """
    for call in Attention.all_in(graph):
        at = call.node
        if call.why_not_plain() or not call.target.is_gpu:
            continue
        # The call is tried here, and so outside any `sdpa_kernel` or `autocast` that the graph enters.
        if _last_choice(at) or any(nodes.value(x).dtype != nodes.value(at).dtype for x in call.heads):
            continue
        if not (kernels := _fused_kernels(at)) or not (shared := emit_shared_heads(call)):
            continue
        grouped = nodes.emit(at, at.target, call.heads[0], *shared, **call.options | {"enable_gqa": True})
        # Torch's kernels load 16 bytes at a time, which a fresh copy always allowed.
        aligned = all(statically_known_true(nodes.value(x).storage_offset() % 8 == 0) for x in shared)
        if aligned and _fused_kernels(grouped) == kernels:
            effects.substitute(at, grouped)
            erase_with_copies(at)
            context.fusions["grouped attention"] += 1
        else:
            erase_with_copies(grouped)


def _is_worthwhile(call: Attention, context: Context) -> bool:
    """Dynamic lengths count as they are in this call. Both kernels take any length, so there is no guard."""
    queries, keys = (_torch.hint(nodes.value(x).shape[2]) for x in call.heads[:2])
    return context.has_kernels(call.target) and queries >= FEWEST_QUERIES and keys >= FEWEST_KEYS


def _why_not_masked(call: Attention) -> str | None:
    if nodes.value(call.node).dtype == torch.float32:
        return "it is in float32"
    if why := masks.why_unread(call) or why_no_groups(call):
        return why
    if not masks.is_of_keys(call):
        return "its mask may differ between queries, or is broadcast over the keys"
    widths = {guard_int(nodes.value(x).shape[-1]) for x in call.heads}
    if len(widths) > 1 or not widths <= set(_WIDTHS):
        return f"its heads are {' and '.join(map(str, sorted(widths)))} wide, not one of {_WIDTHS}"
    if choice := _last_choice(call.node):
        allowed = {backend.args[0] for backend in choice.all_input_nodes}
    else:
        allowed = {name for name, is_enabled in _BACKENDS.items() if is_enabled()}
    return None if allowed >= _BACKENDS.keys() else "the program chooses among torch's kernels"


def _replace_masked(call: Attention, context: Context) -> None:
    at, dtype = call.node, nodes.value(call.node).dtype
    operands, (q, k, v) = masks.emit_operands(call), emit_heads(call, dtype)
    is_grouped = _torch.hint(nodes.value(q).shape[1]) > _torch.hint(nodes.value(k).shape[1])
    effects.substitute(
        at, nodes.emit(at, attention.attend, q, k, v, call.scale, dtype, next(context.sites), **operands)
    )
    erase_with_copies(at)
    context.fusions.update(["masked attention", *["grouped attention"] * is_grouped])


def _last_choice(at: Node) -> Node | None:
    """Where the graph last entered or left ``sdpa_kernel``. Each input makes a backend from its name."""
    choices = (node for node in at.graph.nodes if node < at and nodes.name_of(node) == "_sdpa_kernel")
    return max(choices, default=None)


def _fused_kernels(call: Node) -> set[str]:
    prefix = "aten::_scaled_dot_product_"
    return {name for name in calls.operators(call) if name.startswith(prefix) and "math" not in name}
