"""The pass that runs inside Inductor. It inlines the ops that no kernel accepts, and keys the caches."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qinductor import _torch, hardware, logs
from qinductor.lowerings import choices, heads, library, stacks, zero_copy
from qinductor.ops import attention, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import EIGHT_BIT, QuantSpec
from qinductor.ops.experts import grouped_mm
from qinductor.ops.heads import scaled_mm_heads
from qinductor.ops.key_blocks import keep_blocks
from qinductor.templates import gemm, rows
from qinductor.templates.tiles import Pins


class PrepareOps(_torch.CustomGraphPass):
    """Inductor's caches know nothing of lowerings, templates or our variables, but they hash ``uuid``."""

    def __init__(
        self, pins: Pins, theirs: Any = None, cuda_ops: bool = True, check_kernels: bool | None = None
    ) -> None:
        self.pins, self.cuda_ops, self.check_kernels = pins, cuda_ops, check_kernels
        # The passes that the user had put in this slot.
        self.theirs = [run for run in (theirs if isinstance(theirs, list | tuple) else [theirs]) if run]

    def uuid(self) -> str | None:
        theirs = [run.uuid() if isinstance(run, _torch.CustomGraphPass) else None for run in self.theirs]
        if not all(theirs):
            return None  # as in stock Inductor, a pass without an identity turns the caches off
        settings = self.pins, self.cuda_ops, self.check_kernels
        return hashlib.sha256(repr((source_hash(), *settings, theirs)).encode()).hexdigest()

    def __call__(self, graph: Graph) -> None:
        on_cuda = [heads.fuse_into_gemms] if self.cuda_ops and self.pins == Pins() else []
        spare_copies = zero_copy.mark_concatenations, stacks.unstack_weights
        for run in (inline_declined_ops, *self.theirs, *on_cuda, *spare_copies):
            with logs.logged(getattr(run, "__name__", type(run).__name__), graph):
                run(graph)


def inline_declined_ops(graph: Graph) -> None:
    for op, definition in fused.DEFINITIONS.items():
        for node in graph.find_nodes(op="call_function", target=op):
            if declined := _why_no_kernel(node):
                _inline(node, definition, declined)


def current() -> PrepareOps:
    """The settings of the compilation under way: the very ones in its cache key."""
    installed = _torch.inductor_config.post_grad_custom_pre_pass
    return installed if isinstance(installed, PrepareOps) else PrepareOps(Pins())


@cache
def source_hash() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for file in sorted(
        file for pattern in ("*.py", "*.jinja", "*.cu", "*.cuh") for file in package.rglob(pattern)
    ):
        digest.update(file.relative_to(package).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()


class _Declined(NamedTuple):
    """Why an op must run by its definition."""

    reason: str
    warns: bool = True  # whether that is slower than the user may expect


def _inline(node: Node, definition: Callable[..., Any], declined: _Declined) -> None:
    call, name = _torch.bound_arguments(node), definition.__name__.removesuffix("_and_keep")
    choice = f"PyTorch definition: {declined.reason}"
    fallback = f"{name} runs by its slower {choice}" if declined.warns else None
    shape = _torch.tensors_in(node.meta["val"])[0].shape
    choices.record(call["site"], name, call.get("recipe", ""), shape, choice, fallback, inlined=True)
    if node.target is grouped_mm:  # its definition reads the routing, and so cannot be traced
        node.meta["runs_eagerly"] = True
    else:
        _torch.inline_call(node, definition)


def _why_no_kernel(node: Node) -> _Declined | None:
    why_declined, output = _LIMITS[node.target], _torch.tensors_in(node.meta["val"])[0]
    target = hardware.target_of(output.device)
    if statically_known_true(output.numel() == 0):
        return _Declined("no rows", warns=False)
    if not target.is_gpu and _torch.inductor_config.cpu_backend != "triton":
        return _Declined(f"on {target.name}", warns=False)
    return why_declined(target, **_torch.named_arguments(node)) if why_declined else None


def _why_no_row_kernel(
    target: hardware.Target, operands: Any, recipe: str, dtype: torch.dtype, rule: str | None = None, **_: Any
) -> _Declined | None:
    tree, spec = recipes.decode(operands, recipe), None if rule is None else QuantSpec.parse(rule, dtype)
    if rows.held_columns(tree, spec, int(recipes.shape(tree)[-1])) > rows.MAX_WIDTH:
        return _Declined(f"a row of more than {rows.MAX_WIDTH} values does not fit in registers")
    if any(c.prim is prims.rotate and c.constants["group"] > rows.MAX_ROTATION for c in recipes.calls(tree)):
        return _Declined(f"the kernels rotate at most {rows.MAX_ROTATION} columns")
    return _Declined(target.why_no_templates) if target.why_no_templates else None


def _why_no_gemm(
    target: hardware.Target,
    x: Tensor,
    w: Tensor,
    dtype: torch.dtype,
    w_blocks: Tensor | None,
    packing: str,
    **_: Any,
) -> _Declined | None:
    if packing:
        reason = target.why_no_templates
    elif x.dtype not in EIGHT_BIT:
        if statically_known_true(x.numel() > gemm.SMALL_M * x.shape[-1]):
            return _Declined(
                "weight-only on many rows, so the weight is decoded for a float GEMM", warns=False
            )
        reason = target.why_no_templates
    elif w_blocks is None and library.accepts(target, w.dtype, w.shape[0], w.shape[1], dtype):
        reason = None
    else:
        reason = target.why_no_triton_gemm(w.dtype)
    return _Declined(reason) if reason else None


# What each op's kernels cannot do. None if the pass that emits the op has asked the target already.
_LIMITS: dict[Any, Callable[..., _Declined | None] | None] = {
    fused.scaled_mm: _why_no_gemm,
    **dict.fromkeys([fused.quantize, fused.quantize_and_keep, fused.map_rows], _why_no_row_kernel),
    **dict.fromkeys(
        [
            grouped_mm,
            fused.scaled_conv,
            fused.scaled_mm_quantize,
            scaled_mm_heads,
            keep_blocks,
            *attention.FUSED_OPS,
        ]
    ),
}
