"""Every candidate kernel of attention against its op's definition."""

import math
import re

import pytest
import torch
from attention_inputs import FP8, heads, operands
from candidates import EachCandidate
from helpers import DEVICE, compiler_log, sqnr

from qinductor import hardware
from qinductor.cuda.sm90 import attention as cuda_attention
from qinductor.cuda.sm90 import gemm
from qinductor.lowerings import hopper
from qinductor.ops import attention, key_blocks

INT8, BF16, F16 = torch.int8, torch.bfloat16, torch.float16
SPARSE = {"cap_pct": 0.3, "text": (0, 5)}


def on_gpu(*cases):
    """The interpreter takes a second for every few tiles."""
    return [pytest.param(*case, marks=pytest.mark.gpu) for case in cases]


def strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def each_result(monkeypatch, given, scale, dtype, calls=3):
    """The definition's, and then the kernels'."""

    def op(site, given):
        return attention.attend(**given, scale=scale, dtype=dtype, site=site)

    return op(0, given), *EachCandidate(monkeypatch, calls).compile(op, dynamic=None)(given)


@pytest.mark.parametrize(
    ("codes", "values", "forms", "queries", "keys", "width", "group", "dtype"),
    [
        (FP8, FP8, "", 70, 256, 64, 1, BF16),
        (INT8, FP8, "sparse", 130, 430, 40, 1, torch.float32),
        (INT8, F16, "masked portable", 60, 300, 24, 2, F16),
        (None, None, "sparse masked", 60, 430, 24, 1, F16),
        *on_gpu(
            *(
                (codes, FP8, f"{forms} {kernel}", 4301, 4378, 128, 2, BF16)
                for codes in (FP8, INT8)
                for forms in ("", "sparse", "masked", "sparse masked")
                for kernel in ("", "triton")
            ),
            (INT8, FP8, "sparse", 20000, 20000, 128, 1, F16),
            (INT8, FP8, "", 77, 1, 128, 1, torch.float32),
            (FP8, FP8, "sparse", 1024, 1024, 64, 1, BF16),
            (INT8, F16, "sparse portable", 1370, 1370, 128, 2, BF16),
            (INT8, FP8, "portable", 1370, 1370, 200, 1, BF16),
            (None, None, "sparse", 4608, 4608, 128, 2, BF16),
            (None, None, "sparse masked", 1370, 1370, 72, 1, F16),
        ),
    ],
)
def test_each_kernel_attends(kernels, monkeypatch, codes, values, forms, queries, keys, width, group, dtype):
    if "portable" in forms:
        monkeypatch.setattr(type(hardware.target_of(kernels)), "has_tma", False)
    if "portable" in forms or "triton" in forms:
        monkeypatch.setattr(hopper, "attention_choices", lambda *_: {})
    batch, count = (2, 2) if kernels.type == "cuda" else (1, 1)
    q = heads(queries, width, batch, count * group, dtype, kernels)
    k, v = (heads(keys, width, batch, count, dtype, kernels) for _ in range(2))
    mask = None
    if "masked" in forms:
        mask = torch.zeros(batch, 1, 1, keys, device=kernels)
        mask[0, ..., 77:256], mask[-1, ..., :9] = -math.inf, 2
    given, scale = operands(q, k, v, codes, values, mask, **SPARSE if "sparse" in forms else {})
    expected, *results = each_result(monkeypatch, given, scale, dtype)
    for actual in results:
        assert strides(actual) == strides(expected)
        # The kernels round the softmax's weights, and the definition does not.
        assert sqnr(actual, expected) > (29 if values == FP8 else 45)
        assert sqnr(actual, expected, -1) > (22 if values == FP8 else 40)


@pytest.mark.parametrize(
    ("codes", "keys", "width"),
    [
        (INT8, 1024, 32),
        *on_gpu((FP8, 16384, 64), (FP8, 16384, 128), (INT8, 100_000, 64), (INT8, 100_000, 128)),
    ],
)
def test_a_heavy_key_and_many_light_ones_keep_their_weights(kernels, monkeypatch, codes, keys, width):
    """One key has half of each row's weight, and the others share the rest."""
    q, k = (torch.zeros(1, 1, tokens, width, device=kernels) for tokens in (64, keys))
    q[..., 0], k[..., 0, 0] = 1, math.log(keys) * width**0.5
    given, scale = operands(q, k, 1 + torch.randn_like(k) / 8, codes)
    expected, *results = each_result(monkeypatch, given, scale, q.dtype)
    assert all(sqnr(actual, expected) > 38 for actual in results)


