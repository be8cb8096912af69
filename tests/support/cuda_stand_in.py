"""Definitions in place of the CUDA kernels, so that all that leads up to a launch runs without a GPU."""

from itertools import accumulate

import torch
from torch._inductor.select_algorithm import extern_kernels

from qinductor.cuda import nvrtc
from qinductor.cuda.sm90 import gemm, launch
from qinductor.ops import attention, fused, heads, scale_groups
from qinductor.ops import recipe as recipes


def install(monkeypatch):
    unscaled = {}

    def launcher(text, device):
        variant = gemm.Variant.parse(text)
        nvrtc.cubin(variant.source())  # which must at least compile

        def take_weights(tensors):
            ws, rest = tensors[: 1 + len(variant.starts)], tensors[1 + len(variant.starts) :]
            assert all(w.is_contiguous() and len(w) % gemm.PIECE == 0 and _loads_in_vectors(w) for w in ws)
            return torch.cat(ws), tuple(accumulate(map(len, ws[:-1]))), rest

        def run_heads(x, *tensors, first_token, tokens):
            count, dtype = len(variant.forms) - 1, getattr(torch, variant.forms[-1].dtype)
            w, starts, tensors = take_weights(tensors)
            operands, recipe, plan = tensors[:count], variant.recipe, variant.plan
            assert variant == gemm.Variant.of(x, w, operands, recipe, dtype, variant.tile, plan, starts)
            assert all(tensor.is_contiguous() for tensor in (x, *tensors[count:]))
            assert all(map(_loads_in_vectors, operands))
            results = heads.scaled_mm_heads([x], [w], operands, recipe, dtype, variant.plan, [0])
            for out, own in zip(tensors[count:], results, strict=True):
                first = first_token if out.shape[2] == tokens else first_token // attention.TOKENS
                out.narrow(2, first, own.shape[2]).copy_(own)

        def run(x, *tensors):
            w, starts, tensors = take_weights(tensors)
            *operands, out = tensors[: len(variant.forms)]
            assert variant == gemm.Variant.of(
                x, w, operands, variant.recipe, out.dtype, variant.tile, "", starts
            )
            factors = [operands[at] for at in variant.low_rank.args[1:]] if variant.low_rank else []
            assert all(tensor.is_contiguous() for tensor in (x, *factors))
            assert all(map(_loads_in_vectors, (x, *operands, out)))
            recipe = recipes.decode(range(1 + len(operands)), variant.recipe)
            _, text = recipes.encode(
                recipes.with_rounding(recipe, torch.float32 if variant.writes_codes else out.dtype)
            )
            product = fused.scaled_mm(x, w, operands, text, torch.float32, True, 0)
            if variant.writes_codes:
                unscaled[tensors[-1].data_ptr()] = product
            else:
                out.copy_(product)

        return run_heads if variant.plan else run

    def requantize(codes, scales, exponents, before):
        assert before is None or _loads_in_vectors(before)
        requantized = scale_groups.quantize(unscaled.pop(exponents.data_ptr()), before)
        codes.copy_(requantized[0])
        scales.copy_(requantized[1])

    def attend(*tensors, names, out):
        assert all(x.is_contiguous() for x in (*tensors, out.permute(attention.OUTPUT_ORDER)))
        given = dict(zip(names, tensors, strict=True))
        return out.copy_(attention.attend(**given, scale=1 / attention.LOG2_E, dtype=out.dtype, site=0))

    def attend_masked(q, k, v, *mask, scale, cluster, out):
        assert all(map(_loads_in_vectors, (q, k, v)))
        assert all(x.is_contiguous() for x in (*mask, out.permute(attention.OUTPUT_ORDER)))
        return out.copy_(attention.attend(q, k, v, scale, out.dtype, 0, None, None, None, *mask))

    monkeypatch.setattr(extern_kernels, "qinductor_cuda_attend", attend)
    monkeypatch.setattr(extern_kernels, "qinductor_cuda_attend_masked", attend_masked)
    monkeypatch.setattr(gemm, "why_unavailable", lambda target: None)
    monkeypatch.setattr(launch, "launcher", launcher)
    monkeypatch.setattr(launch, "requantize", requantize)


def _loads_in_vectors(x):
    """Eight elements at a time, and at most 16 bytes."""
    starts = [
        x.storage_offset(),
        *(step for size, step in zip(x.shape, x.stride()[:-1], strict=False) if size > 1),
    ]
    return x.shape[-1] == 1 or (
        x.stride(-1) == 1 and not any(start * x.itemsize % min(8 * x.itemsize, 16) for start in starts)
    )
