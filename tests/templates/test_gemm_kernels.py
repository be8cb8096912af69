"""Every candidate GEMM agrees with its op's definition."""

import random

import pytest
import torch
from cuda_problem import Problem
from gemms import BF16, FP8, FP16, FP32, INT8, check_gemm, gemm_operands, noise, quantize_rows
from helpers import sqnr
from row_checks import assert_quantizes, gathered

from qinductor import hardware
from qinductor.layouts.blocks import FP8_BLOCK
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec, quantize
from qinductor.ops.recipe import Call

NO_BIAS = "rescale(t0, t1, t2, None)"


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 1024])
@pytest.mark.parametrize("rows", [64, 4200])
def test_every_gemm_adds_a_low_rank_term(kernels, gemm_kernels, monkeypatch, rows, depth):
    """ptxas miscompiles a sum of one step that has no loop."""
    monkeypatch.setattr("qinductor.lowerings.hopper.accepts", lambda *_: False)
    problem = Problem("gate+low_rank", INT8, BF16, 1, rows, 768, depth)

    def op(site, x, w, operands):
        return fused.scaled_mm(x, w, operands, problem.recipe, BF16, True, site)

    for actual in gemm_kernels.compile(op)(problem.x, problem.w, problem.operands):
        assert sqnr(actual, problem.expected(), -1) > 42


@pytest.mark.parametrize("codes", [FP8, INT8])
@pytest.mark.parametrize(
    ("lead", "n", "k", "dtype", "bias"),
    [
        pytest.param((300,), 528, 400, BF16, True, marks=pytest.mark.short, id="tma, ragged"),
        pytest.param((2, 65), 264, 128, FP32, False, id="tma, float32"),
        pytest.param((131,), 130, 250, FP16, True, id="unaligned"),
        pytest.param((16,), 64, 48, BF16, False, id="few rows"),
        pytest.param((), 16, 16, BF16, True, id="vector"),
    ],
)
def test_gemm(kernels, gemm_kernels, codes, lead, n, k, dtype, bias):
    check_gemm(gemm_kernels, *gemm_operands(lead, n, k, codes, dtype, kernels, bias), dtype)


@pytest.mark.parametrize(("codes", "dtype", "n"), [(FP8, BF16, 272), (INT8, BF16, 272), (FP8, FP32, 37)])
def test_gemm_with_gate_and_residual(kernels, gemm_kernels, codes, dtype, n):
    x, w, rescaled = gemm_operands((3, 50), n, 160, codes, dtype, kernels)
    gate = noise(3, 1, 3 * n, device=kernels)[..., 2 * n :]
    streams = noise(3, 53, n, dtype=dtype, device=kernels)
    residual = Call(prims.join, (streams[:, :9], streams[:, 12:]), {"dim": -2})
    check_gemm(gemm_kernels, x, w, Call(prims.gate_residual, (rescaled, gate, residual)), dtype)


@pytest.mark.parametrize(
    ("lead", "n", "glu", "starts"),
    [
        ((140,), 512, {"activation": "silu", "gate": 0}, None),
        ((2, 9), 256, {"activation": "gelu", "gate": 1}, (128,)),
        ((2, 70), 288, None, (-32, 96, 320)),
    ],
)
def test_gemm_with_a_gated_activation_or_a_low_rank_term(
    kernels, gemm_kernels, monkeypatch, lead, n, glu, starts
):
    monkeypatch.setattr("qinductor.lowerings.hopper.accepts", lambda *_: False)
    x, w, recipe = gemm_operands(lead, n, 160, INT8, BF16, kernels)
    if starts:
        down, up = noise(*lead, 64 * (1 + len(starts)), device=kernels) / 8, noise(n, 64, device=kernels)
        recipe = Call(prims.low_rank, (recipe, down, up), {"rank": 64, "starts": starts})
    check_gemm(gemm_kernels, x, w, Call(prims.glu, (recipe,), glu) if glu else recipe, BF16)


def test_gemm_with_a_gathered_gate(kernels, gemm_kernels):
    x, w, rescaled = gemm_operands((2, 70), 288, 160, INT8, BF16, kernels)
    gate, residual = gathered(kernels, (2, 3, 288), (70,)), noise(2, 70, 288, device=kernels)
    check_gemm(gemm_kernels, x, w, Call(prims.gate_residual, (rescaled, gate, residual)), BF16)