@pytest.mark.parametrize(
    ("tokens", "width", "run"), [(200, 40, 16), (128, 128, 128), *on_gpu((300, 256, 64))]
)
def test_each_kernel_pools_and_quantizes_blocks(row_kernels, kernels, tokens, width, run):
    x = heads(tokens, width, batch=2, count=1, dtype=BF16, device=kernels)
    x[0, 0, :128], x[1, 0, -1, 3] = 0, 1e5
    exact = [(FP8, "keys"), (FP8, "values"), (F16, "values")]
    rotated = [(INT8, "queries"), (INT8, "keys")]

    def op(site, x):
        given = ([x], "times(t0, factor=0.5)")
        # Neighbouring calls take turns among the tiles, and there is an odd number of them.
        forms = enumerate(exact + rotated, 6 * site + 1)
        return attention.pool(*given, 6 * site, run), *(
            attention.quantize_blocks(*given, *f, n) for n, f in forms
        )

    sums, *expected = op(0, x)
    for actual_sums, *quantized in row_kernels.compile(op)(x):
        torch.testing.assert_close(actual_sums, sums, atol=1e-4, rtol=1e-5)
        for form, actual, wanted in zip(exact + rotated, quantized, expected, strict=True):
            # The kernel rotates in bfloat16.
            assert (actual[0].float() - wanted[0].float()).abs().max() <= (form in rotated)
            torch.testing.assert_close(actual[1], wanted[1], atol=0, rtol=0.01 * (form in rotated))


@pytest.mark.parametrize(
    ("tokens", "width", "masked"),
    [(300, 40, True), (130, 32, False), *on_gpu((4301, 128, True), (2500, 256, False))],
)
def test_the_kernel_weighs_blocks(kernels, monkeypatch, tokens, width, masked):
    q, k = (heads(tokens, width, 2, count, BF16, kernels) for count in (4, 2))
    keep = torch.arange(tokens, device=kernels).view(1, 1, 1, -1) > 140
    given = 3 * q, k, key_blocks.MASK_BLOCKS(keep)[2] if masked else None

    def op(site, q, k, bias):
        return attention.weigh_blocks(q, k, width**-0.5, site, bias)

    (actual,) = EachCandidate(monkeypatch, calls=1).compile(op)(*given)
    torch.testing.assert_close(actual, op(0, *given), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("keys", "masked"), [(1100, True), (70_000, False)])
def test_the_kernel_keeps_the_blocks_that_its_definition_keeps(kernels, monkeypatch, keys, masked):
    """The heads have masses that differ, that tie, and that are no numbers."""
    masses = 3 * torch.randn(1, 3, 2, attention.count_blocks(keys), 4, device=kernels)
    masses[:, 1], masses[:, 2] = masses[:, 1, ..., :1].sign(), torch.nan
    bias = key_blocks.MASK_BLOCKS(torch.arange(keys, device=kernels).view(1, 1, 1, -1) // 300 != 1)[2]

    def op(site, masses, selection, bias):
        return key_blocks.SELECT_BLOCKS(masses, 200, keys, key_blocks.pooled_run(keys), selection, bias, site)

    run = EachCandidate(monkeypatch, calls=1).compile(op)
    for settings in (
        (0.9, 0, 1, 0, 0),
        (1, 0, 0.3, 130, 0),
        (1, 0.05, 1, 0, 0),
        (1, 0, 0.001, 0, 0),
        (0.5, 0, 1, 0, 9),
    ):
        given = masses, torch.tensor(settings, dtype=torch.float32, device=kernels), bias if masked else None
        torch.testing.assert_close(run(*given)[0], op(0, *given))


@pytest.mark.parametrize(
    ("dtype", "codes", "given"),
    [
        (BF16, FP8, ()),
        (F16, INT8, ()),
        (BF16, INT8, ("kept", "pooled_k")),
        (torch.float32, FP8, ("kept", "bias", "pooled_k")),
    ],
)
def test_the_cuda_kernel_compiles_without_spills_or_stalls(dtype, codes, given):
    if why := gemm.why_unavailable(hardware.Target("sm_90")):
        pytest.skip(why)
    log = compiler_log(cuda_attention.source(dtype, codes, *given))
    # Under a mask, a few words are put aside once for each tile.
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 32 * ("bias" in given)
    assert "serialized" not in log


@pytest.mark.gpu
@pytest.mark.parametrize("codes", [FP8, INT8])
@pytest.mark.parametrize("selection", [{}, SPARSE])
def test_the_cuda_kernel_repeats_its_bits(codes, selection):
    if why := gemm.why_unavailable(hardware.target_of(DEVICE)):
        pytest.skip(why)
    q, k, v = (heads(2500, 128, 2, 12, BF16, "cuda") for _ in range(3))
    given = {name: x.contiguous() for name, x in operands(q, k, v, codes, **selection)[0].items()}
    first, *later = (
        cuda_attention.attend(*given.values(), names=tuple(given), out=torch.empty_like(q))
        for _ in range(300)
    )
    assert all(torch.equal(result, first) for result in later)
