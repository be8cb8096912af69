"""Quantization that a model already has is run by our ops, by the model's own rule, or left and reported."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, Rewriter, assert_block_agrees, assert_ran_on_kernels, compiled, sqnr
from models import flux_block
from torch import nn
from torch.utils._pytree import tree_leaves

import qinductor

FP8, INT8 = torch.float8_e4m3fn, torch.int8


def amax(x):
    return x.abs().amax(-1, keepdim=True)


def by_floor_on_amax(y):
    groups = y.view(*y.shape[:-1], -1, 32)
    scale = amax(groups).clamp(min=1e-4) / 448
    return (groups / scale).clamp(-448, 448).to(FP8).view(y.shape), scale.squeeze(-1)


def by_multiplier(y):
    groups = y.reshape(-1, 16)
    multiplier = 240.0 / torch.max(torch.abs(groups), dim=1).values.clamp_min(1e-12)
    return (groups * multiplier[:, None]).to(FP8), multiplier.reciprocal()


def by_repeated_scale(y):
    scale = y.unflatten(-1, (-1, 64)).abs().amax(-1) / 57344 + 1e-8
    return (y / scale.repeat_interleave(64, dim=-1)).to(torch.float8_e5m2), scale


def by_power_of_two(y):
    groups = y.unflatten(-1, (-1, 32))
    scale = torch.pow(2.0, torch.ceil(torch.log2(amax(groups).clamp(min=1e-4) / 448)))
    return (groups * (1 / scale)).to(FP8).flatten(-2), scale


def in_place_with_a_scale_of_one_for_zeros(y):
    scale = amax(y).div_(127)
    scale = torch.where(scale == 0, torch.ones_like(scale), scale)
    return torch.div(y, scale).round_().clamp_(-128, 127).to(INT8), scale


def with_the_amax_returned(y):
    largest = amax(y)
    return (y * (127 / largest.clamp(min=1e-5))).round().to(INT8), largest


def with_a_scale_that_is_written_later(y):
    scale = amax(y).clamp(min=1e-5) / 127
    q, other = (y / scale).round().to(INT8), scale.clone()
    view = scale.squeeze(-1)
    scale[0] = 5
    return q, view, other


def with_guards_against_zero(y):
    scale = amax(y) / 127
    q = (y / scale.expand_as(y)).nan_to_num().round().to(INT8)
    return q, torch.where(scale > 0, scale, 1.0), torch.where(scale > 0, 1 / scale, 0.0)


def with_the_smallest_floor(y):
    scale = (amax(y) / 448).clamp(min=torch.finfo(torch.float32).tiny)
    return (y / scale).to(FP8), scale


def after_other_reductions(y):
    early = amax(y.half()).float().clamp(min=1e-5) / 127
    limited = y.clamp(-3, 3)
    scale = amax(limited).clamp(min=1e-5) / 127
    return (y / (amax(y).clamp(min=1e-5) / 127)).round().to(INT8), (limited / scale).round().to(INT8), early


def mxfp4_by_table(y):
    groups = y.unflatten(-1, (-1, 32))
    exponent = (amax(groups).log2().floor() - 2).clamp(-127, 127)
    scaled = (groups * torch.exp2(-exponent)).flatten(-2)
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0], device=y.device)
    q = (torch.bucketize(scaled.abs(), midpoints) + 8 * scaled.signbit()).to(torch.uint8)
    return q[..., ::2] | q[..., 1::2] << 4, (exponent + 127).to(torch.uint8).squeeze(-1)


def mxfp4_by_bits(y):
    groups = y.reshape(-1, 32)
    byte = (((amax(groups).view(torch.int32) + 0x200000) >> 23) - 2).clamp(min=0)
    size = (groups * torch.exp2(127.0 - byte)).abs()
    index = torch.where(
        size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    )
    pairs = (index.clamp(max=7).to(torch.uint8) | groups.signbit().to(torch.uint8) << 3).view(-1, 16, 2)
    return pairs[:, :, 0] + pairs[:, :, 1] * 16, byte.to(torch.uint8)


def gated(x):
    a, b = x.chunk(2, -1)
    return (F.silu(a) * b).float()


def sample(dtype=torch.float32):
    x = torch.randn(2, 9, 256) * torch.logspace(-7, 1, 9)[:, None]
    x[0, 4] = 0
    return x.to(dtype)


def assert_same(actual, expected):
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
        if got.dtype.itemsize == 1:
            assert (got.view(torch.uint8) != want.view(torch.uint8)).float().mean() < 0.001
        else:
            torch.testing.assert_close(got, want, rtol=1e-5, atol=0)


FUSED = [by_floor_on_amax, by_multiplier, by_repeated_scale, by_power_of_two, mxfp4_by_table, mxfp4_by_bits]
FUSED += [in_place_with_a_scale_of_one_for_zeros, with_a_scale_that_is_written_later]
FUSED += [with_guards_against_zero, with_the_smallest_floor]


@pytest.mark.short
@pytest.mark.parametrize("quantize", [*FUSED, with_the_amax_returned])
def test_spellings_of_quantizing(quantize):
    x, run = sample(), Rewriter(lambda x: quantize(gated(x)), scheme="none")
    assert_same(run(x), quantize(gated(x)))
    assert run.fusions == {"recognised quantize": 1} | ({"silu+mul+quantize": 1} if quantize in FUSED else {})
    missed = [note.partition(" at ")[0] for note in run.graphs[0].context.notes]
    assert missed == ([] if quantize in FUSED else ["mul+quantize is not fused"])


@pytest.mark.parametrize("quantize", [by_floor_on_amax, by_multiplier, mxfp4_by_bits])
def test_groups_under_dynamic_shapes(quantize):
    run = Rewriter(lambda x: quantize(gated(x)), dynamic=True)
    for x in (sample(), sample().repeat(2, 2, 1)):
        assert_same(run(x), quantize(gated(x)))
    assert run.fusions == {"recognised quantize": 1, "silu+mul+quantize": 1}
    assert len(run.graphs) == 1


def test_a_quantizer_among_other_reductions():
    x, run = sample(), Rewriter(after_other_reductions, scheme="none")
    assert_same(run(x), after_other_reductions(x))
    assert run.fusions == {"recognised quantize": 2}


SCALES_IN_16_BITS = {
    "then a floor": lambda x: (amax(x) / 127.5).float().clamp(min=1e-8),
    "after a floor": lambda x: (amax(x).float() / 127).clamp(min=1e-6).to(x.dtype).float(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_scale_in_16_bits_is_rounded_as_the_model_rounds_it(kernels, dtype):
    def quantize(x):
        scales = [scale(x) for scale in SCALES_IN_16_BITS.values()]
        return [((x / scale).round().clamp(-128, 127).to(INT8), scale) for scale in scales]

    x = sample(dtype).to(kernels)
    assert_same(compiled(quantize)(x), quantize(x))
    assert qinductor.report().fusions == {"recognised quantize": 2}


def test_a_multiplier_in_float16_stays_finite():
    def quantize(x):
        multiplier = (448 / amax(x).clamp(min=1e-12)).clamp(max=65504).half()
        return (x * multiplier).clamp(-448, 448).to(FP8), multiplier

    x, run = sample(), Rewriter(quantize)
    torch.testing.assert_close(run(x)[1], quantize(x)[1])
    assert run.fusions == {"recognised quantize": 1}


def mxfp4_by_nearest(x):
    scaled = x / (amax(x) / 6 + 1e-9)
    index = (scaled.abs()[..., None] - torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])).abs().argmin(-1)
    return (index[..., 0::2] | index[..., 1::2] << 4).to(torch.uint8)


NEAR_MISSES = {
    "a search in a table": mxfp4_by_nearest,
    "a NaN replaced in the scale": lambda x: (x / (amax(x) / 448 + 1e-9).nan_to_num(1.0)).to(FP8),
    "truncated": lambda x: (x / (amax(x) / 127 + 1e-9)).to(INT8),
    "capped": lambda x: (x / (amax(x).clamp(1e-9, 1e6) / 127)).round().clamp(-127, 127).to(INT8),
    "no magnitudes": lambda x: (
        (x / (x.amax(-1, keepdim=True) / 127 + 1e-9)).round().clamp(-127, 127).to(INT8)
    ),
    "by columns": lambda x: (x / (x.abs().amax(-2, keepdim=True) / 448)).to(FP8),
    "another row's scale": lambda x: (
        (x[0, :, :9] / (x[0, :, :9].abs().amax(-1) / 448 + 1e-9)).clamp(-448, 448).to(FP8)
    ),
    "another tensor's scale": lambda x: (x[0] / (amax(x[1]) / 448)).clamp(-448, 448).to(FP8),
    "a shifted code": lambda x: ((x / (amax(x) / 100 + 1e-9)).round() + 1).to(INT8),
    "a limit in a tensor": lambda x: (x / (amax(x) / x[1, 8, 0].abs() + 1e-9)).to(FP8),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_runs_as_written_and_is_noted(case):
    x, run = sample(), Rewriter(NEAR_MISSES[case], scheme="none")
    assert torch.equal(run(x).view(torch.uint8), NEAR_MISSES[case](x).view(torch.uint8))
    assert not run.ops
    (note,) = run.graphs[0].context.notes
    assert "unrecognised" in note


NOT_CODES = {
    "buckets of positions": lambda x: x[0, 0][(torch.arange(3) > 1).long() * 16 + torch.arange(3)],
    "a cell of a grid": lambda x: x.argmax(-1) * 16 + x.argmin(-1),
    "unpacking": lambda x: x[..., :4] * (torch.arange(4, dtype=INT8) << 4 >> 4),
}


@pytest.mark.parametrize("case", NOT_CODES)
def test_other_arithmetic_on_integers_draws_no_note(case):
    run = Rewriter(NOT_CODES[case], scheme="none")
    run(sample())
    assert run.graphs[0].context.notes == []


def test_a_float_t5_draws_no_note_on_quantizing():
    from transformers import T5Config, T5EncoderModel

    model = T5EncoderModel(T5Config(vocab_size=9, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2))
    run = Rewriter(model.eval())
    run(torch.randint(9, (1, 20)))
    assert set(run.layers.values()) == {"int8"}
    assert [note.partition(" at ")[0] for note in run.graphs[0].context.notes] == [
        "relu+quantize is not fused"
    ]


def test_unrecognised_nibbles_are_noted():
    run = Rewriter(lambda x: (x[..., ::2].long() % 16 + x[..., 1::2].long() * 16).byte(), scheme="none")
    run(sample())
    (note,) = run.graphs[0].context.notes
    assert "makes codes" in note


class Quantized(nn.Module):
    def __init__(self, forward, dtype):
        super().__init__()
        weight, limit = torch.randn(48, 64), 127 if dtype == INT8 else 448
        self.register_buffer("scale", amax(weight) / limit)
        self.register_buffer("weight", (weight / self.scale).round().to(dtype))
        self.register_buffer("bias", torch.randn(48))
        self.function = forward

    def quantize(self, x):
        scale = amax(x).clamp(min=1e-5) / (127 if self.weight.dtype == INT8 else 448)
        return (x / scale).round().to(INT8) if self.weight.dtype == INT8 else (x / scale).to(FP8), scale

    def forward(self, x):
        return self.function(self, x)


def by_int_mm(m, x):
    q, scale = m.quantize(x.flatten(0, -2))
    y = torch._int_mm(q, m.weight.t()).float() * scale.expand(-1, 48) * m.scale.t()
    return y.view(*x.shape[:-1], -1) + m.bias


def by_outer_product(m, x):
    q, scale = m.quantize(x)
    return torch._int_mm(q.view(-1, 64), m.weight.T).view(2, -1, 48) * (scale * m.scale.view(-1))


def by_scaled_mm(m, x):
    q, scale = m.quantize(x.view(-1, 64))
    if not torch.compiler.is_compiling():  # on a CPU it takes one scale a tensor
        return q.float() @ m.weight.float().t() * scale * m.scale.t()
    return torch._scaled_mm(q, m.weight.t(), scale, m.scale.t(), out_dtype=torch.float32)


def by_static_scales(m, x):
    q = (x[0] / m.scale[0, 0]).clamp(-448, 448).to(FP8)
    return torch._scaled_mm(q, m.weight.t(), m.scale[0, 0], m.scale[1, 0], m.bias, out_dtype=torch.float32)


def by_float_product(m, x):
    q, scale = m.quantize(x)
    return F.linear(q.float() * scale, m.weight.float() * m.scale, m.bias)


def with_the_sums_returned(m, x):
    q, scale = m.quantize(x[0])
    sums = torch._int_mm(q, m.weight.t())
    return sums * scale, sums


BOTH, GEMM = ["quantize", "scaled_mm"], ["scaled_mm"]
PRODUCTS = {
    "_int_mm": (by_int_mm, INT8, BOTH, "int8"),
    "outer product": (by_outer_product, INT8, BOTH, "int8"),
    "_scaled_mm": (by_scaled_mm, FP8, BOTH, "fp8"),
    "static scales": (by_static_scales, FP8, GEMM, "fp8"),
    "float product of codes": (by_float_product, FP8, BOTH, "fp8"),
    "decoded": (lambda m, x: F.linear(x, m.scale * m.weight.to(x.dtype), m.bias), INT8, GEMM, "int8"),
    "promoted": (lambda m, x: x @ (m.weight * m.scale).T, INT8, GEMM, "int8"),
    "transposed in place": (lambda m, x: x @ m.weight.float().mul_(m.scale).t_(), INT8, GEMM, "int8"),
    "only cast": (lambda m, x: F.linear(x, m.weight.to(x.dtype)), FP8, GEMM, "fp8"),
    "scaled after": (lambda m, x: (x @ m.weight.t().float()) * m.scale[:, 0] + m.bias, INT8, GEMM, "int8"),
    "scaled after the bias": (
        lambda m, x: F.linear(x, m.weight.float(), m.bias) * m.bias,
        INT8,
        GEMM,
        "int8",
    ),
    "sums returned": (with_the_sums_returned, INT8, ["quantize"], "not simply scaled"),
    "scaled by input": (lambda m, x: F.linear(x, m.weight.float() * m.weight[0]), INT8, [], "not recognised"),
    "zero point": (lambda m, x: F.linear(x, (m.weight.float() - 3) * m.scale), INT8, [], "not recognised"),
    "e5m2": (lambda m, x: F.linear(x, m.weight.float()), torch.float8_e5m2, [], "no kernel multiplies"),
}


@pytest.mark.short
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", PRODUCTS)
def test_spellings_of_products(case, dynamic):
    forward, dtype, ops, verdict = PRODUCTS[case]
    model, x = Quantized(forward, dtype), torch.randn(2, 20, 64)
    run = Rewriter(model, dynamic, scheme="none")
    for got, want in zip(tree_leaves(run(x)), tree_leaves(model(x)), strict=True):
        assert got.dtype == want.dtype
        assert sqnr(got, want) > 60
    assert [op for op, _ in run.ops] == ops
    assert verdict in run.layers["weight"]


def test_skip_leaves_a_quantized_layer_as_written():
    run = Rewriter(nn.Sequential(Quantized(by_int_mm, INT8)), skip="0")
    run(torch.randn(2, 20, 64))
    assert run.layers == {"0": "quantized by the model, and left as written: matches '0' in skip"}


def test_on_the_kernels_with_dynamic_rows_and_in_the_report(kernels):
    layer = Quantized(by_int_mm, INT8).to(kernels)

    def model(x):
        return layer(gated(x)), mxfp4_by_table(gated(x)), (x * 2).to(FP8)

    run = compiled(model)
    for rows in (20, 41):
        x = torch.randn(2, rows, 128, device=kernels)
        torch._dynamo.mark_dynamic(x, 1)
        (y, *others), (expected, *expected_others) = run(x), model(x)
        assert sqnr(y, expected) > 50
        assert_same(others, expected_others)
    assert qinductor.report().fusions == {
        "recognised quantize": 2,
        "recognised gemm": 1,
        "silu+mul+quantize": 2,
    }
    assert "note: in graph 0, 'to_" in str(qinductor.report())
    assert_ran_on_kernels()


def test_cast_weights_on_dynamic_rows_get_a_library_gemm_for_many(kernels):
    layer = Quantized(lambda m, x: F.linear(x, m.weight.bfloat16()) + m.bias, FP8).to(kernels)
    run = compiled(layer)
    for rows in (3, 70):
        x = torch.randn(rows, 64, device=kernels).bfloat16()
        torch._dynamo.mark_dynamic(x, 0)
        assert sqnr(run(x), layer(x), -1) > 45
    (reported,) = qinductor.report().layers
    assert reported.kernel.startswith("decode + torch.mm + triton epilogue; up to 64 rows triton")


def by_torchao(block, config, **settings):
    from torchao import quantization

    quantization.quantize_(block, getattr(quantization, config)(set_inductor_config=False, **settings))


def by_torchao_in_fp8_rows(block):
    from torchao.quantization import PerRow

    by_torchao(block, "Float8DynamicActivationFloat8WeightConfig", granularity=PerRow())


def by_sdnq(block, **settings):
    from sdnq import sdnq_post_load_quant

    sdnq_post_load_quant(block, **settings)


LIBRARIES = {
    "torchao int8": lambda block: by_torchao(block, "Int8DynamicActivationInt8WeightConfig"),
    "torchao int8 weights": lambda block: by_torchao(block, "Int8WeightOnlyConfig"),
    "torchao fp8 weights": lambda block: by_torchao(block, "Float8WeightOnlyConfig"),
    "sdnq int8": lambda block: by_sdnq(block, weights_dtype="int8", use_quantized_matmul=True),
    "sdnq int8 weights": lambda block: by_sdnq(block, weights_dtype="int8"),
}


ON_A_GPU = {
    "torchao fp8": by_torchao_in_fp8_rows,
    "sdnq fp8": lambda block: by_sdnq(block, weights_dtype="float8_e4m3fn", use_quantized_matmul=True),
}


@pytest.mark.parametrize(
    "library", [*LIBRARIES, *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_A_GPU)]
)
def test_a_flux_block_from_a_real_library(library):
    block, arguments, residuals = flux_block("diffusers", "single", 2, 128, device=DEVICE)
    (LIBRARIES | ON_A_GPU)[library](nn.ModuleDict({"block": block}))  # SDNQ skips a `proj_out` at the top
    run = Rewriter(block, scheme="none")
    assert_block_agrees(run, block, arguments, residuals, 25 if "int8" in library else 19)
    assert list(run.layers.values()) == [library.split()[1]] * 6
    assert run.fusions["gemm+gate+residual"] == 1
    if "weights" not in library:
        assert run.fusions["norm+modulate+quantize"] == run.fusions["gelu+concat+quantize"] == 1


def test_a_format_that_is_not_recognised_runs_right_and_says_so():
    model, x = nn.Sequential(nn.Linear(256, 256)).bfloat16(), torch.randn(4, 256).bfloat16()
    by_sdnq(model, weights_dtype="uint4")
    run = Rewriter(model, scheme="none")
    assert torch.equal(run(x), model(x))
    assert "its format is not recognised" in run.layers["0"]


def test_torchao_end_to_end_sees_new_weights(kernels):
    model, other = (nn.Sequential(nn.GELU(), nn.Linear(64, 48)).to(kernels, torch.bfloat16) for _ in range(2))
    for each in (model, other):
        LIBRARIES["torchao int8"](each)
    run = compiled(model, dynamic=True)
    for rows in (20, 35):
        x = torch.randn(2, rows, 64, device=kernels).bfloat16()
        assert sqnr(run(x), model(x)) > 35
        model[1].weight.qdata.copy_(other[1].weight.qdata)
    assert qinductor.report().graphs == 1
    assert qinductor.report().fusions["gelu+quantize"] == 1
    assert_ran_on_kernels()


def test_halves_are_read_before_they_are_widened():
    def quantize(x):
        return by_floor_on_amax(gated(x.float()))

    x, run = sample(torch.bfloat16), Rewriter(quantize)
    assert_same(run(x), quantize(x))
    (node,) = run.graphs[0].gm.graph.find_nodes(
        op="call_function", target=torch.ops.qinductor.quantize.default
    )
    assert [operand.meta["example_value"].dtype for operand in node.args[0]] == [torch.bfloat16] * 2
