"""Operands for ``scaled_mm``, and the check of each kernel against its definition."""

import itertools

import torch

from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec, quantize
from qinductor.ops.recipe import Call

FP8, INT8 = torch.float8_e4m3fn, torch.int8
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def noise(*shape, dtype=BF16, device, outliers=False):
    x = torch.randn(shape, device=device)
    if outliers:
        x = torch.where(torch.rand_like(x) < 0.01, 40 * x, x)
    return x.to(dtype)


def quantize_rows(x, dtype):
    return quantize(x, dtype, QuantSpec.filling(dtype))


def gemm_operands(lead, n, k, codes, dtype, device, bias=True):
    x, x_scales = quantize_rows(torch.randn(*lead, k, device=device), codes)
    w, w_scales = quantize_rows(torch.randn(n, k, device=device) * k**-0.5, codes)
    return (
        x,
        w,
        Call(
            prims.rescale,
            (
                fused.PRODUCT,
                x_scales,
                w_scales[:, 0],
                noise(n, dtype=dtype, device=device) if bias else None,
            ),
        ),
    )


def check_gemm(gemm_kernels, x, w, recipe, dtype, fast_accum=True):
    (_, *operands), text = recipes.encode(recipe)
    run = gemm_kernels.compile(lambda site, *args: fused.scaled_mm(*args, text, dtype, fast_accum, site))
    exact = fused.scaled_mm(x if x.dtype == w.dtype else x.float(), w, operands, text, FP32, False, 0)
    # Up to two roundings to `dtype`; Hopper's FP8 sums keep about 13 bits, promoted or not.
    error = 2 * torch.finfo(dtype).eps + (2**-20 if x.dtype == INT8 else 2**-8 if fast_accum else 2**-10)
    error = error if x.dtype == w.dtype else 2 * torch.finfo(dtype).eps + 2**-15
    for kernel, actual in zip(itertools.count(), run(x, w, operands)):
        assert actual.dtype == dtype
        within = (actual - exact).abs() <= error * exact.abs().amax(-1, keepdim=True)
        assert within.all(), gemm_kernels.chosen[kernel]
