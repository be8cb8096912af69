"""The CUDA kernels as choices, and the lowerings of the ops that have no other."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from qinductor import _torch, hardware
from qinductor.cuda import nvrtc
from qinductor.cuda.sm90 import attention, gemm, launch, masked_attention
from qinductor.lowerings import choices
from qinductor.lowerings.buffers import aligned, contiguous_layout, dense, has_aligned_rows, scratch
from qinductor.lowerings.library import LibraryChoice
from qinductor.lowerings.operands import lay_out_operands
from qinductor.lowerings.select import CUDA_LAUNCH, Choice, Choices, sealed, select
from qinductor.lowerings.stacks import starts_of
from qinductor.ops import fused, heads, scale_groups

# Cached code calls these by name, so they must exist even when no lowering runs.
_MULTIPLY = _torch.ExternKernelChoice(launch.multiply, name="qinductor_cuda_mm")
_MULTIPLY_AND_QUANTIZE = _torch.ExternKernelChoice(
    launch.multiply_and_quantize, name="qinductor_cuda_mm_quantize"
)
_MULTIPLY_HEADS = _torch.ExternKernelChoice(launch.multiply_heads, name="qinductor_cuda_mm_heads")
_ATTEND = _torch.ExternKernelChoice(attention.attend, name="qinductor_cuda_attend")
_ATTEND_MASKED = _torch.ExternKernelChoice(masked_attention.attend, name="qinductor_cuda_attend_masked")


class _Described(NamedTuple):
    shape: Sequence[Any]
    dtype: torch.dtype


def _described(
    inputs: Sequence[Any], starts: Sequence[int] = ()
) -> tuple[_Described, _Described, list[_Described]]:
    """``x``, the weights as one, and the recipe's operands. Further weights begin at ``starts``."""
    sizevars = _torch.V.graph.sizevars
    x, *rest = (_Described([*map(sizevars.simplify, x.get_size())], x.get_dtype()) for x in inputs)
    last, *operands = rest[len(starts) :]
    return x, last._replace(shape=[max(starts, default=0) + last.shape[0], last.shape[1]]), operands


def accepts(inputs: Sequence[Any], recipe: str, layout: Any, starts: Sequence[int]) -> bool:
    if gemm.why_unavailable(hardware.target_of(layout.device)):
        return False
    return not gemm.why_declined(*_described(inputs, starts), recipe) and all(map(has_aligned_rows, inputs))


def gemm_choices(
    inputs: Sequence[Any], recipe: str, layout: Any, starts: tuple[int, ...] = (), bind: Any = None
) -> Choices:
    """One for each tile. ``bind`` makes a variant's call, if that is more than the GEMM of ``inputs``."""
    x, w, operands = _described(inputs, starts)

    def make(tile: gemm.Tile) -> Any:
        variant = gemm.Variant.of(x, w, operands, recipe, layout.dtype, tile, starts=starts)
        call = (bind or partial(_MULTIPLY.bind, inputs, layout))(variant=variant.text())
        return LibraryChoice(call, call.input_nodes, build=partial(nvrtc.cubin, variant.source()))

    tiles = gemm.tiles(w, recipe, layout.dtype)
    return {f"cuda {tile}": Choice(partial(make, tile), CUDA_LAUNCH) for tile in tiles}


def attention_choices(given: Mapping[str, Any], layout: Any, scale: float) -> Choices:
    """For a call of ``attend`` that is not causal, whose tensors are ``given`` by name."""
    target, head, inputs = hardware.target_of(layout.device), int(layout.size[-1]), [*given.values()]
    if "mask" in given or given["q"].get_size()[3] != head:
        return {}
    if "q_scales" in given and attention.accepts(target, head):
        source = attention.source(layout.dtype, given["q"].get_dtype(), *given)
        call = _ATTEND.bind(inputs, layout, names=tuple(given))
        return {
            "cuda 128x128": Choice(
                partial(LibraryChoice, call, inputs, build=partial(nvrtc.cubin, source)), CUDA_LAUNCH
            )
        }
    if [*given][3:] != ["kept", "biased", "bias"] or not masked_attention.accepts(target, head):
        return {}

    def make(cluster: int) -> Any:
        source = masked_attention.source(layout.dtype, head, cluster)
        call = _ATTEND_MASKED.bind(inputs, layout, scale=scale, cluster=cluster)
        return LibraryChoice(call, inputs, build=partial(nvrtc.cubin, source))

    clusters = masked_attention.CLUSTERS
    return {f"cuda 128x128 cluster={size}": Choice(partial(make, size), CUDA_LAUNCH) for size in clusters}


@_torch.register_lowering(fused.scaled_mm_quantize, type_promotion_kind=None)
def scaled_mm_quantize(x: Any, w: Any, operands: list[Any], recipe: str, before: Any, site: int) -> Any:
    own = [dense(x), dense(w), *map(aligned, operands)]
    floats = [] if before is None else [aligned(before)]
    leading, width = x.get_size()[:-1], w.get_size()[0] + sum(part.get_size()[-1] for part in floats)
    layout = contiguous_layout(x.get_device(), scale_groups.CODES, [*leading, width])
    scales = scratch(contiguous_layout(layout.device, torch.float32, [*leading, 1]))
    inputs = [scales, *own, *floats]
    offered = gemm_choices(own, recipe, layout, bind=partial(_MULTIPLY_AND_QUANTIZE.bind, inputs, layout))
    codes, winner = select("scaled_mm_quantize", recipe, offered, inputs, layout)
    _torch.also_writes(codes, scales)
    choices.record(site, "scaled_mm_quantize", recipe, layout.size, winner)
    return codes, _torch.ir.TensorBox(scales)


@_torch.register_lowering(heads.scaled_mm_heads, type_promotion_kind=None)
def scaled_mm_heads(
    xs: list[Any], ws: list[Any], operands: list[Any], recipe: str, dtype: torch.dtype, plan: str, sites: Any
) -> Any:
    inputs, variants = [], []
    for (x, stack, own), site in zip(heads.by_stream(xs, ws, operands), sites, strict=True):
        stream = [*map(dense, (x, *stack)), *map(aligned, lay_out_operands(own, recipe)[0])]
        x, w, own = _described(stream, starts := starts_of(stack))
        inputs += stream
        variants.append(gemm.Variant.of(x, w, own, recipe, dtype, gemm.SMALL_TILE, plan, starts).text())
        shape = [*x.shape[:-1], w.shape[0]]
        choices.record(site, "scaled_mm_heads", recipe, shape, f"cuda {gemm.SMALL_TILE}")
    layout, *others = (
        contiguous_layout(traced.device, traced.dtype, _torch.traced_sizes(at))
        for at, traced in enumerate(_torch.V.graph.current_node.meta["val"])
    )
    written = [*map(scratch, others)]
    call = _MULTIPLY_HEADS.bind([*written, *inputs], layout, variants=variants, written=len(written))
    first = sealed(call.output_node())
    for buffer in written:
        _torch.also_writes(first, buffer)
    return [first, *map(_torch.ir.TensorBox, written)]
