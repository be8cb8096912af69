"""cuDNN's FP8 attention, for long sequences that the CUDA kernel does not take.

It needs ``nvidia-cudnn-frontend``. It has one scale for each tensor, so codes are first shifted to the
largest scale of their blocks. On Hopper its result is FP8 as well.
"""

import importlib
import importlib.util
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from qinductor import _torch, hardware
from qinductor.cuda.sm90 import attention as cuda_attention
from qinductor.ops import attention, registry

_CODES = torch.float8_e4m3fn
_WEIGHT_SCALE = 256.0
# On an H100 at 4608 tokens, its kernel is 43 µs faster than Triton's and shifting the codes takes 102 µs. The
# first grows with the square of the tokens, so they should meet near 11,000.
_FEWEST_TOKENS = 16384
_FACTORS = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")


@cache
def _plan(shape: Sequence[int], keys: int, scale: float, device: torch.device) -> Callable[..., None]:
    """A function of q, k, v, the factors and the output."""
    cudnn = importlib.import_module("cudnn")
    codes, floats = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT
    with torch.cuda.device(device):
        handle, in_use = cudnn.create_handle(), threading.Lock()
        graph = cudnn.pygraph(
            io_data_type=codes, intermediate_data_type=floats, compute_data_type=floats, handle=handle
        )
        batch, heads, queries, width = shape
        inputs = [
            graph.tensor(
                [batch, heads, tokens, width], [heads * tokens * width, tokens * width, width, 1], codes
            )
            for tokens in (queries, keys, keys)
        ]
        inputs += [graph.tensor([1] * 4, [1] * 4, floats) for _ in _FACTORS]
        result, _, *largest = graph.sdpa_fp8(*inputs, attn_scale=scale, generate_stats=False)
        result.set_output(True).set_dim([*shape]).set_stride(
            [queries * heads * width, width, heads * width, 1]
        )
        result.set_data_type(codes)
        for unused in largest:
            unused.set_output(True).set_dim([1] * 4).set_stride([1] * 4).set_data_type(floats)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

    def run(q: Tensor, k: Tensor, v: Tensor, factors: Tensor, out: Tensor) -> None:
        scratch = [factors.new_empty(1) for _ in largest]
        workspace = q.new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)
        tensors = zip([*inputs, result, *largest], [q, k, v, *factors, out, *scratch], strict=True)
        with in_use, torch.cuda.device(device):
            cudnn.set_stream(handle=handle, stream=_torch.raw_stream(device.index))
            graph.execute(dict(tensors), workspace, handle=handle)

    return run


def _empty_result(q: Tensor, *_: Any) -> Tensor:
    return torch.empty_permuted(q.shape, attention.OUTPUT_ORDER, dtype=q.dtype, device=q.device)


@torch.library.custom_op("qinductor::cudnn_sdpa_fp8", mutates_args=())
def _sdpa_fp8(q: Tensor, k: Tensor, v: Tensor, factors: Tensor, scale: float) -> Tensor:
    run, out = _plan(tuple(q.shape), k.shape[2], scale, q.device), _empty_result(q)
    run(q.contiguous(), k.contiguous(), v.contiguous(), factors.contiguous(), out)
    return out


_sdpa_fp8.register_fake(_empty_result)


def _accepts(call: Any) -> bool | str:
    target = hardware.target_of(call.q.device)
    if call.q.dtype != _CODES or target.sm < 90 or cuda_attention.accepts(target, call.q.shape[-1]):
        return False
    if (
        not statically_known_true(call.q.shape[1] == call.k.shape[1])
        or not call.q.shape[3] == call.v.shape[3] <= 128
    ):
        return "its keys are shared, or its heads are padded or wider than 128"
    if any(statically_known_true(x.shape[2] < _FEWEST_TOKENS) for x in (call.q, call.k)):
        return False
    if importlib.util.find_spec("cudnn") is None:
        return "nvidia-cudnn-frontend is not installed"
    if not all(map(is_concrete_int, (*call.q.shape, *call.k.shape))):
        return "it would need a new plan for each of the dynamic sizes"
    try:
        with _torch.real_tensors():
            _plan(tuple(map(int, call.q.shape)), int(call.k.shape[2]), call.scale, call.q.device)
    except Exception as error:  # its own way to decline, or a library that does not load
        return f"cuDNN made no plan for it ({error!r})"
    return True


@registry.built_in(attention.attend, _accepts)
def attend_cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    dtype: torch.dtype,
    q_scales: Tensor,
    k_scales: Tensor,
    v_scales: Tensor,
) -> Tensor:
    largest = [scales.amax() for scales in (q_scales, k_scales, v_scales)]
    shifted = (
        attention.decode(q, q_scales / largest[0], "queries", q.shape[2]),
        attention.decode(k, k_scales / largest[1], "keys", k.shape[2]),
        attention.decode(v, v_scales / largest[2], "values", k.shape[2]),
    )
    # The result is a mean of values, so their scale serves it too. Each factor is aligned to 16 bytes.
    own = (torch.full_like(largest[2], factor) for factor in (1, 1 / _WEIGHT_SCALE, _WEIGHT_SCALE, 1))
    factors = torch.stack([*largest[:2], *own])[:, None].repeat(1, 4)
    result = _sdpa_fp8(*(x.to(_CODES).contiguous() for x in shifted), factors, scale)
    return (result.float() * largest[2]).to(dtype)
