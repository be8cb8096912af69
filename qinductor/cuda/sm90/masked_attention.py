"""The CUDA kernel for exact attention under a mask of keys: its source and its launch."""

import struct
from collections.abc import Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from qinductor import hardware
from qinductor.cuda import driver
from qinductor.cuda.sm90 import gemm
from qinductor.cuda.sm90.wgmma import wgmma
from qinductor.ops.attention import LOG2_E, TOKENS, count_blocks

CLUSTERS = (2, 1)  # the blocks that share their loads of the keys
_HEADS, _THREADS = (64, 128), 384
# The padding covers the struct's alignment.
_ARGUMENTS = struct.Struct("128s128s128s4q7if64x")


def accepts(target: hardware.Target, head: int) -> bool:
    """Whether it runs heads of that width."""
    return not gemm.why_unavailable(target) and head in _HEADS


def source(dtype: torch.dtype, head: int, cluster: int) -> str:
    element = str(dtype).removeprefix("torch.")
    return "\n".join([
        f"constexpr int HEAD = {head}, CLUSTER = {cluster};",
        f"constexpr float LOG2_E = {LOG2_E};",
        f"#define Element {element}",
        *(wgmma(element, TOKENS, adds=adds) for adds in (False, True)),
        wgmma(element, head, from_registers=True),
        '#include "masked_attention.cu"',
    ])  # fmt: skip


@cache
def _function(dtype: torch.dtype, head: int, cluster: int, device: int) -> tuple[driver.Function, int]:
    """The kernel, and how many of its clusters run at once. It has three rings of two blocks."""
    shared_bytes = 3 * (2 * TOKENS * head * dtype.itemsize + 1024) + 32
    name = "qinductor_masked_attention"
    function = driver.Function(source(dtype, head, cluster), name, device, _THREADS, shared_bytes)
    return function, function.resident_clusters(cluster)


@lru_cache(maxsize=4096)
def _heads_map(address: int, shape: Sequence[int], strides: Sequence[int], rows: int) -> bytes:
    """A dimension of size 1 may have any stride in torch, but not in TMA."""
    steps = [2 * strides[dim] if shape[dim] > 1 else 0 for dim in (2, 1, 0)]
    return driver.tensor_map(address, (2 * shape[3], *shape[2::-1]), steps, (128, rows, 1, 1))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kept: Tensor,
    biased: Tensor,
    bias: Tensor,
    *,
    scale: float,
    cluster: int,
    out: Tensor,
) -> Tensor:
    """The op of that name. The heads' rows are aligned to 16 bytes, and the mask's parts are contiguous."""
    batch, heads, queries, head = q.shape
    function, resident = _function(out.dtype, head, cluster, q.get_device())
    tiles = batch * heads * -(-count_blocks(queries) // cluster)
    sizes = heads, heads // k.shape[1], tiles, queries, count_blocks(k.shape[2])
    masks = kept.shape[1] * (kept.shape[0] > 1), kept.shape[1] > 1
    with function.device:
        shares = (q, TOKENS), (k, TOKENS // cluster), (v, TOKENS // cluster)
        maps = [_heads_map(x.data_ptr(), x.shape, x.stride(), rows) for x, rows in shares]
    pointers = (x.data_ptr() for x in (out, kept, biased, bias))
    arguments = _ARGUMENTS.pack(*maps, *pointers, *sizes, *masks, scale * LOG2_E)
    function.launch(min(tiles, resident) * cluster, arguments)
    return out
