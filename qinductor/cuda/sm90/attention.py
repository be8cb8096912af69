"""The CUDA kernel for FP8 attention: its source and its launch."""

import struct
from functools import cache

import torch
from torch import Tensor

from qinductor import hardware
from qinductor.cuda import driver
from qinductor.cuda.sm90 import gemm
from qinductor.cuda.sm90.launch import w_map, x_map
from qinductor.cuda.sm90.wgmma import wgmma
from qinductor.ops.attention import LEVEL_DEPTH
from qinductor.ops.heads import HEAD

_CODES = "float8_e4m3fn"
_STAGES, _THREADS = 5, 384
_SHARED_BYTES = (2 + 2 * _STAGES) * HEAD * HEAD + (3 + _STAGES) * 1024
# The padding covers the struct's alignment.
_ARGUMENTS = struct.Struct("128s128s128s6q4i64x")


def accepts(target: hardware.Target, width: int) -> bool:
    """Whether it runs heads of that width."""
    return not gemm.why_unavailable(target) and width == HEAD


def source(dtype: torch.dtype) -> str:
    return "\n".join([
        f"constexpr int STAGES = {_STAGES};",
        f"constexpr float DEPTH = {LEVEL_DEPTH};",
        f"#define Output {str(dtype).removeprefix('torch.')}",
        *(wgmma(_CODES, HEAD, adds=adds) for adds in (False, True)),
        # The weights' product has eight more columns, for their total.
        *(wgmma(_CODES, HEAD + 8, adds=adds, from_registers=True) for adds in (False, True)),
        '#include "attention.cu"',
    ])  # fmt: skip


@cache
def _function(dtype: torch.dtype, device: int) -> driver.Function:
    return driver.Function(source(dtype), "qinductor_attention", device, _THREADS, _SHARED_BYTES)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scales: Tensor,
    k_scales: Tensor,
    v_scales: Tensor,
    kept: Tensor | None = None,
    *,
    out: Tensor,
) -> Tensor:
    """The op of that name, on contiguous tensors."""
    function, tiles = _function(out.dtype, q.get_device()), q_scales.numel()
    tickets = None if kept is None else kept.new_zeros(1)
    pointers = (0 if x is None else x.data_ptr() for x in (out, q_scales, k_scales, v_scales, kept, tickets))
    with function.device:
        maps = [x_map(x.data_ptr(), x.numel() // HEAD, HEAD, HEAD) for x in (q, k)]
        maps.append(w_map(v.data_ptr(), v.numel() // HEAD, HEAD, HEAD))
        arguments = _ARGUMENTS.pack(*maps, *pointers, q.shape[1], tiles, q.shape[2], k.shape[2])
    function.launch(min(tiles, hardware.target_of(q.device).processors), arguments)
    return out
