"""The CUDA kernel for 8-bit attention: its source and its launch."""

import struct
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qinductor import hardware
from qinductor.cuda import driver
from qinductor.cuda.sm90 import gemm
from qinductor.cuda.sm90.launch import w_map, x_map
from qinductor.cuda.sm90.wgmma import SUMS, wgmma
from qinductor.ops.attention import LEVEL_DEPTH, LOG2_E, count_blocks
from qinductor.ops.heads import HEAD

_CODES = "float8_e4m3fn"
_STAGES, _THREADS = 5, 384
_SHARED_BYTES = (2 + 2 * _STAGES) * HEAD * HEAD + (3 + _STAGES) * 1024
# Their padding covers each struct's alignment.
_KEYS_AND_VALUES, _ROWS = struct.Struct("128s128s2qi44x"), struct.Struct("q3i4x")
_ARGUMENTS = struct.Struct(f"128s{2 * _KEYS_AND_VALUES.size}s3q{4 * _ROWS.size}s4i64x")


def accepts(target: hardware.Target, width: int) -> bool:
    """Whether it runs heads of that width."""
    return not gemm.why_unavailable(target) and width == HEAD


def source(dtype: torch.dtype, codes: torch.dtype, *given: str) -> str:
    """For queries and keys in ``codes``, and a call that is ``given`` the op's tensors of these names."""
    element = str(codes).removeprefix("torch.")
    flags = {"LISTED": "kept" in given, "BIASED": "bias" in given, "POOLED": "pooled_k" in given}
    flags["INTEGERS"] = codes == torch.int8
    return "\n".join([
        f"constexpr int STAGES = {_STAGES};",
        f"constexpr float DEPTH = {LEVEL_DEPTH}, LOG2_E = {LOG2_E};",
        *(f"constexpr bool {name} = {int(flag)};" for name, flag in flags.items()),
        f"using Score = {SUMS[element]};",
        f"#define Output {str(dtype).removeprefix('torch.')}",
        *(wgmma(element, HEAD, adds=adds) for adds in (False, True)),
        # The weights' product has eight more columns, for their total.
        *(wgmma(_CODES, HEAD + 8, adds=adds, from_registers=True) for adds in (False, True)),
        '#include "attention.cu"',
    ])  # fmt: skip


@cache
def _function(device: int, *variant: Any) -> driver.Function:
    return driver.Function(source(*variant), "qinductor_attention", device, _THREADS, _SHARED_BYTES)


def _keys_and_values(given: Mapping[str, Tensor], prefix: str) -> bytes:
    if f"{prefix}k" not in given:
        return bytes(_KEYS_AND_VALUES.size)
    k, v, *scales = (given[prefix + name] for name in ("k", "v", "k_scales", "v_scales"))
    maps = (make(x.data_ptr(), x.numel() // HEAD, HEAD, HEAD) for make, x in ((x_map, k), (w_map, v)))
    return _KEYS_AND_VALUES.pack(*maps, *(x.data_ptr() for x in scales), k.shape[2])


def _rows(x: Tensor | None) -> bytes:
    if x is None:
        return bytes(_ROWS.size)
    return _ROWS.pack(x.data_ptr(), *(x.stride(dim) * (x.shape[dim] > 1) for dim in range(3)))


def attend(*tensors: Tensor, names: Sequence[str], out: Tensor) -> Tensor:
    """The op of that name, on those of its tensors that have these ``names``. They are contiguous."""
    given = dict(zip(names, tensors, strict=True))
    batch, heads, queries, _ = (q := given["q"]).shape
    function, tiles = (
        _function(q.get_device(), out.dtype, q.dtype, *names),
        batch * heads * count_blocks(queries),
    )
    tickets = given["kept"].new_zeros(1) if "kept" in given else None
    with function.device:
        arguments = _ARGUMENTS.pack(
            x_map(q.data_ptr(), q.numel() // HEAD, HEAD, HEAD),
            _keys_and_values(given, "") + _keys_and_values(given, "pooled_"),
            *(0 if x is None else x.data_ptr() for x in (out, given["q_scales"], tickets)),
            b"".join(_rows(given.get(name)) for name in ("kept", "biased", "bias", "pooled_bias")),
            *(heads, heads // given["k"].shape[1], tiles, queries),
        )
    function.launch(min(tiles, hardware.target_of(q.device).processors), arguments)
    return out