@pytest.mark.parametrize("codes", [FP8, INT8])
@pytest.mark.parametrize(
    ("lead", "n", "k", "dtype"), [((1,), 72, 1040, BF16), ((2, 8), 64, 512, FP16), ((3,), 37, 250, FP32)]
)
def test_weight_only_gemm(kernels, gemm_kernels, codes, lead, n, k, dtype):
    _, w, rescaled = gemm_operands(lead, n, k, codes, dtype, kernels)
    recipe = Call(prims.rescale, (fused.PRODUCT, None, *rescaled.args[2:]))
    recipe = Call(prims.add, (recipe, noise(*lead, n, dtype=dtype, device=kernels)))
    check_gemm(gemm_kernels, noise(*lead, k, dtype=dtype, device=kernels), w, recipe, dtype)


@pytest.mark.parametrize("codes", [FP8, INT8])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_weight_only_gemm_decodes_every_code_exactly(kernels, gemm_kernels, codes, dtype):
    w = (
        torch.randperm(256, device=kernels)
        .to(torch.uint8)
        .view(codes)
        .float()
        .nan_to_num()
        .to(codes)
        .view(16, 16)
    )
    text = "rescale(t0, None, None, None)"
    run = gemm_kernels.compile(lambda site, x, w: fused.scaled_mm(x, w, [], text, FP32, True, site))
    for actual in run(torch.eye(16, dtype=dtype, device=kernels), w):
        assert torch.equal(actual, w.float().T)


@pytest.mark.parametrize(
    ("m", "n", "k", "floats"),
    [(130, 272, 400, None), (67, 130, 250, None), (40, 136, 256, None), (2, 264, 400, BF16)],
)
def test_gemm_with_block_scales(kernels, gemm_kernels, m, n, k, floats):
    def uneven(*shape):
        return torch.randn(shape, device=kernels) * torch.linspace(0.1, 9, k, device=kernels)

    weight, x = uneven(n, k) * torch.linspace(9, 1, n, device=kernels)[:, None], uneven(m, k)
    parts = FP8_BLOCK.empty(n, k, kernels)
    FP8_BLOCK.quantize(weight.split(128), parts)
    w, w_blocks = parts.values()
    given, x_groups = (x.to(floats), None) if floats else quantize(x, FP8, QuantSpec.filling(FP8, group=128))
    text = "rescale(t0, None, None, None)"

    def gemm(site, x, w, *scales):
        return fused.scaled_mm(x, w, [], text, FP32, True, site, *scales)

    exact = gemm(0, given.float() if floats else given, w, w_blocks, x_groups)
    assert sqnr(exact, x @ weight.T, -1) > 24
    for actual in gemm_kernels.compile(gemm)(given, w, w_blocks, x_groups):
        assert sqnr(actual, exact, -1) > 60


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_gemm_on_random_problems_of_many_waves(gemm_kernels, seed):
    pick = random.Random(seed).choice
    lead, codes, dtype = (
        (pick([1, 2, 3]), pick([77, 1111, 4608])),
        [FP8, INT8][seed % 2],
        pick([BF16, BF16, FP16, FP32]),
    )
    n, k = pick([37, 1000, 2064, 3072]), pick([16, 160, 250, 3072])
    x, w, recipe = gemm_operands(lead, n, k, codes, dtype, "cuda")
    if seed % 3:
        streams = [noise(lead[0], count, n, dtype=dtype, device="cuda") for count in (9, lead[1] - 9)]
        gate = noise(lead[0], 1, n, dtype=dtype, device="cuda")
        recipe = Call(prims.gate_residual, (recipe, gate, Call(prims.join, tuple(streams), {"dim": -2})))
    check_gemm(gemm_kernels, x, w, recipe, dtype)


def test_gemm_with_promoted_sums(kernels, gemm_kernels):
    check_gemm(gemm_kernels, *gemm_operands((70,), 64, 4096, FP8, FP32, kernels), FP32, fast_accum=False)


def test_int8_sums_are_exact(kernels, gemm_kernels):
    x, w = (torch.randint(-127, 128, (rows, 1024), dtype=INT8, device=kernels) for rows in (70, 72))
    scales = [torch.ones(70, 1, device=kernels), torch.ones(72, device=kernels)]
    run = gemm_kernels.compile(lambda site, *args: fused.scaled_mm(*args, NO_BIAS, FP32, True, site))
    for actual in run(x, w, scales):
        assert torch.equal(actual.double(), x.double() @ w.double().T)


