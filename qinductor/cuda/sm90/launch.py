"""Launch the CUDA GEMM, and the pass that requantizes its codes."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch
from qinductor.cuda import driver
from qinductor.cuda.sm90.gemm import BLOCK_K, PIECE, REQUANTIZE_THREADS, Variant, requantize_source
from qinductor.ops import scale_groups
from qinductor.ops.attention import TOKENS, count_blocks

_BAND_BYTES, _WAVE_SIDE = 16 << 20, 1536


@lru_cache(maxsize=4096)
def x_map(address: int, m: int, k: int, rows: int) -> bytes:
    return driver.tensor_map(address, (k, m), (k,), (BLOCK_K, rows))


@lru_cache(maxsize=4096)
def w_map(address: int, n: int, k: int, rows: int) -> bytes:
    """Each 32 rows are taken as 4 × 4 pairs, and transposed. ``sum_at`` tells why."""
    return driver.tensor_map(
        address, (k, 2, 4, 4, n // PIECE), (k, 8 * k, 2 * k, PIECE * k), (BLOCK_K, 2, 4, 4, rows // PIECE)
    )


def _band(m: int, k: int, height: int) -> int:
    """How many rows of clusters stay in L2 while all weights pass, or else make one wave square.

    The bands are made alike.
    """
    down = -(-m // height)
    return -(-down // -(-down // max(_BAND_BYTES // (height * k), _WAVE_SIDE // height)))


def _operand(address: int, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    return address, *(0, 0, 0, *strides)[-3:-1], (1, 1, *shape)[-2]


@cache
def launcher(text: str, device: int) -> Callable[..., None]:
    """A function of ``x``, the weights, the recipe's operands and the outputs, for a variant's text."""
    variant = Variant.parse(text)
    tile = variant.tile
    threads = 128 * (tile.groups + 1)  # one more warpgroup loads
    function = driver.Function(variant.source(), "qinductor_gemm", device, threads, variant.shared_bytes)
    cluster = tile.cluster_rows * tile.cluster_columns
    resident = function.resident_clusters(cluster)
    height, width = tile.height, tile.width
    x_share, w_share = tile.rows // tile.cluster_columns, variant.w_rows
    weights, factors = 1 + len(variant.starts), variant.low_rank.args[1:] if variant.low_rank else ()
    # The padding covers the struct's alignment.
    pack = struct.Struct(f"{'128s' * (1 + weights + len(factors))}{4 * variant.tensors}q7i36x").pack

    # An operand that serves all rows alike is known by its address alone.
    by_row = [form.has_outer or form.has_inner or at in factors for at, form in enumerate(variant.forms[:-1])]
    has_geometry = [*[True] * (1 + weights), *by_row, *[True] * (variant.tensors - len(by_row))]

    # The allocator gives a model the same addresses on every step, so its launches repeat.
    @lru_cache(maxsize=2048)
    def prepare(stream: int, first_token: int, tokens: int, x: Any, *tensors: Any) -> Any:
        """Each tensor is given by its address, shape and strides."""
        ws, tensors = tensors[:weights], tensors[weights:]
        n, k, inner = sum(w[1][0] for w in ws), x[1][-1], (1, *x[1])[-2]
        if not (rows := math.prod(x[1][:-1])):
            return lambda: None
        m = rows // inner * count_blocks(inner) * TOKENS if variant.plan else rows
        sizes = m, n, k, inner, _band(m, k, height), first_token, tokens
        operands = [number for tensor in tensors for number in _operand(*tensor)]
        with function.device:
            maps = [x_map(x[0], rows, k, x_share), *(w_map(w[0], w[1][0], k, w_share) for w in ws)]
            if factors:  # they are contiguous, and have two bytes a value
                down, up = (tensors[at] for at in factors)
                maps += [
                    x_map(down[0], rows, 2 * down[1][-1], x_share),
                    w_map(up[0], n, 2 * up[1][-1], w_share),
                ]
        clusters = min(-(-m // height) * -(-n // width), resident)
        return function.prepare(clusters * cluster, pack(*maps, *operands, *sizes), stream)

    def launch(*tensors: Tensor, first_token: int = 0, tokens: int = 0) -> None:
        described = [
            (x.data_ptr(), x.shape, x.stride()) if whole else (x.data_ptr(), (), ())
            for x, whole in zip(tensors, has_geometry, strict=True)
        ]
        prepare(_torch.raw_stream(device), first_token, tokens, *described)()

    return launch


@cache
def _requantize(dtype: torch.dtype, floats: int, device: int) -> driver.Function:
    return driver.Function(
        requantize_source(dtype, floats), "qinductor_requantize", device, REQUANTIZE_THREADS
    )


def requantize(codes: Tensor, scales: Tensor, exponents: Tensor, before: Tensor | None) -> None:
    rows, floats = scales.numel(), 0 if before is None else before.shape[-1]
    function = _requantize(torch.float32 if before is None else before.dtype, floats, codes.device.index)
    pointers = codes.data_ptr(), scales.data_ptr(), exponents.data_ptr()
    operand = (0, 0, 0, 1) if before is None else _operand(before.data_ptr(), before.shape, before.stride())
    arguments = struct.pack("7q2i", *pointers, *operand, rows, codes.shape[-1] - floats)
    if rows:
        function.launch(-(-rows * 32 // REQUANTIZE_THREADS), arguments)


def multiply(x: Tensor, *tensors: Tensor, variant: str, out: Tensor) -> Tensor:
    launcher(variant, x.get_device())(x, *tensors, out)
    return out


def multiply_and_quantize(
    scales: Tensor, x: Tensor, w: Tensor, *operands: Tensor, variant: str, out: Tensor
) -> Tensor:
    """If ``out`` is wider than the product, the last operand holds the floats that come before it."""
    n = w.shape[0]
    before = operands[-1] if out.shape[-1] > n else None
    exponents = x.new_empty([*x.shape[:-1], -(-n // scale_groups.SCALE_GROUP)], dtype=torch.int8)
    own = operands if before is None else operands[:-1]
    launcher(variant, x.get_device())(x, w, *own, out[..., -n:], exponents)
    requantize(out, scales, exponents, before)
    return out


def multiply_heads(*tensors: Tensor, variants: Sequence[str], written: int, out: Tensor) -> Tensor:
    """``out`` is the first result. The others are ``written``, and come before the streams' tensors."""
    count, first = (len(tensors) - written) // len(variants), 0
    streams = [tensors[start : start + count] for start in range(written, len(tensors), count)]
    tokens = sum(x.shape[1] for x, *_ in streams)
    for variant, stream in zip(variants, streams, strict=True):
        launcher(variant, out.get_device())(
            *stream, out, *tensors[:written], first_token=first, tokens=tokens
        )
        first += stream[0].shape[1]
    return out
