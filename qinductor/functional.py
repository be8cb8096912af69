"""The public act-mul functions, which ``qinductor.ops`` exports. ``docs/formats.md`` gives their formats.

Each splits the last dimension of ``x`` into halves ``a`` and ``b``, and computes ``act(a) * b`` in float32.
"""

import operator
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor import _torch, hardware, lowerings, reporting
from qinductor.ops import act_mul, codes
from qinductor.templates.tiles import Pins

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# A tile that was tuned on fewer rows says little about bandwidth.
_MANY_ROWS = 1024


def fused_silu_mul(x: Tensor, out: Tensor | None = None) -> Tensor:
    """``silu(a) * b`` in the dtype of ``x``, rounded as eager PyTorch rounds it.

    ``out``, if given, is filled and returned.
    """
    a, b = _halves(x)
    shape = (*x.shape[:-1], a.shape[-1])
    if out is not None and (out.shape != shape or out.dtype != x.dtype or out.device != x.device):
        raise ValueError(
            f"qinductor: out must be {shape}, {x.dtype} and on {x.device}, "
            f"not {tuple(out.shape)}, {out.dtype} and on {out.device}"
        )
    y = F.silu(a) * b if a.requires_grad and torch.is_grad_enabled() else act_mul.silu_mul(a, b, x.dtype)
    return y.view(shape) if out is None else out.copy_(y.view(shape))


def act_mul_and_fp8_group_quant(
    x: Tensor, activation: str, group_size: int, dtype_quant: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Codes ``[..., D]``, and a float32 scale for each ``group_size`` columns of a row.

    ``dtype_quant`` is ``float8_e4m3fn``, ``float8_e4m3fnuz``, ``float8_e5m2`` or ``int8``. The default is the
    device's own e4m3 type.
    """
    dtype = dtype_quant or _own_fp8(x.device)
    if dtype not in codes.EIGHT_BIT:
        raise ValueError(f"qinductor: dtype_quant must be one of {codes.EIGHT_BIT}, not {dtype}")
    group = operator.index(group_size)
    if group < 1 or group & (group - 1):
        raise ValueError(f"qinductor: group_size must be a power of two, not {group}")
    return _quantize(x, activation, dtype, group)


def act_mul_and_mxfp4_quant(
    x: Tensor,
    activation: str,
    scaling_mode: str = "even",
    shuffle: bool = False,
    scale_shuffle_padding: bool = False,
) -> tuple[Tensor, Tensor]:
    """Pairs of e2m1 codes ``[..., D / 2]`` and an e8m0 scale for each 32 columns, both as ``uint8``.

    With ``scale_shuffle_padding`` the scales are a matrix padded to multiples of 256 × 8. With ``shuffle``
    that matrix is also put in the order that AITER's GEMMs read.
    """
    if scaling_mode != "even":
        raise ValueError(f"qinductor: unknown scaling_mode {scaling_mode!r}; the only one is 'even'")
    if x.dim() and x.shape[-1] % 4 == 2:
        raise ValueError(f"qinductor: FP4 codes come in pairs, and half the width {x.shape[-1]} is odd")
    pairs, scales = _quantize(x, activation, codes.FP4, act_mul.MX_GROUP)
    if shuffle or scale_shuffle_padding:
        scales = scales.reshape(-1, scales.shape[-1])
        scales = F.pad(scales, (0, -scales.shape[1] % 8, 0, -scales.shape[0] % 256), value=127)
    if shuffle:
        rows, columns = scales.shape
        tiles = scales.view(rows // 32, 2, 16, columns // 8, 2, 4)
        scales = tiles.permute(0, 3, 5, 2, 4, 1).reshape(rows, columns)
    return pairs, scales


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """The two halves as matrices. A kernel is compiled for one width, so this fixes a dynamic one."""
    if x.dtype not in _FLOATS:
        raise ValueError(f"qinductor: x must be float16, bfloat16 or float32, not {x.dtype}")
    width = operator.index(x.shape[-1]) if x.dim() else 0
    if width % 2 or not width:
        raise ValueError(f"qinductor: the width of x must be even and positive, not {width}")
    a, b = x.reshape(-1, width).chunk(2, -1)
    return a, b


def _quantize(x: Tensor, activation: str, dtype: torch.dtype, group: int) -> tuple[Tensor, Tensor]:
    if activation not in act_mul.ACTIVATIONS:
        names = ", ".join(act_mul.ACTIVATIONS)
        raise ValueError(f"qinductor: unknown activation {activation!r}; use one of {names}")
    values, scales = act_mul.act_mul_quantize(*_halves(x.detach()), activation, dtype, group)
    return values.view(*x.shape[:-1], values.shape[-1]), scales.view(*x.shape[:-1], scales.shape[-1])


@torch.compiler.assume_constant_result
def _own_fp8(device: torch.device) -> torch.dtype:
    return hardware.target_of(device).fp8 or torch.float8_e4m3fn


def _launch(op: Any, a: Tensor, b: Tensor, *constants: Hashable) -> Any:
    """Run an op on its tuned kernel, outside any graph of the backend's."""
    rows, width = a.shape
    if not rows:
        fused_op, arguments = act_mul.EXPANSIONS[op](0, a, b, *constants)
        return fused_op(*arguments)
    kernel = _compiled(op, constants, (a.dtype, a.device, width, a.stride(), b.stride(), rows > _MANY_ROWS))
    with _torch.as_at_top_level():
        return kernel(_torch.with_dynamic_rows(a), _torch.with_dynamic_rows(b))


@cache
def _compiled(op: Any, constants: tuple[Hashable, ...], problem: Hashable) -> Any:
    """Each problem is compiled and tuned apart."""
    fused_op, (_, *arguments) = act_mul.EXPANSIONS[op](0, "a", "b", *constants)

    def call(a: Tensor, b: Tensor) -> Any:
        return fused_op([a, b], *arguments)

    return torch.compile(_torch.with_own_cache(call), backend=_kernels_only, dynamic=False, fullgraph=True)


def _kernels_only(gm: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
    compiled, chosen = lowerings.compile_graph(gm, inputs, {"triton.cudagraphs": False}, Pins())
    for message in chosen.fallbacks:
        reporting.warn(message, strict=False)
    return compiled


for _op in act_mul.EXPANSIONS:
    torch.library.register_kernel(_op, "cuda", partial(_launch, _op))