def epilogue(name, rescaled, like):
    term, gate, residual = (torch.randn_like(x) for x in (like, like[:, :1], like))
    if name == "lora":
        return Call(prims.gate_residual, (Call(prims.adapt, (rescaled, term)), gate, residual))
    others = {"add": (residual,), "adapt": (term,), "gate_residual": (gate, residual)}.get(name, ())
    return rescaled if name == "rescale" else Call(prims.PRIMS[name], (rescaled, *others))


@pytest.mark.parametrize(
    ("name", "dtype", "bias", "tokens", "n", "k"),
    [
        ("lora", BF16, True, 35, 32, 32),
        *(
            pytest.param(name, *form, 333, 768, 8192 if name == "lora" else 400, marks=pytest.mark.gpu)
            for name in ("rescale", "add", "adapt", "gate_residual", "lora", "gelu", "gelu_tanh")
            for form in ((BF16, True), (FP16, False), (FP32, True), (FP32, False))
        ),
    ],
    ids=str,
)
def test_all_candidates_give_the_same_bits_in_int8(
    hopper, gemm_kernels, monkeypatch, name, dtype, bias, tokens, n, k
):
    monkeypatch.setattr("torch._inductor.graph.should_assume_input_aligned", lambda _: True)  # as on a GPU
    x, w, rescaled = gemm_operands((2, tokens), n, k, INT8, dtype, hopper, bias)
    (_, *operands), text = recipes.encode(
        epilogue(name, rescaled, noise(2, tokens, n, dtype=dtype, device=hopper))
    )
    run = gemm_kernels.compile(lambda site, *args: fused.scaled_mm(*args, text, dtype, True, site))
    first, *others = run(x, w, operands)
    kinds = {"cuda"} if name == "gelu" else {"cuda", "triton", "torch._int_mm"}
    assert {choice.split()[0] for choice in gemm_kernels.chosen} == kinds
    pairs = zip(gemm_kernels.chosen[1:], others, strict=True)
    assert [choice for choice, result in pairs if not torch.equal(result, first)] == []


def linear(site, x, w, w_scales):
    codes, scales = fused.quantize([x], "t0", w.dtype, 100 + site)
    return codes, scales, fused.scaled_mm(codes, w, [scales, w_scales], NO_BIAS, BF16, True, site)


def assert_linear(result, x, w, w_scales):
    codes, scales, y = result
    assert_quantizes(codes, scales, x)
    assert sqnr(y, fused.scaled_mm(codes, w, [scales, w_scales], NO_BIAS, FP32, False, 0), -1) > 45


@pytest.mark.parametrize("codes", [FP8, INT8])
def test_one_graph_serves_any_number_of_rows(kernels, gemm_kernels, codes):
    w, w_scales = quantize_rows(torch.randn(48, 64, device=kernels), codes)
    run = gemm_kernels.compile(linear)
    for count in (130, 2, 16, 17, 64, 65, 300):
        x = noise(count, 64, device=kernels)
        torch._dynamo.mark_dynamic(x, 0)
        for actual in run(x, w, w_scales[:, 0]):
            assert_linear(actual, x, w, w_scales[:, 0])
    assert gemm_kernels.graphs == 1


@pytest.mark.gpu
@pytest.mark.parametrize("tma", [True, False])
@pytest.mark.parametrize(
    ("codes", "m", "n", "k", "row_stride"),
    [(FP8, 32769, 65536, 64, 64), (INT8, 524289, 64, 4096, 4096), (INT8, 3, 64, 256, 2**30)],
    ids=["output", "input", "stride"],
)
def test_offsets_beyond_32_bits(gemm_kernels, monkeypatch, codes, m, n, k, row_stride, tma):
    if not tma:
        monkeypatch.setattr(hardware.Target, "has_tma", False)
    w, w_scales = quantize_rows(torch.randn(n, k, device="cuda"), codes)

    def last_rows(site, *args):
        return [result[-3:].clone() for result in linear(site, *args)]

    run = gemm_kernels.compile(last_rows)
    large = torch.empty_strided((m, k), (row_stride, 1), dtype=BF16, device="cuda").normal_()
    for x in (noise(200, k, device="cuda"), large):
        torch._dynamo.maybe_mark_dynamic(x, 0)
        for actual in run(x, w, w_scales[:, 0]):
            assert_linear(actual, x[-3:], w, w_scales[:, 0])
    del large, x
    torch.cuda.empty_cache()
